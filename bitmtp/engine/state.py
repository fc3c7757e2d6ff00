"""What the step reads and writes. Each field is a tensor with a batch axis, which the step sees one sequence of."""

from typing import Any, NamedTuple

Field = Any  # a tensor, or one sequence's part of it as a NumPy or Triton value


class State(NamedTuple):
    """The pending count is `length - cached`, so the paper's alignment (committed = cached + pending) cannot be
    broken. It is at least one. Whatever lies further on in the cache is scratch."""

    cached: Field
    length: Field
    drafts: Field
    limit: Field  # a sequence stands still once its length reaches this


class Choices(NamedTuple):
    """The two best tokens for each of several positions, and their probabilities."""

    token: Field
    confidence: Field
    second: Field
    second_confidence: Field


class Plan(NamedTuple):
    """The rows of a pass."""

    tokens: Field
    slots: Field
    positions: Field
    parents: Field
    guesses: Field  # the first token of the row's branch: the mask, or a second choice
    offered: Field  # how many drafts the chain holds


class Outcome(NamedTuple):
    """What a pass tells the host."""

    committed: Field
    offered: Field
    accepted: Field
    tokens: Field  # the accepted drafts, the next token, the trusted drafts, then scratch


class Tokens(NamedTuple):
    token: Field


class BlockInputs(NamedTuple):
    matched: Field  # how many tokens of the text's end its copy hints follow
    batch_slot: Field


class Block(NamedTuple):
    """A drafter's rows."""

    newest: Field  # the pending token
    slots: Field
    starts: Field  # of the sliding window
    start_ids: Field  # which learned vector a row starts from: by its draft position, and by the length of the match
    batch_slots: Field


class Proposal(NamedTuple):
    """Drafts to choose a tree from."""

    tokens: Field  # [drafts x candidates]
    chances: Field  # [drafts x candidates x candidates]: of each candidate, after each one of the depth before


class Tree(NamedTuple):
    """The rows of a pass that verifies drafts: see `Rows`."""

    tokens: Field
    slots: Field
    positions: Field
    ancestors: Field
    parents: Field  # as rows
