"""The model under training, and the three ways to start one."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.checkpoint import Checkpoint, save_model
from bitmtp.models.forms import Latent
from bitmtp.models.model import Drafting, Model, Origin, Weights, new_quantization, pack_matrix
from bitmtp.models.source import MODEL_FOLDER, ModelSettings
from bitmtp.quant.latents import invent_latents
from bitmtp.quant.packing import PackedMatrix, separable_rows
from bitmtp.quant.scheme import Quantization
from bitmtp.training.layers import swap_in_ternary_layers
from bitmtp.training.resume import read_progress
from bitmtp.training.settings import ObjectiveSettings

PAPER_BLOCK_SIZE = 8
Start = Literal["random", "float", "ternary"]


@dataclass
class Trainee:
    network: PreTrainedModel  # fp32 latents, in ternary layers
    scheme: Quantization
    chat: Chat
    drafting: Drafting | None
    start: Start
    origin: Origin | None = None
    source_folder: Path | None = None

    def __post_init__(self) -> None:
        # A mask token that the vocabulary had to gain may lie past the embedding.
        if self.drafting and self.drafting.mask_token_id >= self.network.config.vocab_size:
            self.network.resize_token_embeddings(self.drafting.mask_token_id + 1, mean_resizing=False)
        swap_in_ternary_layers(self.network, self.scheme)

    def as_model(self) -> Model:
        """The model as it stands, on the ternary grid."""

        def weights(device: torch.device) -> Weights:
            for name, parameter in self.network.named_parameters():
                latents = parameter.detach()
                ternary = self.scheme.covers(name)
                yield name, pack_matrix(latents, self.scheme, device) if ternary else latents.to(device)

        architecture = Architecture(self.network.config)
        return Model(architecture, self.scheme, self.drafting, self.chat.eos_ids, self.origin, weights)

    def save(self, folder: Path) -> None:
        save_model(self.as_model(), self.chat, folder, "grid", self.source_folder, self.network.device)


def from_scratch(
    settings: ModelSettings, objective: ObjectiveSettings, texts: Iterable[str], device: torch.device
) -> Trainee:
    """Random weights at the configured shape, with a tokenizer learned from the training text."""
    if settings.shape is None:
        raise BitMTPError("model.path is null, and this model config has no shape for random weights")
    # Its first token ends a turn: see `Chat.learn`.
    architecture = Architecture.from_dict(settings.shape | {"bos_token_id": None, "eos_token_id": 0})
    chat = Chat.learn(texts, architecture.config.vocab_size)
    scheme = new_quantization(architecture, settings)
    return Trainee(_network(architecture, device), scheme, chat, _drafting(objective, chat, None), "random")


@torch.no_grad()
def from_checkpoint(
    checkpoint: Checkpoint, settings: ModelSettings, objective: ObjectiveSettings, spread: float, device: torch.device
) -> Trainee:
    """A float model, a ternary one with its latents, or a ternary one whose latents we must invent."""
    model, chat = checkpoint.model, checkpoint.chat()
    scheme = model.quantization or new_quantization(model.architecture, settings)
    for key, value in settings.quantization.items():
        if value not in (None, getattr(scheme, key, None)):
            raise BitMTPError(f"model.quantization.{key}={value} cannot apply: this model is already ternary")
    network = _network(model.architecture, device)
    folder = checkpoint.source.folder.resolve()
    earlier_run = read_progress(folder.parent) if folder.name == MODEL_FOLDER else None
    if not earlier_run and model.quantization and scheme.rule == "fitted":
        scheme = scheme.model_copy(update={"rule": "absmax"})  # the rule for which we can invent them
    for name, weight in model.weights(device):
        parameter = network.get_parameter(name)
        if not isinstance(weight, PackedMatrix):
            parameter.copy_(weight)
        elif earlier_run:
            parameter.copy_(earlier_run.latents[name])
        elif isinstance(checkpoint.form, Latent):
            parameter.copy_(checkpoint.shards.read(name))
        else:
            for rows in separable_rows(weight.shape, scheme):
                parameter[rows] = invent_latents(weight[rows].unpack(), scheme, spread)
    drafting = _drafting(objective, chat, model.drafting)
    start: Start = "ternary" if model.quantization else "float"
    return Trainee(network, scheme, chat, drafting, start, model.origin, folder)


def _network(architecture: Architecture, device: torch.device) -> PreTrainedModel:
    with device:
        return AutoModelForCausalLM.from_config(
            architecture.family_config(), dtype=torch.float32, attn_implementation="sdpa"
        )


def _drafting(objective: ObjectiveSettings, chat: Chat, earlier: Drafting | None) -> Drafting | None:
    if objective.name == "sft":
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
