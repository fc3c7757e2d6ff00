"""What training starts from: random weights, a float model or a ternary one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.checkpoint import Checkpoint, save_model
from bitmtp.models.forms import Latent
from bitmtp.models.model import Drafting, Model, Weights, block_size_of, new_quantization, pack_matrix
from bitmtp.models.settings import ModelSettings
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.quant.latents import invent_latents
from bitmtp.quant.packing import PackedMatrix, separable_rows
from bitmtp.quant.scheme import Quantization
from bitmtp.training.resume import Progress, read_progress
from bitmtp.training.settings import ObjectiveSettings

PAPER_BLOCK_SIZE = 8


@dataclass(frozen=True)
class Start:
    """All about the model under training but its weights, which are read on demand."""

    architecture: Architecture
    scheme: Quantization
    chat: Chat
    drafting: Drafting | None
    checkpoint: Checkpoint | None = None
    earlier_run: Progress | None = None

    @property
    def kind(self) -> Literal["random", "float", "ternary"]:
        if self.checkpoint is None:
            return "random"
        return "ternary" if self.checkpoint.model.quantization else "float"

    @property
    def block_size(self) -> int:
        return block_size_of(self.drafting)

    def latents(self, spread: float, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Float weights, a ternary model's own latents, or invented ones. A random start keeps the network's."""
        if self.checkpoint is None:
            return
        for name, weight in self.checkpoint.model.weights(device):
            if not isinstance(weight, PackedMatrix):
                yield name, weight
            elif self.earlier_run:
                yield name, self.earlier_run.latents[name]
            elif isinstance(self.checkpoint.form, Latent):
                yield name, self.checkpoint.shards.read(name)
            else:
                slabs = (weight[rows].unpack() for rows in separable_rows(weight.shape, self.scheme))
                yield name, torch.cat([invent_latents(slab, self.scheme, spread) for slab in slabs])

    def save(self, latents: dict[str, Tensor], folder: Path, device: torch.device) -> None:
        """The model with these latents, on the ternary grid."""

        def weights(device: torch.device) -> Weights:
            for name, latent in latents.items():
                yield name, pack_matrix(latent, self.scheme, device) if self.scheme.covers(name) else latent.to(device)

        origin, licences = (
            (self.checkpoint.model.origin, self.checkpoint.source.folder) if self.checkpoint else (None, None)
        )
        model = Model(self.architecture, self.scheme, self.drafting, self.chat.eos_ids, origin, weights)
        save_model(model, self.chat, folder, "grid", licences, device)


def from_scratch(settings: ModelSettings, objective: ObjectiveSettings, texts: Iterable[str]) -> Start:
    """Random weights at the configured shape, with a tokenizer learned from the training text."""
    if settings.shape is None:
        raise BitMTPError("model.path is null, and this model config has no shape for random weights")
    if objective.regenerate or objective.hold:
        raise BitMTPError("objective=distill learns from a starting model: name one, or train it with objective=sft")
    # Its first token ends a turn: see `Chat.learn`.
    architecture = Architecture.from_dict(settings.shape | {"bos_token_id": None, "eos_token_id": 0})
    chat = Chat.learn(texts, architecture.config.vocab_size)
    return Start(architecture, new_quantization(architecture, settings), chat, _drafting(objective, chat, None))


def from_checkpoint(checkpoint: Checkpoint, settings: ModelSettings, objective: ObjectiveSettings) -> Start:
    model, chat = checkpoint.model, checkpoint.chat()
    scheme = model.quantization or new_quantization(model.architecture, settings)
    settings.require_agreement(scheme)
    folder = checkpoint.source.folder.resolve()
    earlier_run = read_progress(folder.parent) if folder.name == MODEL_FOLDER else None
    if not earlier_run and model.quantization and scheme.rule == "fitted":
        scheme = scheme.model_copy(update={"rule": "absmax"})  # the rule for which we can invent latents
    drafting, config = _drafting(objective, chat, model.drafting), model.architecture.family_config()
    if drafting:  # a mask token that the vocabulary had to gain may lie past the embedding
        config.vocab_size = max(config.vocab_size, drafting.mask_token_id + 1)
    return Start(replace(model.architecture, config=config), scheme, chat, drafting, checkpoint, earlier_run)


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
