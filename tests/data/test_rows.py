import numpy as np
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from bitmtp.data.rows import IGNORED, draw_anchors, example_rows, pack
from bitmtp.data.steps import Steps
from bitmtp.models.model import Drafting
from bitmtp.training.loss import attention_mask

_, M = IGNORED, 99
DRAFTING = Drafting(block_size=3, mask_token_id=M)


def test_blocks_target_the_tokens_ahead_and_stop_with_their_reply():
    ids, in_reply = np.arange(10, 19), np.array([0, 0, 1, 1, 1, 1, 0, 1, 1], dtype=bool)
    tokens, targets, weights, positions, parents = example_rows(ids, in_reply, DRAFTING, np.array([1, 4, 6])).tolist()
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


@given(st.lists(st.integers(3, 40), min_size=1, max_size=9), st.integers(1, 200))
def test_packed_rows_see_only_their_own_example_and_block(lengths, most_rows):
    rng, examples = np.random.default_rng(0), []
    for number, length in enumerate(lengths, 1):
        in_reply = np.arange(length) >= 2
        examples.append(
            example_rows(100 * number + np.arange(length), in_reply, DRAFTING, draw_anchors(in_reply, 3, rng))
        )
    batches = pack(examples, most_rows)
    assert sum(rows.weights.sum() for rows in batches) == sum(rows[2].sum() for rows in examples)
    for rows in batches:
        assert rows.tokens.numel() <= most_rows or len(rows.tokens) == 1
        mask = attention_mask(rows)[:, 0]
        assert mask.any(-1).all()
        for sequence, row in (rows.targets != IGNORED).nonzero().tolist():
            target, depth = int(rows.targets[sequence, row]), int(rows.depths[sequence, row])
            expected = [*range(target // 100 * 100, target - depth), *[M] * depth]
            assert rows.tokens[sequence, mask[sequence, row]].tolist() == expected


def test_each_epoch_holds_every_example_once():
    examples = Dataset.from_dict({"ids": [[n, n] for n in range(1, 11)], "in_reply": [[False, True]] * 10})
    steps = Steps(examples.with_format("numpy"), None, 1.0, batch_size=5, micro_batch_rows=64, seed=0)
    drawn = [torch.cat([r.targets[r.weights > 0] for r in steps[step].micro_batches]).tolist() for step in range(4)]
    assert sorted(drawn[0] + drawn[1]) == sorted(drawn[2] + drawn[3]) == list(range(1, 11))
    assert drawn[:2] != drawn[2:]
