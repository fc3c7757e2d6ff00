"""The operations around a drafter and its tree, against the reference and against their definitions."""

import random
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitmtp.kernels import reference
from bitmtp.kernels.operands import LONGEST_MATCH, PAGE, Accepted, Cache, Contexts, Lookup, NormQuant, Rows, Selector
from bitmtp.models.model import pack_matrix
from bitmtp.quant.scheme import Quantization
from tests.helpers import DEVICE, HALF, ON_GPU, page_tables, random_cache, relative_error, stream

triton = pytest.importorskip("bitmtp.kernels.triton")
PARENTS = [0, 0, 0, 1, 2, 2, 5, 3, 6, 0, 8]


def path_to(row, parents=PARENTS):
    return [*path_to(parents[row], parents), row] if row else [0]


def tree_rows(cached, device, parents=PARENTS):
    paths, pages = [path_to(row, parents) for row in range(len(parents))], page_tables(cached, device)
    cached = torch.tensor(cached, device=device)[:, None]
    slots = cached + torch.arange(len(paths), device=device)
    positions = cached + torch.tensor([len(path) - 1 for path in paths], device=device)
    ancestors = 0 * cached + torch.tensor([sum(1 << row - 1 for row in path[1:]) for path in paths], device=device)
    return Rows(0 * slots, slots, positions, positions, pages, ancestors)


def move_path(source, target, rows, paths):
    """From each row's slot to its position, in [..., pages, heads, PAGE, size]."""
    for table, first, path in zip(rows.pages.tolist(), rows.slots[:, 0].tolist(), paths, strict=True):
        for position, slot in enumerate((first + row for row in path), first):
            target[..., table[position // PAGE], :, position % PAGE, :] = source[
                ..., table[slot // PAGE], :, slot % PAGE, :
            ]


@pytest.mark.parametrize(
    ("kernels", "heads", "kv_heads", "size", "dtype"),
    [("numba", 4, 2, 32, torch.float32), ("reference", 4, 2, 32, torch.float32), ("triton", 2, 1, 16, HALF)]
    + ON_GPU * [("triton", 9, 3, 64, HALF), ("triton", 16, 8, 128, HALF), ("triton", 32, 8, 128, torch.float32)],
)
def test_a_trees_rows_have_the_bits_of_plain_decoding(tensor_core_sums, kernels, heads, kv_heads, size, dtype):
    """Its depths cross the end of a chunk, and on a GPU also come after a whole round of the splits."""
    ops, device = import_module(f"bitmtp.kernels.{kernels}"), DEVICE if kernels == "triton" else "cpu"
    on_gpu, norm_quant = device == "cuda", NormQuant(None, 0.0, dtype)
    parents = PARENTS + on_gpu * [random.Random(row).randrange(row) for row in range(len(PARENTS), 32)]
    for cached in (
        [[0, 62], [1022, 1100], [64, 2047], [120, 3000], [0, 62, 1022, 1100] * 12]
        if on_gpu
        else [[62] if kernels == "triton" else [0, 62]]
    ):
        rows = tree_rows(cached, device, parents)
        cache = random_cache(rows, kv_heads, size, dtype)
        queries = torch.randn(len(cached), len(parents), heads, size, device=device).to(dtype)
        mixed = ops.attend(queries.flatten(0, 1), rows, cache, norm_quant, False).values.unflatten(0, rows.slots.shape)
        for row in range(len(parents)) if on_gpu else (0, 4, 7, 10):
            plain, path, at = cache.clone(), path_to(row, parents), rows.positions[:, row : row + 1].clone()
            move_path(cache, plain, rows, [path] * len(cached))
            alone = ops.attend(queries[:, row].contiguous(), Rows(at, at, at, at, rows.pages), plain, norm_quant, False)
            assert torch.equal(mixed[:, row], alone.values), (cached, row)


@pytest.mark.parametrize(("heads", "size"), [(2, 16), *[(3, 64), (2, 128), (4, 128)] * ON_GPU])
def test_a_tree_has_the_same_bits_in_a_large_batch(tensor_core_sums, monkeypatch, heads, size):
    """Its slots cross the end of a chunk, also from the last split to the first."""
    cached = [0, 62, 1023, 1087, 2100] if ON_GPU else [62, 1023]
    rows, norm_quant = tree_rows(cached, DEVICE, PARENTS[:4]), NormQuant(None, 0.0, torch.float32)
    queries, cache = (
        torch.randn(4 * len(cached), heads, size, device=DEVICE).to(HALF),
        random_cache(rows, 1, size, HALF),
    )
    expected = triton.attend(queries, rows, cache, norm_quant, False).values
    for workers in (1, 2, 16) if ON_GPU else (2,):
        stream(monkeypatch, workers, kv_heads=len(cached))
        assert torch.equal(triton.attend(queries, rows, cache, norm_quant, False).values, expected)


@pytest.mark.parametrize("kernels", ["numba", "reference", "triton"])
def test_a_window_hides_the_keys_before_it(kernels):
    ops, device = import_module(f"bitmtp.kernels.{kernels}"), DEVICE if kernels == "triton" else "cpu"
    slots, pages = 190 + torch.arange(5, device=device)[None], page_tables([190], device)
    rows = Rows(slots, slots, slots, slots, pages, starts=0 * slots + 128)
    norm_quant = NormQuant(None, 0.0, torch.float32)
    cache, queries = random_cache(rows, 1, 16), torch.randn(5, 2, 16, device=device)
    mixed = ops.attend(queries, rows, cache, norm_quant, False)
    expected = reference.attend(queries, Rows(*[slots - 128] * 4, pages[:, 2:]), cache, norm_quant, False)
    assert relative_error(mixed.values, expected.values) < 1e-5


def copies_by_definition(text, count):
    def match(end):
        return next(
            (n for n in range(min(LONGEST_MATCH, end + 1)) if text[end - n] != text[-1 - n]),
            min(LONGEST_MATCH, end + 1),
        )

    length, end = max(((match(end), end) for end in range(len(text) - 1)), default=(0, -1))
    return (text[end + 1 :] * count)[:count], length


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=1, max_size=3), st.integers(1, 9))
def test_copies_follow_the_latest_longest_match(texts, count):
    padded = torch.tensor([text + [1] * (PAGE - len(text)) for text in texts[::-1]], dtype=torch.int32)
    pages, newest = torch.arange(len(texts)).flip(0)[:, None], torch.tensor([len(text) - 1 for text in texts])
    found = reference.find_copies(padded, pages, newest, count)
    assert list(zip(*(x.tolist() for x in found), strict=True)) == [copies_by_definition(text, count) for text in texts]


