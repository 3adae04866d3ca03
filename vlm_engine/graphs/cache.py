"""Keeps each built graph until its model or its builder changes."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from vlm_engine import hub
from vlm_engine.errors import ModelError


def cached_graph(name: str, model: Path, build: Callable[[Path, Path], None]) -> Path:
    """The ONNX file that `build(model, file)` writes from a model's folder."""

    def fill(folder: Path) -> None:
        try:
            build(model, folder / "model.onnx")
        except (SafetensorError, LookupError, ValueError) as error:
            raise ModelError(
                f"Cannot build {name}: {model} is damaged or another model ({error}). "
                "Run: gatepost models pull"
            ) from error

    return hub.build_once(name, fill, key=version(model), source=model) / "model.onnx"


def version(model: Path) -> str:
    """Changes with this package's source, the model's revision, or any file in the model's folder."""
    digest = hashlib.sha256(bytes(model))
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for file in sorted([*model.glob("*.safetensors"), *model.glob("*.json")]):
        status = file.stat()
        digest.update(f"{file.name} {status.st_size} {status.st_mtime_ns}".encode(errors="replace"))
    return digest.hexdigest()
