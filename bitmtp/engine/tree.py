"""The rows of `tree` and `lookup`: which drafts a pass verifies, and which path of them it keeps.

Row 0 holds the pending token, and every other row a draft that follows an earlier row. As in `step.py`, these
functions see one sequence, and keep to what NumPy and Triton spell alike.
"""

from dataclasses import dataclass

import numpy as xp

from bitmtp.engine.state import Block, BlockInputs, Field, Outcome, Proposal, State, Tokens, Tree
from bitmtp.engine.step import advance, item, take, verify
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

    @property
    def all_drafts(self) -> int:
        """The lanes of a proposal's tokens."""
        return self.draft_lanes * self.candidates


def plan_block(state: State, pending: Tokens, given: BlockInputs, rules: TreeRules) -> tuple[Block]:
    """The drafter's rows. Row j stands where the token j places after the pending one will, and predicts the next."""
    lane = xp.arange(0, rules.draft_lanes)
    start = xp.maximum(state.cached - rules.window, 0) // rules.window_step * rules.window_step
    newest, start_ids = item(pending.token, 0) + 0 * lane, lane * rules.match_lengths + given.matched
    return (Block(newest, state.cached + lane, start + 0 * lane, start_ids, given.batch_slot + 0 * lane),)


def plan_tree(state: State, pending: Tokens, proposal: Proposal, rules: TreeRules) -> tuple[Tree]:
    """Best first: each row takes the likeliest draft that can follow an earlier row."""
    row, rank = xp.arange(0, rules.row_lanes), xp.arange(0, rules.candidates)[None, :]
    # A draft is numbered depth x candidates + rank. Line `draft + candidates` holds the chances of those after it.
    line = xp.arange(0, rules.all_drafts)[:, None]
    chances = xp.reshape(proposal.chances, (rules.all_drafts, rules.candidates))
    chances = xp.where(chances < 2, chances, 0.0)  # NaN must still give a sound tree
    # The frontier: for each row and rank, the chance of the whole path, or -1 where there is none to take.
    frontier = xp.where(row[:, None] == 0, xp.sum(xp.where(line == 0, chances, 0.0), 0)[None, :], -1.0)
    edges = row[:, None] * rules.all_drafts + rank  # a parent row and a draft in one number, which one reduction finds
    tokens, taken, ancestors = item(pending.token, 0) + 0 * row, 0 * row, 0 * row
    for new in range(1, rules.width):
        best = xp.max(frontier)
        edge = xp.min(xp.where(frontier == best, edges, rules.row_lanes * rules.all_drafts))
        after = edge % rules.all_drafts + rules.candidates
        following = best * xp.sum(xp.where(line == after, chances, 0.0), 0)[None, :]
        following = xp.where(after < rules.drafts * rules.candidates, following, -1.0)
        frontier = xp.where(row[:, None] == new, following, xp.where(edges == edge, -1.0, frontier))
        edges = xp.where(row[:, None] == new, edges + after % rules.all_drafts - after % rules.candidates, edges)
        taken = xp.where(row == new, edge, taken)
        tokens = xp.where(row == new, item(proposal.tokens, edge % rules.all_drafts), tokens)
        ancestors = xp.where(row == new, item(ancestors, edge // rules.all_drafts) + bit(row), ancestors)
    depths, parents = xp.where(row == 0, 0, taken % rules.all_drafts // rules.candidates + 1), taken // rules.all_drafts
    return (Tree(tokens, state.cached + row, state.cached + depths, ancestors, parents),)


def accept_path(
    state: State, pending: Tokens, tree: Tree, predicted: Tokens, rules: TreeRules
) -> tuple[State, Tokens, Accepted, Outcome]:
    """The accepted rows form one path from the root."""
    row, lane = xp.arange(0, rules.row_lanes), xp.arange(0, rules.path_lanes)
    depths = xp.where(row < rules.width, tree.positions - state.cached, -1)
    on_path = (tree.ancestors[:, None] & bit(row)[None, :]) != 0
    reached = verify(tree.tokens, take(predicted.token, tree.parents), depths, on_path)
    path = xp.max(xp.where(reached[None, :] == lane[:, None], row[None, :], 0), 1)
    accepted = xp.max(reached, 0)
    last, advanced = item(path, accepted), advance(state, accepted, 0 * accepted, 0 * accepted)
    outcome = Outcome(advanced.length - state.length, xp.max(depths, 0), accepted, take(predicted.token, path))
    return advanced, Tokens(item(predicted.token, last) + 0 * pending.token), Accepted(path, last), outcome


def bit(row: Field) -> Field:
    """Each row's bit in `ancestors`. The root has none, so that 32 rows fit a signed 32-bit integer."""
    return xp.minimum(row, 1) << xp.maximum(row - 1, 0)