def test_the_search_kernel_finds_the_same():
    pages, newest = page_tables([2500] * 4), torch.tensor([0, 1, 9, 2500], device=DEVICE)
    arguments = torch.randint(3, (pages.numel(), PAGE), dtype=torch.int32, device=DEVICE), pages, newest, 6
    assert all(map(torch.equal, triton.find_copies(*arguments), reference.find_copies(*arguments)))


@pytest.mark.parametrize("ops", [reference, triton])
def test_a_commit_moves_the_accepted_path_and_nothing_else(ops):
    rows, paths = tree_rows([59, 20], DEVICE), [path_to(10), path_to(0)]  # the first crosses the end of a page
    layers, texts = torch.stack([random_cache(rows, 1, 16) for _ in range(2)]), rows.pages.new_zeros(4, PAGE)
    of_rows = torch.randint(99, (22, 24), dtype=torch.int8, device=DEVICE)
    cache, contexts = Cache(layers.clone(), None, texts), Contexts(of_rows, of_rows.new_zeros(2, 24))
    accepted = Accepted(
        torch.tensor([p + [0] * (8 - len(p)) for p in paths], device=DEVICE), torch.tensor([10, 0], device=DEVICE)
    )
    ops.commit(cache, rows, accepted, tokens := torch.arange(16, device=DEVICE).view(2, 8), contexts)
    move_path(layers.clone(), layers, rows, paths)
    assert torch.equal(cache.layers, layers) and torch.equal(contexts.newest, of_rows[[10, 11]])
    first, second = texts[rows.pages].flatten(1).tolist()
    assert [first[60:68], second[21:29]] == tokens.tolist()


@pytest.mark.parametrize("centred", [False, True])
def test_norm_concat(centred):
    parts = [(9 * torch.randn(3, 192, device=DEVICE)).to(dtype) for dtype in (torch.int8, HALF, torch.float32)]
    scheme = Quantization(rule="fitted", group_size=64, scale_dtype="float16", embedding=True)
    tables, indices = (parts[2], pack_matrix(parts[2], scheme, DEVICE)), torch.tensor([[2, 0, 2]], device=DEVICE)
    parts = [*(Lookup(table, indices) for table in tables), *parts[:2]] if centred else parts
    centres = torch.randn(4, 192, device=DEVICE) if centred else None
    ours, expected = (
        x.values * x.scales for x in (triton.norm_concat(parts, centres), reference.norm_concat(parts, centres))
    )
    assert relative_error(ours, expected) < 2e-3


def test_hints_are_raised_and_candidates_rescored():
    selector = Selector(*torch.randn(2, 50, 32, device=DEVICE) / 3, torch.randn(32, device=DEVICE))
    logits, gates = torch.randn(6, 50, device=DEVICE), torch.randn(2, 6, 32, device=DEVICE)
    (hints, newest), matched = torch.randint(50, (2, 2, 3), device=DEVICE), torch.tensor([0, 4], device=DEVICE)
    results = []
    for ops in (reference, triton):
        ops.raise_hints(raised := logits.clone(), gates, selector, hints, matched)
        results.append((raised, *ops.rescore_candidates(*reference.top_tokens(raised, 4), gates, selector, newest)))
        assert torch.equal(raised[:3], logits[:3]) and (raised[3:] > logits[3:]).sum() in (1, 2, 3)
    raised, candidates, chances = (relative_error(ours, expected) for expected, ours in zip(*results, strict=True))
    assert raised < 1e-5 and candidates == 0 and chances < (5e-3 if ON_GPU else 1e-5)  # the selector's dot is TF32
