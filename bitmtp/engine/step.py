"""The decoding step: which rows a pass holds, and what their predictions commit.

Every mode accepts drafts by `verify`, and commits them by `advance`. `tree.py` plans the rows of a tree. Here, a pass
holds a chain (pending tokens, then drafts) and after it branches, each hung on a chain row. A branch is a run of
masks, which may start with a second choice for the draft after that row.

These functions see one sequence. They keep to what NumPy and Triton spell alike: a CPU runs them as they are,
and a GPU compiles them with `xp` standing for `triton.language`, so that the CUDA Graph never waits for the
host. Hence vectors have a power of two of lanes, and an `if` may test only `rules`.
"""

from dataclasses import dataclass

import numpy as xp

from bitmtp.engine.state import Choices, Field, Outcome, Plan, State


@dataclass(frozen=True)
class Rules:
    """A mode for one model, as constants."""

    width: int
    masks: int  # the longest branch: its parent row already predicts the next token
    mask_token: int
    lookahead: int
    second_choices: bool
    lossy: bool
    threshold: float
    shortest_run: int
    row_lanes: int
    chain_lanes: int
    # Rows are ranked by expected acceptance, the chance that one yields a token, in log buckets from 0 (certain).
    buckets: int = 64
    buckets_per_halving: int = 6
    usual_chance: float = 0.6  # of a draft; counted once among the real ones, so that few or none give a mean


