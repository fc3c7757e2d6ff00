"""Finding the program in a chat reply.

EvalPlus's `sanitize` drops helpers that return nothing, which breaks correct solutions, and takes minutes on
long prose.
"""

import ast
import re
import warnings
from textwrap import dedent

FENCED = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL | re.MULTILINE)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def extract_program(reply: str, entry_point: str) -> str:
    """The code blocks up to the first that defines the entry point, without their examples of use."""
    statements: list[ast.stmt] = []
    for block in FENCED.findall(reply) or [reply]:
        statements += _parse(block)
        if any(isinstance(s, DEFINITIONS) and s.name == entry_point for s in statements):
            break
    definitions = [statement for statement in statements if isinstance(statement, DEFINITIONS)]
    needed = {entry_point}.union(*map(_names, definitions))
    kept = []
    for statement in reversed(statements):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            is_example = statement.value is None or _names(statement.value) & {entry_point, "input"}
            if is_example or not _names(statement, ast.Store) & needed:
                continue
            needed |= _names(statement)
        elif not isinstance(statement, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
            continue
        kept.append(statement)
    try:
        return "\n".join(map(ast.unparse, reversed(kept)))
    except RecursionError:
        return ""


def _parse(code: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(dedent(code)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _names(tree: ast.AST, use: type = ast.Load) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
