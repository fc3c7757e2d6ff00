"""`bitmtp-export`: write a packed folder or a GGUF file."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bitmtp.cli.command import run_command
from bitmtp.cli.models import choose_model, open_checkpoint
from bitmtp.errors import BitMTPError
from bitmtp.files import require_unused, require_writable, staged
from bitmtp.models.settings import ModelSettings
from bitmtp.schema import Schema

if TYPE_CHECKING:
    from bitmtp.models.checkpoint import Checkpoint


class ExportSettings(Schema):
    model: ModelSettings
    format: Literal["packed", "gguf"] | None
    gguf_type: Literal["q4_0", "q2_0"]
    out: Path


def run(settings: ExportSettings) -> None:
    out, one_file = settings.out, settings.out.suffix == ".gguf"
    require_unused(out, out.resolve().name)
    require_writable(out)
    if one_file and settings.format == "packed":
        raise BitMTPError(f"format=packed writes a folder, but {out} names a GGUF file")
    path, announcement = choose_model(settings.model)
    print(announcement, flush=True)
    checkpoint = open_checkpoint(path, settings.model)
    from bitmtp.devices import pick_device
    from bitmtp.models.checkpoint import copy_licences, save_model

    checkpoint.model.require_ternary()
    with staged(out) as draft:
        if one_file:
            _write_gguf(checkpoint, draft, settings)
        elif settings.format == "gguf":
            _write_gguf(checkpoint, draft / "model.gguf", settings)
            copy_licences(checkpoint.files, draft)
        else:
            save_model(checkpoint.model, checkpoint.chat(), draft, "packed", checkpoint.files, pick_device(None))
        require_unused(out, out.resolve().name)  # again, since writing can take minutes
    size = sum(file.stat().st_size for file in ([out] if one_file else out.iterdir()))
    print(f"Wrote {out}: {size / 1e6:,.1f} MB, {8 * size / checkpoint.model.architecture.parameters:.2f} bits a weight")


def _write_gguf(checkpoint: "Checkpoint", path: Path, settings: ExportSettings) -> None:
    from bitmtp.models.gguf.writer import save_gguf

    model, files = checkpoint.model, checkpoint.files
    licences = "\n\n".join(text.decode("utf-8", "replace") for text in files.licences().values())
    if error := save_gguf(model, checkpoint.chat(), path, settings.gguf_type, licences, files.generation):
        print(f"GGUF holds scales as fp16, which moved weights by up to {error:.1e} of their matrix's largest")
    if model.drafter:
        print("The drafter is left out, since llama.cpp refuses tensors that it does not know. format=packed keeps it")


def main() -> None:
    run_command("export", ExportSettings, run)