def plan(state: State, chain: Choices, rules: Rules) -> tuple[Plan]:
    row, pending = xp.arange(0, rules.row_lanes), state.length - state.cached
    slots = state.cached + row
    if not rules.masks:
        tokens = take(chain.token, row)
        result = Plan(tokens, slots, slots, slots, tokens, 0 * pending)
    else:
        # Two branches for each count of accepted drafts: masks alone, and masks after a second choice.
        branch = xp.arange(0, 2 * rules.chain_lanes)
        if rules.lookahead:
            offered, lengths = spend_rows(state, chain, rules)
        else:
            offered, lengths = state.drafts, xp.where((branch == 0) & (state.drafts == 0), rules.masks, 0)
        ends = pending + offered + xp.cumsum(lengths, 0)
        own = xp.min(xp.where(row[:, None] < ends[None, :], branch[None, :], 2 * rules.chain_lanes), 1)
        in_branch = (row >= pending + offered) & (own < 2 * rules.chain_lanes)
        depth = xp.where(in_branch, row + 1 - take(ends - lengths, own), 0)
        parents = xp.where(in_branch, state.length - 1 + own // 2, slots)
        guesses = xp.where(own % 2 == 1, take(chain.second, own // 2 + 1), rules.mask_token)
        tokens = xp.where(depth == 1, guesses, rules.mask_token)
        tokens = xp.where(row < pending + offered, take(chain.token, row), tokens)
        # Rows left over are masks that nothing reads.
        result = Plan(tokens, slots, parents + depth, parents, guesses, offered)
    return (result,)


def spend_rows(state: State, chain: Choices, rules: Rules) -> tuple[Field, Field]:
    """How many drafts to verify, and each branch's length: as many rows as fit, by expected acceptance."""
    lane, branch = xp.arange(0, rules.chain_lanes), xp.arange(0, 2 * rules.chain_lanes)
    accepted, is_second = branch // 2, branch % 2 == 1
    room = rules.width - (state.length - state.cached)
    usable = xp.minimum(state.drafts, room)
    chances = xp.where(lane == 0, 1.0, xp.where(lane <= usable, chain.confidence, 0.0))  # taken at their word
    reach = xp.cumprod(chances, 0)
    reached, passed = take(reach, accepted), take(reach, accepted + 1)
    rescued = xp.where(accepted < usable, reached * take(chain.second_confidence, accepted + 1), 0.0)
    stopped = reached - passed - rescued
    # Each mask is less likely to be accepted than the one before, by the mean chance of a draft.
    mean = xp.sum(xp.where(lane == 0, rules.usual_chance, chances), 0) / (usable + 1)
    buckets_per_mask = xp.maximum(log_bucket(mean + 0 * reached, rules), 1)

    # From here on, values are [buckets, branches]: a plan for every bucket at which to cut off.
    cut_off = xp.arange(0, rules.buckets)[:, None]
    in_chain, goes_on = log_bucket(reached, rules) <= cut_off, log_bucket(passed, rules) <= cut_off
    for_masks = cut_off - xp.where(goes_on, log_bucket(stopped, rules), log_bucket(reached, rules))
    for_second = cut_off - log_bucket(rescued, rules) + buckets_per_mask if rules.second_choices else 0 * for_masks
    lengths = xp.maximum(xp.where(is_second[None, :], for_second, for_masks), 0) // buckets_per_mask
    lengths = xp.where(in_chain, xp.minimum(lengths, rules.masks), 0)
    if rules.lookahead <= rules.masks:  # rank the stopping rows, which have two branches each
        order = log_bucket(stopped, rules) * rules.chain_lanes + accepted[None, :]
        rank = xp.sum(xp.where(order < xp.max(order, 0)[:, None], 1, 0), 1) // 2
        lengths = xp.where(rank[None, :] < rules.lookahead, lengths, 0)
    drafts = xp.max(xp.where(in_chain, accepted[None, :], 0), 1)
    fits = drafts + xp.sum(lengths, 1) <= room
    best = xp.max(xp.where(fits, xp.arange(0, rules.buckets), 0), 0)
    return item(drafts, best), xp.sum(xp.where(cut_off == best, lengths, 0), 0)


def accept(state: State, rows: Plan, predicted: Choices, rules: Rules) -> tuple[State, Choices, Outcome]:
    """The next state and chain, given each row's predictions."""
    lane, pending = xp.arange(0, rules.chain_lanes), state.length - state.cached
    if not rules.masks:
        accepted, drafts, sources = 0 * pending, 0 * pending, 0 * lane
    else:
        row, depth = xp.arange(0, rules.row_lanes), rows.positions - rows.parents
        depths = xp.where(lane < pending + rows.offered, lane + 1 - pending, -1)
        on_path = lane[None, :] <= lane[:, None]
        accepted = xp.max(verify(take(rows.tokens, lane), take(predicted.token, lane - 1), depths, on_path), 0)
        last = pending - 1 + accepted  # the last row whose inputs were all right
        # New drafts come from the branches on that row; from a second choice's if it was the next token.
        apt = (rows.guesses == rules.mask_token) | (rows.guesses == item(predicted.token, last))
        depth = xp.where(apt & (rows.parents == state.cached + last), depth, 0)
        drafts = xp.max(depth, 0)
        sources = xp.max(xp.where(depth[None, :] == lane[:, None], row[None, :], 0), 1)
        sources = xp.where(lane == 0, last, sources)
    # A second choice's row saw the very tokens that will verify its draft. Only rounding can differ.
    sure = take(rows.tokens, sources) != rules.mask_token
    chain = Choices(
        take(predicted.token, sources),
        xp.where(sure, 1.0, take(predicted.confidence, sources)),
        take(predicted.second, sources),
        xp.where(sure, 0.0, take(predicted.second_confidence, sources)),
    )

    trusted = 0 * pending
    if rules.lossy:
        run = xp.minimum(first((lane > 0) & (chain.confidence <= rules.threshold)), drafts + 1)
        trusted = xp.where(run >= rules.shortest_run, run - 1, 0)
        drafts = xp.where(run >= rules.shortest_run, 0, drafts)
    new = xp.arange(0, 2 * rules.chain_lanes)
    tokens = xp.where(new < accepted, take(predicted.token, pending - 1 + new), take(chain.token, new - accepted))
    advanced = advance(state, accepted, trusted, drafts)
    return advanced, chain, Outcome(advanced.length - state.length, rows.offered, accepted, tokens)


def verify(tokens: Field, expected: Field, depths: Field, on_path: Field) -> Field:
    """Each row's depth if it is accepted, or else -1. A draft is accepted if it and its ancestors are as expected.

    `expected` is what the model predicted at the row's parent, and the newest committed token has depth 0.
    `on_path[row, other]` is set for the row itself and for its ancestors.
    """
    wrong = (depths > 0) & (tokens != expected)
    return xp.where(xp.max(xp.where(on_path & wrong[None, :], 1, 0), 1) == 0, depths, -1)


def advance(state: State, accepted: Field, trusted: Field, drafts: Field) -> State:
    """Commits the accepted drafts, the model's next token and the trusted drafts, up to the limit."""
    length = xp.minimum(state.length + accepted + 1 + trusted, state.limit)
    cached = xp.minimum(state.length + accepted, length - 1)  # the next pass predicts from the newest token's row
    return State(cached, length, drafts, state.limit)


def log_bucket(chances: Field, rules: Rules) -> Field:
    """[1, lanes]. A chance too small for any bucket gets one that no plan reaches."""
    steps = xp.exp2(xp.arange(0, rules.buckets) / -rules.buckets_per_halving)
    return xp.sum(xp.where(steps[:, None] > chances[None, :], 1, 0), 0)[None, :]


def first(flags: Field) -> Field:
    """The first lane that is set, or the count of lanes."""
    return xp.min(xp.where(flags, xp.arange(0, flags.shape[0]), flags.shape[0]), 0)


def take(values: Field, indices: Field) -> Field:
    """`values[indices]`, and zero out of range."""
    return xp.sum(xp.where(indices[:, None] == xp.arange(0, values.shape[0])[None, :], values[None, :], 0), 1)


def item(values: Field, index: Field) -> Field:
    return xp.sum(xp.where(xp.arange(0, values.shape[0]) == index, values, 0), 0)
