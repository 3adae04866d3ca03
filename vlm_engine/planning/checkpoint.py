"""Reads the shape of a model on disk from its config and the headers of its weights. No weight is read."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vlm_engine.hub.tensors import shards_of, tensors_in
from vlm_engine.planning.configs import shape_of_config
from vlm_engine.planning.shape import Shape, UnknownShape

_TOWER_WORDS = ("vision", "visual", "connector", "projector")


def read_shape(folder: Path) -> Shape:
    try:
        files = shards_of(folder)
        config = json.loads((folder / "config.json").read_bytes())
        shape = shape_of_config(config, sum(file.stat().st_size for file in files))
        counts = [count for file in files for count in _parameter_counts(file, shape.stored_bits)]
    except (OSError, ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise UnknownShape(f"Cannot read the shape of the model in {folder}: {error}") from error
    seeing = sum(count for name, count in counts if any(word in name for word in _TOWER_WORDS))
    reading = sum(count for _, count in counts) - seeing
    # The config's sums are exact only for the families that they were written for.
    idle = shape.text_parameters - shape.active_parameters
    return replace(
        shape,
        text_parameters=reading if reading > idle else shape.text_parameters,
        tower=replace(shape.tower, parameters=seeing) if shape.tower and seeing else shape.tower,
    )


def _parameter_counts(file: Path, bits: int | None) -> Iterator[tuple[str, int]]:
    for tensor in tensors_in(file):
        if not tensor.name.endswith((".scales", ".biases")):
            count = math.prod(tensor.shape)
            yield tensor.name, count * 32 // bits if bits and tensor.dtype == "U32" else count
