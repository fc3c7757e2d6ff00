"""`bitmtp-export`: write a packed folder or a GGUF file."""

from pathlib import Path
from typing import Literal

from bitmtp.cli.command import run_command
from bitmtp.cli.models import choose_model, open_checkpoint
from bitmtp.errors import BitMTPError
from bitmtp.files import require_unused
from bitmtp.models.source import ModelSettings
from bitmtp.schema import Schema


class ExportSettings(Schema):
    model: ModelSettings
    format: Literal["packed", "gguf"] | None
    gguf_type: Literal["q2_0", "q4_0"]
    out: Path


def run(settings: ExportSettings) -> None:
    out = settings.out
    as_gguf = settings.format == "gguf" if settings.format else out.suffix == ".gguf"
    require_unused(out)
    if as_gguf and out.is_dir():
        raise BitMTPError(f"{out} is a folder; for a GGUF, out= names the file")
    path, announcement = choose_model(settings.model)
    print(announcement, flush=True)
    checkpoint = open_checkpoint(path, settings.model)
    from bitmtp.devices import pick_device
    from bitmtp.models.checkpoint import licence_files, save_model
    from bitmtp.models.gguf import save_gguf

    model, source = checkpoint.model, checkpoint.source.folder
    if as_gguf:
        licences = "\n\n".join(file.read_text(errors="replace") for file in licence_files(source))
        if error := save_gguf(model, checkpoint.chat(), out, settings.gguf_type, licences):
            print(f"GGUF holds scales as fp16, which moved weights by up to {error:.1e} of their matrix's largest")
    else:
        save_model(model, checkpoint.chat(), out, "packed", source, pick_device("cpu"))
    size = sum(file.stat().st_size for file in ([out] if as_gguf else out.glob("*.safetensors")))
    print(f"Wrote {out}: {size / 1e6:,.1f} MB, {8 * size / model.architecture.parameters:.2f} bits a weight")


def main() -> None:
    run_command("export", ExportSettings, run)
