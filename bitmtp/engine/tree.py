"""The step of `tree` and `lookup`: which drafts a pass verifies, and what their predictions commit.

Row 0 holds the pending token, and every other row a draft that follows an earlier row. As in `step.py`, these
functions see one sequence, and keep to what NumPy and Triton spell alike.
"""

from dataclasses import dataclass

import numpy as xp

from bitmtp.engine.state import Block, BlockInputs, Field, Outcome, Proposal, State, Tokens, Tree
from bitmtp.engine.step import first, item, take
from bitmtp.kernels.operands import LONGEST_MATCH, WINDOW_STEP, Accepted


@dataclass(frozen=True)
class TreeRules:
    width: int
    drafts: int  # the greatest depth
    candidates: int  # at each depth; a power of two
    window: int  # of the drafter's attention
    row_lanes: int
    draft_lanes: int
    path_lanes: int
    window_step: int = WINDOW_STEP
    match_lengths: int = LONGEST_MATCH + 1


def plan_block(state: State, pending: Tokens, given: BlockInputs, rules: TreeRules) -> tuple[Block]:
    """The drafter's rows. Row j stands where the token j places after the pending one will, and predicts the next."""
    place = xp.arange(0, rules.draft_lanes)
    start = xp.maximum(state.cached - rules.window, 0) // rules.window_step * rules.window_step
    newest, kinds = item(pending.token, 0) + 0 * place, place * rules.match_lengths + given.matched
    return (Block(newest, state.cached + place, start + 0 * place, kinds, given.sequence + 0 * place),)


def plan_tree(state: State, pending: Tokens, proposal: Proposal, rules: TreeRules) -> tuple[Tree]:
    """Best first: each row takes the likeliest draft that can follow an earlier row."""
    row, rank = xp.arange(0, rules.row_lanes), xp.arange(0, rules.candidates)
    # The chances of a depth's candidates, for each candidate that came before.
    after = xp.arange(0, rules.draft_lanes * rules.candidates)[:, None]
    chances = xp.reshape(proposal.chances, (rules.draft_lanes * rules.candidates, rules.candidates))
    # The frontier: for each row and candidate, the chance of the whole path, or -1 where there is none to take.
    edge = row[:, None] * rules.candidates + rank[None, :]
    frontier = xp.where(row[:, None] == 0, xp.sum(xp.where(after == 0, chances, 0.0), 0)[None, :], -1.0)
    tokens, depths, parents, ancestors = item(pending.token, 0) + 0 * row, 0 * row, 0 * row, 0 * row
    for new in range(1, rules.width):
        best = xp.max(frontier)
        taken = xp.min(xp.where(frontier == best, edge, rules.row_lanes * rules.candidates))
        parent = taken // rules.candidates % new  # a chance that is NaN must still give a sound tree
        depth = item(depths, parent) + 1
        chosen = (depth - 1) * rules.candidates + taken % rules.candidates
        following = best * xp.sum(xp.where(after == chosen + rules.candidates, chances, 0.0), 0)
        following = xp.where(depth < rules.drafts, following, -1.0)
        frontier = xp.where(row[:, None] == new, following[None, :], xp.where(edge == taken, -1.0, frontier))
        tokens = xp.where(row == new, item(proposal.tokens, chosen), tokens)
        ancestors = xp.where(row == new, item(ancestors, parent) + bit(row), ancestors)
        depths, parents = xp.where(row == new, depth, depths), xp.where(row == new, parent, parents)
    return (Tree(tokens, state.cached + row, state.cached + depths, ancestors, parents),)


def accept_path(
    state: State, pending: Tokens, tree: Tree, predicted: Tokens, rules: TreeRules
) -> tuple[State, Tokens, Accepted, Outcome]:
    """Follows the rows whose tokens are the model's own, as deep as they go."""
    row, place = xp.arange(0, rules.row_lanes), xp.arange(0, rules.path_lanes)
    depths = xp.where(row < rules.width, tree.positions - state.cached, -1)
    wrong = xp.sum(xp.where(take(predicted.token, tree.parents) != tree.tokens, bit(row), 0), 0)
    reached = xp.where((tree.ancestors & wrong) == 0, depths, -1)
    accepted = xp.max(reached, 0)
    last = first(reached == accepted)
    on_path = (item(tree.ancestors, last) & bit(row)) != 0
    path = xp.max(xp.where(on_path[None, :] & (depths[None, :] == place[:, None]), row[None, :], 0), 1)
    length = xp.minimum(state.length + accepted + 1, state.limit)
    outcome = Outcome(length - state.length, xp.max(depths, 0), accepted, take(predicted.token, path))
    newest = Tokens(item(predicted.token, last) + 0 * pending.token)
    return State(length - 1, length, 0 * length, state.limit), newest, Accepted(path, last), outcome


def bit(row: Field) -> Field:
    """Each row's bit in `ancestors`. The root has none, so that 32 rows fit a signed 32-bit integer."""
    return xp.minimum(row, 1) << xp.maximum(row - 1, 0)
