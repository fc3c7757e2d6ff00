"""Finding the program in a reply, among its prose, drafts, examples and tests.

EvalPlus's `sanitize` drops helpers that return nothing and the loops that fill tables, which breaks correct solutions,
and takes minutes on long prose.
"""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from symtable import SymbolTable, symtable
from textwrap import dedent
from typing import NamedTuple

FENCED = re.compile(r"(`{3,6}|~{3,6})(?:[^\n`]{,60}\n|python3? )(.*?)(\1[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
TOP_LEVEL = re.compile(r"^(?!\s|#|(?:else|elif|except|finally)\b|[)\]}]|\Z)", re.MULTILINE)
MAX_CHUNKS = 16  # the most unindented chunks that one statement may span, as with decorators or multi-line strings
SETTING = re.compile(r"from \S+ import \*|((sys|decimal)\.)?(set(recursionlimit|_int_max_str_digits)|[gs]etcontext)\(")
BUILT_INS = frozenset(dir(builtins))
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


class Statement(NamedTuple):
    """A top-level statement, with the global names that it binds and that it or its functions read."""

    node: ast.stmt
    code: str
    binds: set[str]
    reads: set[str]
    block: int  # which of the reply's code blocks it is in
    maybe_cut: bool  # it ends where the reply does, so it may be truncated

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, DEFINITIONS) or isinstance(getattr(self.node, "value", None), ast.Lambda)

    @property
    def assigned(self) -> list[ast.expr]:
        """The objects whose items or attributes this statement sets, as in `table[0] = 1`."""
        parts = [] if self.is_definition else ast.walk(self.node)
        return [p.value for p in parts if isinstance(p, ast.Attribute | ast.Subscript) and isinstance(p.ctx, ast.Store)]

    @property
    def calls(self) -> list[ast.expr]:
        """The calls that this statement makes for their side effects, as in `table.append(1)` or `fill(table)`."""
        parts = [] if self.is_definition else ast.walk(self.node)
        values = [part.value for part in parts if isinstance(part, ast.Expr)]
        return [call for call in values if isinstance(call, ast.Call) and ast.unparse(call.func) != "print"]


def extract_program(reply: str, entry_point: str) -> str:
    """The reply's last whole definition of the entry point, with its helpers, imports and set-up."""
    for blocks in (FENCED.findall(reply), [("", reply, "")]):
        statements = [s for number, (_, code, end) in enumerate(blocks) for s in _statements(code, number, not end)]
        if candidates := [statement for statement in statements if entry_point in statement.binds]:
            chosen = max(reversed(candidates), key=_rank)
            kept = _needed(list(_without_examples(statements, chosen, entry_point)), chosen, entry_point)
            kept.sort(key=lambda s: (not s.code.startswith("from __future__"), not _is_late_import(s, chosen)))
            return "\n".join(statement.code for statement in kept)
    return ""


def _rank(statement: Statement) -> tuple[bool, ...]:
    """Prefers a real function to an alias or an example that reuses its name, and those to a stub."""
    node = statement.node
    returns = any(isinstance(part, ast.Return | ast.Yield) and part.value for part in ast.walk(node))
    is_stub = isinstance(node, IMPORTS) or (isinstance(node, ast.FunctionDef) and not returns)
    return not is_stub, statement.is_definition, not statement.maybe_cut


def _is_late_import(statement: Statement, chosen: Statement) -> bool:
    return isinstance(statement.node, IMPORTS) and statement.block > chosen.block


