"""Each Triton kernel against its reference, at real models' shapes: on a GPU, or else in the interpreter."""

import pytest
import torch
import torch.nn.functional as F

from bitmtp.kernels import reference
from bitmtp.kernels.operands import EXCLUDED, Activations, NormQuant, Rows, Sampler
from bitmtp.models.architecture import Architecture
from bitmtp.models.model import new_quantization, pack_matrix
from bitmtp.quant.activations import to_int8
from tests.helpers import (
    DEVICE,
    HALF,
    ON_GPU,
    assert_same_activations,
    chain_and_blocks,
    page_tables,
    random_cache,
    relative_error,
    stream,
    train_settings,
)

triton = pytest.importorskip("bitmtp.kernels.triton")
pytestmark = pytest.mark.usefixtures("tensor_core_sums")

MODELS = ["bonsai-1.7b", "smollm2-135m", *(["bonsai-4b", "bonsai-8b", "bitnet-2b"] if ON_GPU else [])]
WIDTHS = (1, 8, 15, 29, 64, 130, 300, 1100) if ON_GPU else (1, 15)


@pytest.fixture(params=MODELS)
def model(request):
    """Its config, with the head size, the scheme and a vocabulary that the interpreter can bear."""
    settings = train_settings(f"model={request.param}").model
    architecture = Architecture.from_dict(settings.shape)
    config = architecture.config
    config.head_dim, config.scheme = architecture.head_size, new_quantization(architecture, settings)
    config.vocab_size = config.vocab_size if ON_GPU else 4096 + config.vocab_size % 64
    return config


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def matrix_shape(model, name):
    hidden, inner, queries = model.hidden_size, model.intermediate_size, model.num_attention_heads * model.head_dim
    return {
        "qkv": (queries + 2 * model.num_key_value_heads * model.head_dim, hidden),
        "output": (hidden, queries),
        "down": (hidden, inner),
        "head": (model.vocab_size, hidden),
    }[name]


