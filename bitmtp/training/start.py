"""What training starts from: random weights, a float model or a ternary one."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.checkpoint import Checkpoint, ModelFiles
from bitmtp.models.drafter import new_drafter_config
from bitmtp.models.model import Drafting, Model, block_size_of, new_quantization, rounded_weights
from bitmtp.models.settings import ModelSettings
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.models.weight_formats import Latent
from bitmtp.quant.latents import invent_latents
from bitmtp.quant.packing import PackedMatrix, separable_rows
from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import RELEASE_NOISE, read_grid, ternarize
from bitmtp.training.checkpoints import read_progress
from bitmtp.training.runs import RESUME
from bitmtp.training.settings import PAPER_BLOCK_SIZE, ObjectiveSettings, StartKind

log = logging.getLogger(__name__)
COMPARED_ROWS = 64  # of each matrix, to check that saved latents belong to a model
SAME_SHARE = 0.99  # of those weights must match; another device may round a few scales differently


@dataclass(frozen=True)
class Start:
    """The starting model of a run. Its weights are read on demand."""

    architecture: Architecture
    scheme: Quantization
    chat: Chat
    drafting: Drafting | None
    original: Model | None = None  # as loaded, before any quantisation; None for random weights
    files: ModelFiles | None = None  # the original's folder or GGUF file
    stored_latent: Callable[[str], Tensor | None] = lambda name: None  # a ternary matrix's saved latent, if any
    frozen: bool = False  # only a drafter is trained, and `scheme` is the drafter's

    @property
    def kind(self) -> StartKind:
        if self.original is None:
            return "random"
        if self.frozen:
            return "frozen"
        return "ternary" if self.original.quantization else "float"

    @property
    def block_size(self) -> int:
        return block_size_of(self.drafting)

    def latents(self, spread: float, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """The initial latents: float weights, saved latents, or synthesised ones. Random starts yield none."""
        for name, weight in self.original.weights(device) if self.original else ():
            if not isinstance(weight, PackedMatrix):
                yield name, weight
            elif (latent := self.stored_latent(name)) is not None:
                yield name, latent
            else:
                slabs = (weight[rows].unpack() for rows in separable_rows(weight.shape, self.scheme))
                yield name, torch.cat([invent_latents(slab, self.scheme, spread) for slab in slabs])

    def with_latents(self, latents: dict[str, Tensor]) -> Model:
        """The model that results from quantising these latents."""
        origin = self.original.origin if self.original else None
        weights = partial(rounded_weights, latents, self.scheme)
        return Model(self.architecture, self.scheme, self.drafting, self.chat.eos_ids, origin, weights)


def from_scratch(settings: ModelSettings, objective: ObjectiveSettings, texts: Iterable[str]) -> Start:
    """Random weights at the configured shape, with a tokenizer learned from the training text."""
    architecture = random_architecture(settings, objective)
    chat = Chat.learn(texts, architecture.config.vocab_size, settings.thinking)
    return Start(architecture, new_quantization(architecture, settings), chat, _drafting(objective, chat, None))


def random_architecture(settings: ModelSettings, objective: ObjectiveSettings) -> Architecture:
    if settings.shape is None:
        raise BitMTPError("model.path is null, and this model config has no shape for random weights")
    if objective.learns_from_start:
        raise BitMTPError(
            f"objective={objective.name} learns from a starting model: name one, or train it with objective=sft"
        )
    # Token 0 of a learned tokenizer is the end of turn: see `Chat.learn`.
    return Architecture.from_dict(settings.shape | {"bos_token_id": None, "eos_token_id": 0})


def from_checkpoint(
    checkpoint: Checkpoint, settings: ModelSettings, objective: ObjectiveSettings, resumed: Quantization | None = None
) -> Start:
    """`resumed` is the quantiser of a run that is being resumed, which has its own latents."""
    model, chat = checkpoint.model, checkpoint.chat()
    if options := objective.drafter:
        settings.require_agreement(model.quantization)
        scheme = new_drafter_config(model.architecture, options.layers, options.drafts, "").quantization
        earlier = model.drafter and model.drafter.config
        if earlier and (earlier.layers, earlier.drafts) != (options.layers, options.drafts):
            raise BitMTPError(
                f"{checkpoint.source.name} has a drafter of {earlier.layers} layers and {earlier.drafts} drafts: "
                "continue it with those, or start from the model without it"
            )
        return Start(model.architecture, scheme, chat, None, model, checkpoint.files, frozen=True)
    scheme = model.quantization or new_quantization(model.architecture, settings)
    settings.require_agreement(scheme)
    run_latents = {} if resumed else _latents_of_its_run(checkpoint)
    if not run_latents and model.quantization and scheme.rule == "fitted":
        scheme = scheme.model_copy(update={"rule": "absmax"})  # `invent_latents` cannot invert "fitted"

    def stored_latent(name: str) -> Tensor | None:
        if not isinstance(checkpoint.weight_format, Latent):
            return run_latents.get(name)
        latent = checkpoint.shards.read(name)
        # Weights that are already ternary are not usable as latents, since no code would ever flip.
        return None if read_grid(_leading_rows(latent, scheme), scheme, RELEASE_NOISE) else latent

    drafting, config = _drafting(objective, chat, model.drafting), model.architecture.family_config()
    if drafting:  # a newly added mask token may need a larger embedding
        config.vocab_size = max(config.vocab_size, drafting.mask_token_id + 1)
    architecture = replace(model.architecture, config=config)
    return Start(architecture, resumed or scheme, chat, drafting, model, checkpoint.files, stored_latent)


def _latents_of_its_run(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The latents in the resume checkpoint beside a run's model folder, if they quantise to that model's weights."""
    folder, scheme = checkpoint.source.path.resolve(), checkpoint.model.quantization
    is_trained = folder.name == MODEL_FOLDER and checkpoint.marker and checkpoint.marker.storage == "grid"
    if not (is_trained and scheme and (progress := read_progress(folder.parent))):
        return {}

    def matches(name: str, shape: tuple[int, ...]) -> bool:
        if name not in progress.latents or progress.latents[name].shape != shape:
            return False
        latent, weight = (_leading_rows(x, scheme) for x in (progress.latents[name], checkpoint.shards.read(name)))
        rounded = ternarize(latent, scheme).dense() if scheme.covers(name) else latent
        return bool((rounded == weight).float().mean() > SAME_SHARE)

    if all(matches(name, shape) for name, shape in checkpoint.model.architecture.shapes().items()):
        return progress.latents
    log.warning(f"{folder.parent / RESUME} holds other weights than {folder}, so its latents are not used")
    return {}


def _leading_rows(matrix: Tensor, scheme: Quantization) -> Tensor:
    return matrix if scheme.per_tensor else matrix[:COMPARED_ROWS]


def _drafting(objective: ObjectiveSettings, chat: Chat, earlier: Drafting | None) -> Drafting | None:
    if not objective.drafts:
        return None
    if objective.mask_token is not None:
        mask_id = chat.backend.token_to_id(objective.mask_token)
        if mask_id is None:
            raise BitMTPError(f"objective.mask_token {objective.mask_token!r} is not in the model's vocabulary")
    elif earlier:
        mask_id = earlier.mask_token_id
    else:
        mask_id = chat.spare_token()
    block_size = objective.block_size or (earlier.block_size if earlier else PAPER_BLOCK_SIZE)
    return Drafting(block_size=block_size, mask_token_id=mask_id)
