"""Every means to speed keeps the gradients of the simple form."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.data import DataLoader

from bitmtp import Engine
from bitmtp.data.packing import Packing
from bitmtp.data.rows import draw_anchors, example_rows
from bitmtp.data.steps import StepData
from bitmtp.data.stories import stories
from bitmtp.devices import pick_device
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.model import Drafting
from bitmtp.models.source import locate
from bitmtp.training import objective
from bitmtp.training.distributed import OneRank
from bitmtp.training.network import block_mask, dense_mask
from bitmtp.training.plan import make_plan
from bitmtp.training.qat import QATModule
from bitmtp.training.start import from_checkpoint, from_scratch
from tests.helpers import DEVICE, DEVICES, ON_GPU, labelled, relative_error, train_settings
from tests.training.simple import Simple

BITNET = "model.shape.model_type=bitnet", "+model.shape.hidden_act=relu2", "model.quantization.rule=absmean"
UNTIED_LLAMA = "model.shape.model_type=llama", "model.shape.tie_word_embeddings=false", "model.shape.vocab_size=333"


def module_for(run, *overrides, device="cpu"):
    """As `Trainer.fit` would set it up."""
    settings, device = train_settings("trainer.learning_rate=3e-3", *overrides).with_recipe(), pick_device(device)
    if run:
        checkpoint = Checkpoint(locate(run), int8_activations=settings.model.int8_activations)
        start = from_checkpoint(checkpoint, settings.model, settings.objective)
    else:
        start = from_scratch(settings.model, settings.objective, [story.solution for story in stories("test")])
    torch.compiler.reset()
    module = QATModule(
        settings, start, settings.schedule("ternary", 1, 1, 0), make_plan(settings, start.architecture, device, 1)
    )
    module.trainer = Trainer(strategy=OneRank(device), accelerator=device.type, devices=1, barebones=True)
    module.trainer.datamodule = SimpleNamespace(val_dataloader=list)
    module.setup("fit")
    return module


def fit(module, batch, steps, *callbacks):
    """Takes the same batch each time, through Lightning."""
    device = module.plan.device
    trainer = Trainer(
        strategy=OneRank(device), accelerator=device.type, devices=1, logger=False,
        max_steps=steps, limit_val_batches=0, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, callbacks=list(callbacks),
    )  # fmt: skip
    module.setup = lambda stage: None
    trainer.fit(module, DataLoader([batch] * steps, batch_size=None))


def some_examples(start, count):
    """Ids, the length of the prompt, and anchors, of which the last has its block cut short."""
    for story in stories("test")[:count]:
        messages = [{"role": "user", "content": story.question}, {"role": "assistant", "content": story.solution}]
        ids, in_reply = labelled(start.chat, messages)
        prompt = in_reply.index(True)
        yield ids, prompt, [prompt - 1, prompt + 4, len(ids) - 5] if start.drafting else []


def step_data(module, examples):
    packing = Packing(module.plan.micro_batch_rows, module.plan.sparse, module.start.block_size)
    rows = [
        example_rows(np.array(ids), np.arange(len(ids)) >= prompt, module.start.drafting, np.array(anchors, dtype=int))
        for ids, prompt, anchors in examples
    ]
    return StepData(
        [packing.pack(group) for group in packing.share_out(rows, 1)], 0, int(sum(r.weights.sum() for r in rows))
    )


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def check_gradients(module, count=3):
    """After one update, so that rounded weights must have followed their latents, and have left the frozen ones."""
    start, settings, latents = module.start, module.objective.settings, module.latents
    examples = list(some_examples(start, count))
    first = {name: latent.clone() for name, latent in latents.items()}

    def simple_gradient(dtype):
        frozen = Simple(start, first, dtype) if settings.hold else None
        return Simple(start, latents, dtype).gradient(examples, settings, frozen)

    fit(module, batch := step_data(module, examples), 1)
    assert not any(map(torch.equal, first.values(), latents.values()))
    _, norm = module.accumulate_gradients(module.trainer.strategy.batch_to_device(batch))
    expected, tolerance = simple_gradient(torch.float32), 1e-4
    if start.scheme.int8_activations or module.plan.dtype == torch.bfloat16:  # the bound is the oracle's own noise
        tolerance = 2 * relative_error(joined(simple_gradient(torch.bfloat16).values()), joined(expected.values()))
    assert relative_error(joined(module.gradients), joined(expected.values())) < tolerance < 0.3
    assert all(relative_error(latents[name].grad, expected[name]) < 10 * tolerance for name in expected)
    assert norm == pytest.approx(float(joined(expected.values()).norm()), rel=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "overrides",
    [
        "objective=sft",
        "objective=mtp",
        "objective=mtp model.int8_activations=true",
        "objective=mtp trainer.micro_batch_rows=1",
        "objective=mtp trainer.gradient_checkpointing=true",
        "objective=distill objective.hold=3",
        "objective=distill objective.hold=0 trainer.micro_batch_rows=150",
        "objective=distill objective.sharpness=null",
    ],
)
def test_packing_chunks_and_rounding_once_keep_the_gradients(run, overrides, device, monkeypatch):
    monkeypatch.setattr(objective, "CHUNK_LOGITS", 512 * 20)
    check_gradients(module_for(run, "model.int8_activations=false", *overrides.split(), device=device))


@pytest.mark.parametrize("shape", [BITNET, UNTIED_LLAMA])
def test_so_they_do_in_the_other_families(shape):
    check_gradients(module_for(None, "model.int8_activations=false", *shape))


@pytest.mark.parametrize(
    "overrides",
    ["objective=distill model.int8_activations=false"]
    + ON_GPU * ["objective=mtp", "objective=mtp model.int8_activations=false trainer.gradient_checkpointing=true"],
)
def test_compiling_keeps_the_gradients(run, overrides, monkeypatch):
    """On a GPU, this is also FlexAttention."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    module = module_for(run, "trainer.compile=true", "trainer.micro_batch_rows=700", *overrides.split(), device=DEVICE)
    check_gradients(module, 13 if ON_GPU else 3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_sharding_leaves_the_compiled_graphs_as_they_are(run, monkeypatch):
    def record(graph, _):
        shapes[-1].append([str(getattr(node.meta.get("example_value"), "shape", "")) for node in graph.graph.nodes])
        return graph

    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    shapes = []
    try:
        for trainer in ("default", "fsdp"):
            shapes.append([])
            module = module_for(run, "trainer.compile=true", f"trainer={trainer}")
            module.network(step_data(module, some_examples(module.start, 2)).micro_batches[0].sequences)
    finally:
        torch.distributed.destroy_process_group()
    assert shapes[0] == shapes[1] and len(shapes[0]) == 1


def test_the_optimiser_is_adamw_on_clipped_gradients(run):
    module = module_for(
        run, "trainer.clip=0.01", "trainer.max_steps=4", "trainer.warmup=0.5", "trainer.schedule=linear"
    )
    batch, rates = step_data(module, list(some_examples(module.start, 2))), iter([1.5e-3, 3e-3, 3e-3, 1.5e-3])
    copies = [latent.clone() for latent in module.latents.values()]
    groups = [{"params": [copy], "weight_decay": 0.1 * (copy.dim() == 2)} for copy in copies]
    plain = torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=False)

    def plain_step(*_):
        module.accumulate_gradients(batch)
        for copy, gradient in zip(copies, module.gradients, strict=True):
            copy.grad = gradient.clone()
            gradient.zero_()
        assert torch.nn.utils.clip_grad_norm_(copies, 0.01) > 0.01
        rate = next(rates)
        for group in plain.param_groups:
            group["lr"] = rate
        plain.step()

    fit(module, batch, 4, LambdaCallback(on_train_batch_start=plain_step))
    assert relative_error(joined(module.latents.values()), joined(copies)) < 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_the_block_mask_is_the_one_that_pytorch_derives_from_the_dense_one(seed):
    rng, examples = np.random.default_rng(seed), []
    for length in rng.integers(3, 600, 4):
        in_reply = np.arange(length) >= rng.integers(1, length)
        drafting = Drafting(block_size=8, mask_token_id=1)
        examples.append(example_rows(np.arange(length), in_reply, drafting, draw_anchors(in_reply, 6, rng)))
    rows = Packing(10_000, True, 8).pack(examples).sequences
    dense, ours, index = dense_mask(rows)[0, 0], block_mask(rows), torch.arange(rows.tokens.shape[1])
    expected = create_block_mask(lambda b, h, row, key: dense[row, key], 1, 1, *dense.shape, device="cpu")
    assert torch.equal(ours.mask_mod(0, 0, index[:, None], index), dense) and ours.shape == expected.shape
    assert torch.equal(ours.to_dense(), expected.to_dense())
    assert (ours.full_kv_num_blocks <= expected.full_kv_num_blocks).all()
    for row, count in enumerate(ours.full_kv_num_blocks[0, 0]):
        tiles = dense.unflatten(0, (-1, 128))[row].unflatten(1, (-1, 128))
        assert tiles[:, ours.full_kv_indices[0, 0, row, :count]].all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_the_engine_gives_the_training_logits_of_clean_and_mask_rows(run, int8, device):
    module = module_for(run, f"model.int8_activations={int8}")
    for name, weight in module.start.original.weights(torch.device("cpu")):
        if module.start.scheme.covers(name):  # the device that trained it may have rounded a scale the other way
            module.network.get_parameter(name).copy_(weight.unpack().dense())
    ((ids, prompt, anchors),) = some_examples(module.start, 1)
    (batch,) = step_data(module, [(ids, prompt, anchors[:2])]).micro_batches

    def training_logits():
        rows = torch.cat([batch.next_tokens.rows.flatten(), batch.drafts.rows.flatten()])
        return module.network(batch.sequences).of(rows).logits()

    engine = Engine.from_pretrained(run, device, int8_activations=int8, dtype=None if int8 else "float32")
    masks, expected = [module.start.drafting.mask_token_id] * 7, training_logits()
    clean = engine.logits(ids[:-1])[prompt - 1 :]
    blocks = torch.cat([engine.logits(ids[: anchor + 1] + masks)[-7:] for anchor in anchors[:2]])
    with torch.autocast("cpu", torch.bfloat16):  # with int8 rounding, the bound is the oracle's own noise
        tolerance = relative_error(training_logits(), expected) * 1.2 if int8 else 1e-4
    assert relative_error(clean, expected[: len(clean)]) < tolerance
    assert relative_error(blocks, expected[len(clean) :]) < tolerance