def with_fewer_programs(outputs, groups, monkeypatch):
    """For the interpreter: a quarter of the outputs, which get the same tiles on a quarter of the card."""

    def tiles(outputs):
        return [triton.tiles.ternary_tiles(width, outputs, groups, 1, False, False) for width in WIDTHS]

    expected, card, fewer = tiles(outputs), triton.tiles.card(), outputs // 256 * 64 - -outputs % 64
    monkeypatch.setattr(triton.tiles, "card", lambda: card._replace(multiprocessors=card.multiprocessors // 4))
    assert tiles(fewer) == expected
    return fewer


def first_rows(x, count):
    return x.select(slice(count))


def summed(parts):
    """In the order in which the next kernel adds split-K's parts."""
    return sum(parts[1:], parts[0])


@pytest.mark.parametrize("name", ["qkv", "output", "down", "head"])
def test_ternary_linear_is_right_and_the_same_at_every_width(model, name, monkeypatch):
    outputs, inputs = matrix_shape(model, name)
    if not ON_GPU and outputs >= 2048:
        outputs = with_fewer_programs(outputs, inputs // model.scheme.group_size, monkeypatch)
    weight = pack_matrix(randn(outputs, inputs), model.scheme, DEVICE)
    x = Activations(*to_int8(randn(max(WIDTHS), inputs)))
    widest = triton.linear(x, weight, False)
    assert relative_error(widest.sum(0), reference.linear(x, weight, False)[0]) < 1e-6
    for width in WIDTHS[:-1]:
        assert torch.equal(summed(triton.linear(first_rows(x, width), weight, False)), summed(widest)[:width])
    if ON_GPU or name == "output":
        x = Activations(*to_int8(randn(2048 if ON_GPU else 70, inputs)))
        prefilled = triton.linear(x, weight, True)
        assert relative_error(prefilled, reference.linear(x, weight, False)) < 1e-6
        for width in WIDTHS if ON_GPU else ():
            assert torch.equal(triton.linear(first_rows(x, width), weight, True), prefilled[:, :width])


@pytest.mark.parametrize("ternary", [False, True])
def test_a_wide_matmul_adds_split_ks_parts_itself_to_the_same_bits(monkeypatch, ternary):
    monkeypatch.setattr("bitmtp.kernels.triton.tiles.FOLD_FROM", 0)
    values, weight = randn(70, 19 * 64, dtype=HALF), randn(64, 19 * 64, dtype=HALF)  # the last part is shorter
    x = Activations(*to_int8(values)) if ternary else Activations(values, None)
    weight = pack_matrix(weight, new_quantization(*smollm2()), DEVICE) if ternary else weight
    wide, narrow = triton.linear(x, weight, False), triton.linear(first_rows(x, 3), weight, False)
    assert len(wide) == 1 < len(narrow) and torch.equal(wide[0, :3], summed(narrow))


@pytest.mark.parametrize("int8", [False, True])
def test_a_last_part_that_overhangs_counts_each_input_once(int8):
    scheme = new_quantization(*smollm2())
    weight = pack_matrix(randn(192, 19 * 64), scheme, DEVICE)  # in four parts of five groups
    values = randn(3, 19 * 64)
    x = Activations(*to_int8(values)) if int8 else Activations(values, None)
    parts = triton.linear(x, weight, False)
    assert len(parts) == 4 and relative_error(parts.sum(0), reference.linear(x, weight, False)[0]) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("ternary", [False, True])
def test_linear_on_float_activations(ternary, dtype):
    scheme = new_quantization(*smollm2())
    weight = pack_matrix(randn(961, 576), scheme, DEVICE) if ternary else randn(961, 584, dtype=dtype)
    x = Activations(randn(70, weight.shape[1], dtype=dtype), None)
    expected = x.values.double() @ (weight.unpack().dense() if ternary else weight).double().T
    for prefill in (True, False):
        widest = triton.linear(x, weight, prefill)
        assert relative_error(widest.sum(0), expected) < 1e-5
    for width in (1, 29):
        assert torch.equal(summed(triton.linear(first_rows(x, width), weight, False)), summed(widest)[:width])


def smollm2():
    settings = train_settings("model=smollm2-135m").model
    return Architecture.from_dict(settings.shape), settings


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
@pytest.mark.parametrize("parts", [0, 4])
def test_add_residual(model, parts, dtype):
    hidden, update = randn(5, model.hidden_size), randn(parts, 5, model.hidden_size) if parts else None
    norm_quant, ours = NormQuant(randn(model.hidden_size), 1e-6, dtype), hidden.clone()
    assert_same_activations(
        triton.add_residual(ours, update, norm_quant), reference.add_residual(hidden, update, norm_quant)
    )
    assert relative_error(ours, hidden) < 1e-6


@pytest.mark.parametrize(("activation", "normed"), [("silu", False), ("relu2", True)])
def test_gate(model, activation, normed):
    inner, hidden = model.intermediate_size if ON_GPU else 192, model.hidden_size
    weight = pack_matrix(randn(2 * inner, hidden) / hidden**0.5, model.scheme, DEVICE)
    x = Activations(*to_int8(randn(max(WIDTHS), hidden)))
    x.values[1] = 0  # a silent row has no largest value to divide by
    norm_quant = NormQuant(randn(inner) if normed else None, 1e-5, torch.int8)
    for prefill in (True, False):
        widest = triton.gate(x, weight, activation, norm_quant, prefill)
        assert_same_activations(widest, reference.gate(x, weight, activation, norm_quant, False))
    for width in WIDTHS[:-1]:
        narrow = triton.gate(first_rows(x, width), weight, activation, norm_quant, False)
        assert all(map(torch.equal, narrow, first_rows(widest, width)))


def test_a_dense_gate_is_right_and_the_same_at_every_width():
    weight, x = randn(2 * 96, 576, dtype=HALF) / 24, Activations(randn(70, 576, dtype=HALF), None)
    norm_quant = NormQuant(None, 0.0, HALF)
    widest = triton.gate(x, weight, "silu", norm_quant, False)
    assert_same_activations(widest, reference.gate(x, weight, "silu", norm_quant, False), 1e-2)
    for width in (1, 29):
        assert torch.equal(
            triton.gate(first_rows(x, width), weight, "silu", norm_quant, False).values, widest.values[:width]
        )


def test_rotate(model):
    size = model.head_dim
    rows, qkv = chain_and_blocks([0, 61]), randn(2, 22, matrix_shape(model, "qkv")[0])
    gains, angles = randn(2, size) if model.model_type == "qwen3" else None, randn(80, 2, size // 2)
    cache = random_cache(rows, model.num_key_value_heads, size, HALF)
    ours = cache.clone()
    queries = triton.rotate(qkv, gains, 1e-6, angles, rows, ours)
    assert relative_error(queries, reference.rotate(qkv, gains, 1e-6, angles, rows, cache)) < 2e-4
    assert relative_error(ours, cache) < 2e-4


def test_store_kv_writes_each_layer_as_rotate_does():
    rows, kv, gains, angles = chain_and_blocks([0, 61]), randn(2, 22, 3 * 4 * 16), randn(3, 2, 16), randn(80, 2, 8)
    layers = torch.stack([random_cache(rows, 2, 16) for _ in range(3)])
    ours = layers.clone()
    triton.store_kv(kv, gains, 1e-6, angles, rows, ours)
    for index, cache in enumerate(layers):
        reference.rotate(F.pad(kv[..., index * 64 :][..., :64], (32, 0)), gains[index], 1e-6, angles, rows, cache)
    assert relative_error(ours, layers) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (HALF, 5e-3)])
@pytest.mark.parametrize("prefill", [False, True])
def test_attend(model, prefill, dtype, tolerance):
    rows = chain_and_blocks([0, 59, 1085] if ON_GPU else [59])  # blocks and chains straddle chunks of keys
    heads, size, batch = model.num_attention_heads, model.head_dim, len(rows.slots)
    queries = randn(11 * batch, heads, size, dtype=dtype)
    cache = random_cache(rows, model.num_key_value_heads, size, dtype)
    norm_quant = NormQuant(randn(heads * size) if model.model_type == "bitnet" else None, 1e-5, torch.int8)
    expected = reference.attend(queries, rows, cache, norm_quant, False)
    assert_same_activations(triton.attend(queries, rows, cache, norm_quant, prefill), expected, tolerance)


@pytest.mark.parametrize("cached", [60, 1020, 2300] if ON_GPU else [1021])
def test_attention_has_the_same_bits_alone_and_in_a_wide_pass(model, cached):
    heads, size = model.num_attention_heads, model.head_dim
    if not ON_GPU:
        heads, model.num_key_value_heads = heads // model.num_key_value_heads, 1
    rows, queries = chain_and_blocks([cached]), randn(11, heads, size, dtype=HALF)
    cache = random_cache(rows, model.num_key_value_heads, size, HALF)
    norm_quant = NormQuant(None, 0.0, torch.float32)
    wide = triton.attend(queries, rows, cache, norm_quant, False).values
    assert relative_error(wide, reference.attend(queries, rows, cache, norm_quant, False).values) < 5e-3
    for size, width in [(3, 11), (40, 11), (40, 4), (300, 1)] if ON_GPU else ():  # a batch compiles to other code
        batch = Rows(*(field[:, :width].repeat(size, 1) for field in rows[:4]), rows.pages.repeat(size, 1))
        mixed = triton.attend(queries[:width].repeat(size, 1, 1), batch, cache, norm_quant, False).values
        assert torch.equal(mixed[-width:], wide[:width])
    for row in range(5):
        alone = Rows(*(field[:, row : row + 1].clone() for field in rows[:4]), rows.pages)
        assert torch.equal(triton.attend(queries[row : row + 1], alone, cache, norm_quant, False).values[0], wide[row])


def test_a_program_that_takes_several_splits_gives_the_bits_of_one_for_each(monkeypatch):
    slots, norm_quant = torch.tensor([[0], [130], [270]], device=DEVICE), NormQuant(None, 0.0, torch.float32)
    rows = Rows(slots, slots, slots, slots, page_tables([270] * 3))
    queries, cache = randn(3, 2, 16, dtype=HALF), random_cache(rows, 1, 16, HALF)
    with monkeypatch.context() as patch:
        stream(patch, workers=2, kv_heads=3)
        batched = triton.attend(queries, rows, cache, norm_quant, False).values
    for index in range(3):
        alone = Rows(*(field[index, None].clone() for field in rows[:5]))
        assert torch.equal(
            triton.attend(queries[index, None], alone, cache, norm_quant, False).values[0], batched[index]
        )


def test_embed(model):
    table = randn(model.vocab_size, model.hidden_size, dtype=HALF)
    tokens = torch.tensor([[0, 17, model.vocab_size - 1]], device=DEVICE)
    for weight in (table, pack_matrix(table, model.scheme, DEVICE) if model.scheme.embedding else table):
        assert torch.equal(triton.embed(weight, tokens), reference.embed(weight, tokens))


@pytest.mark.parametrize("vocabulary", [333, 49152, 151669])
@pytest.mark.parametrize("count", [1, 2])
def test_top_tokens_take_the_first_of_equals(vocabulary, count):
    scores = randn(4, vocabulary) * 3
    scores[1, [300, 301, -1]] = scores[2, -1] = 20
    scores[3, 2:] = EXCLUDED
    (tokens, confidence), expected = triton.top_tokens(scores, count), reference.top_tokens(scores, count)
    assert torch.equal(tokens, expected[0])
    assert (tokens[:, 1].tolist(), tokens[0, 2]) == ([300, 301][:count], vocabulary - 1)
    assert relative_error(confidence, expected[1]) < 1e-5


@pytest.mark.parametrize("vocabulary", [333, 49152, 151669])
def test_top_tokens_find_runners_up_that_are_neighbours(vocabulary):
    scores = randn(2, vocabulary)
    scores[0, 32:40] = scores[1, -8:] = 9 + torch.rand(8, device=DEVICE)
    (tokens, confidence), expected = triton.top_tokens(scores, 8), reference.top_tokens(scores, 8)
    assert torch.equal(tokens, expected[0]) and relative_error(confidence, expected[1]) < 1e-5


@pytest.mark.parametrize("vocabulary", [333, 151669 if ON_GPU else 4500])
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(None, None), ([1, 50], None), (None, [0.3, 0.9]), ([333, 20], [0.5, 0.8])]
)
def test_perturb_cuts_as_transformers_does_and_draws_the_references_noise(vocabulary, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = randn(4, vocabulary) * 3 - torch.tensor([0, 0, 30, 0], device=DEVICE)[:, None]  # one row is all negative
    positions, temperature = torch.tensor([[0, 7], [7, 30_000]], device=DEVICE), [0.5, 1.0]
    floats = (values and torch.tensor(values, device=DEVICE).float() for values in (temperature, top_k, top_p))
    sampler = Sampler(torch.tensor([2**62 + 5, 9], device=DEVICE), *floats)
    scores, expected = triton.perturb(logits, positions, sampler), reference.perturb(logits, positions, sampler)
    for row in range(4):
        warped = logits[row : row + 1].double() / temperature[row // 2]
        for warper, values in ((TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p)):
            warped = warper(values[row // 2])(None, warped) if values else warped
        assert torch.equal(expected[row] > EXCLUDED, warped[0].isfinite())
    assert torch.equal(scores > EXCLUDED, expected > EXCLUDED)
    # float32 blurs the worst draws, which never win
    assert torch.allclose(scores.topk(20).values, expected.topk(20).values, atol=1e-4)
    assert (scores - expected).abs().mean() < 1e-5
    alone = Sampler(*(None if field is None else field[1:] for field in sampler))
    assert torch.equal(triton.perturb(logits[3:].clone(), positions[1:, 1:].clone(), alone), scores[3:])


@pytest.mark.parametrize("ops", [reference, triton])
def test_a_sequence_is_untouched_by_the_stages_that_only_its_neighbours_need(ops):
    logits, positions = randn(2, 333) * 9, torch.tensor([[4], [4]], device=DEVICE)
    seeds, temperatures = torch.tensor([1, 2], device=DEVICE), torch.tensor([0.0, 0.7], device=DEVICE)
    uncut = ops.perturb(logits, positions, Sampler(seeds, temperatures, None, None))
    neutral = Sampler(seeds, temperatures, 0 * temperatures + 333, 0 * temperatures + 2)
    assert torch.equal(ops.perturb(logits, positions, neutral), uncut) and torch.equal(uncut[0], logits[0])
    only_top_k = neutral._replace(top_k=0 * temperatures + 5)
    assert (ops.perturb(logits, positions, only_top_k) > EXCLUDED).sum(1).tolist() == [5, 5]
