import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from bitmtp.data.packing import Packing
from bitmtp.data.rows import IGNORED, draw_anchors, example_rows
from bitmtp.data.steps import Steps
from bitmtp.models.model import Drafting
from bitmtp.training.network import dense_mask

_, M = IGNORED, 99
DRAFTING = Drafting(block_size=3, mask_token_id=M)


def test_blocks_target_the_tokens_ahead_and_stop_with_their_reply():
    ids, in_reply = np.arange(10, 19), np.array([0, 0, 1, 1, 1, 1, 0, 1, 1], dtype=bool)
    tokens, targets, weights, positions, parents = map(list, example_rows(ids, in_reply, DRAFTING, np.array([1, 4, 6])))
    assert tokens == [10, 11, 12, 13, 14, 15, 16, 17, M, M, M]
    assert targets == [_, 12, 13, 14, 15, _, 17, 18, 13, 14, 18]
    assert weights == [0, 2, 1, 1, 2, 0, 2, 1, 1, 1, 1]
    assert positions == [0, 1, 2, 3, 4, 5, 6, 7, 2, 3, 7]
    assert parents == [0, 1, 2, 3, 4, 5, 6, 7, 1, 1, 6]


def test_anchors_reach_every_reply_position_at_the_asked_rate():
    in_reply, rng = np.arange(120) >= 20, np.random.default_rng(0)
    draws = [draw_anchors(in_reply, 8 / 0.7, rng) for _ in range(400)]
    assert set(np.concatenate(draws)) == set(range(19, 119))
    assert abs(np.mean([len(anchors) for anchors in draws]) * 8 - 70) < 2


@given(st.lists(st.integers(3, 40), min_size=1, max_size=9), st.integers(1, 200), st.booleans(), st.integers(1, 3))
def test_packed_rows_see_only_their_own_example_and_block(lengths, most_rows, sparse, ranks):
    rng, examples, packing = np.random.default_rng(0), [], Packing(most_rows, sparse, 3)
    for number, length in enumerate(lengths, 1):
        in_reply = np.arange(length) >= 2
        examples.append(
            example_rows(100 * number + np.arange(length), in_reply, DRAFTING, draw_anchors(in_reply, 3, rng))
        )
    groups, weight = packing.share_out(examples, ranks), 0
    assert len(groups) % ranks == 0
    for group in filter(None, groups):
        assert sum(rows.size for rows in group) <= most_rows or len(group) == 1
        batch = packing.pack(group)
        assert dense_mask(batch.sequences).any(-1).all()
        for targets, depths, twins in ((batch.next_tokens, [0], batch.text), (batch.drafts, [1, 2], batch.sequences)):
            weight += targets.weights.sum()
            for index, column in targets.weights.nonzero().tolist():
                row, target, _, twin = (int(field[index, column]) for field in targets)
                first, depth = target // 100 * 100, depths[column]
                assert seen(batch.sequences, row) == [*range(first, target - depth), *[M] * depth]
                assert seen(twins, twin) == [*range(first, target)]
    assert weight == sum(rows.weights.sum() for rows in examples)


def seen(sequences, row):
    sequence, row = divmod(row, sequences.tokens.shape[1])
    return sequences.tokens[sequence, dense_mask(sequences)[sequence, 0, row]].tolist()


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_each_epoch_holds_every_example_once_over_all_ranks(ranks):
    examples = Dataset.from_dict({"ids": [[n, n] for n in range(1, 11)], "in_reply": [[False, True]] * 10})

    def tokens(step):
        for rank in range(ranks):
            data = Steps(examples.with_format("numpy"), None, 1.0, 5, Packing(64, False, 1), 0, rank, ranks)[step]
            assert (data.rows, data.targets, len(data.micro_batches)) == (5, 5, 1)
            targets = data.micro_batches[0].next_tokens
            yield from targets.tokens[targets.weights > 0].tolist()

    drawn = [list(tokens(step)) for step in range(4)]
    assert sorted(drawn[0] + drawn[1]) == sorted(drawn[2] + drawn[3]) == list(range(1, 11))
    assert drawn[:2] != drawn[2:]