def _without_examples(statements: list[Statement], chosen: Statement, entry_point: str) -> Iterator[Statement]:
    """Drops usage examples: statements that call the entry point, read input, or use another example's result."""
    reads = _reads_of_definitions(statements)
    of_examples, bound, past_chosen = {entry_point, "input"}, set(BUILT_INS), False
    for statement in statements:
        binds, past_chosen = statement.binds, past_chosen or statement is chosen
        if statement is not chosen:
            if entry_point in binds or (statement.block > chosen.block and (not binds or binds & bound)):
                continue  # a later block may only supply what is missing
            if not (statement.is_definition or isinstance(statement.node, IMPORTS)):
                used = _closure(statement.reads - _names(statement.assigned), reads)
                shadows = past_chosen and binds & BUILT_INS  # as in `list = [1, 2]`
                if used & of_examples or shadows or statement.code.startswith("if __name__"):
                    of_examples |= binds - bound
                    continue
        bound |= binds
        of_examples -= binds - {entry_point}
        yield statement


def _needed(statements: list[Statement], chosen: Statement, entry_point: str) -> list[Statement]:
    """Keeps what the entry point and the helpers in its block use. Drops tests, and packages only they import."""
    reads = _reads_of_definitions(statements)
    fixed = BUILT_INS.union(reads, *(s.binds for s in statements if isinstance(s.node, IMPORTS)))
    changes = [s.binds | _names(s.assigned) | (_closure(_names(s.calls), reads) - fixed) for s in statements]
    uses: dict[str, set[str]] = {}
    for statement, changed in zip(statements, changes, strict=True):
        for name in changed:
            uses.setdefault(name, set()).update(statement.reads)
    beside = _reads_of_definitions([statement for statement in statements if statement.block == chosen.block])
    helpers = [name for name in beside if entry_point not in _closure([name], reads)]
    settings = {s.code: s.reads for s in statements if SETTING.match(s.code) or _imports_standard_library(s.node)}
    needed = _closure({entry_point}.union(helpers, *settings.values()), uses)
    return [s for s, changed in zip(statements, changes, strict=True) if changed & needed or s.code in settings]


def _names(parts: list[ast.expr]) -> set[str]:
    return {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}


def _imports_standard_library(node: ast.stmt) -> bool:
    if not isinstance(node, IMPORTS):
        return False
    modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    return all(module.partition(".")[0] in sys.stdlib_module_names for module in modules)


def _reads_of_definitions(statements: list[Statement]) -> dict[str, set[str]]:
    return {name: statement.reads for statement in statements if statement.is_definition for name in statement.binds}


def _closure(names: Iterable[str], links: dict[str, set[str]]) -> set[str]:
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += links.get(name, ())
    return found


def _statements(code: str, block: int, is_open: bool) -> Iterator[Statement]:
    nodes = _parse_what_parses(dedent(code))
    for node in nodes:
        try:
            table = symtable(text := ast.unparse(node), "reply", "exec")
        except UNPARSABLE:
            continue
        names = [name for name in table.get_symbols() if name.is_assigned() or name.is_imported()]
        is_label = isinstance(node, ast.AnnAssign) and node.value is None  # such as `Output: 3`
        binds = set() if is_label else {name.get_name() for name in names}
        yield Statement(node, text, binds, _globals_read(table), block, is_open and node is nodes[-1])


def _globals_read(table: SymbolTable) -> set[str]:
    own = {s.get_name() for s in table.get_symbols() if s.is_declared_global() or (s.is_global() and s.is_referenced())}
    return own.union(*map(_globals_read, table.get_children()))


def _parse_what_parses(code: str) -> list[ast.stmt]:
    """Parses the code, skipping prose, shell commands and pasted sessions. A broken function is dropped whole."""
    if whole := _parse(code):
        return whole
    chunks, nodes, start = TOP_LEVEL.split(code), [], 0
    while start < len(chunks):
        ends = range(start + 1, min(start + MAX_CHUNKS, len(chunks)) + 1)
        parses = ((end, found) for end in ends if (found := _parse("".join(chunks[start:end]))))
        header, _, indented = chunks[start].partition("\n")
        start, found = next(parses, (start + 1, []))
        nodes += found or ([] if header.startswith(("def ", "class ")) else _parse(dedent(indented)))
    return nodes


def _parse(code: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code).body
    except UNPARSABLE:
        return []
