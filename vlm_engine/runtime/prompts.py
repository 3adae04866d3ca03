"""Turns a message and pictures into a model's inputs, with its own template and processor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import prepare_inputs, should_add_special_tokens
from PIL.Image import Image

# What processors call cutting a picture into tiles, each of which costs as much as the whole.
_TILING_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")


@dataclass(frozen=True)
class Prompt:
    ids: mx.array
    pixels: mx.array | None
    mask: mx.array | None
    extras: dict[str, Any]
    """Whatever else this architecture's processor made for it, such as the pictures' grid sizes."""
    pictures: range = range(0)
    """From the first token of the first picture to the last token of the last."""


class Prompter:
    def __init__(self, processor: Any, config: Any) -> None:
        self._processor = processor
        self._config = config
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._image_processor = getattr(processor, "image_processor", None)
        for switch in _TILING_SWITCHES:
            if hasattr(self._image_processor, switch):
                setattr(self._image_processor, switch, False)

    @property
    def takes_pictures(self) -> bool:
        return self._image_processor is not None

    def encode(self, message: str, images: Sequence[Image]) -> Prompt:
        text = apply_chat_template(
            self._processor, self._config, message, num_images=len(images), enable_thinking=False
        )
        inputs = prepare_inputs(  # type: ignore[no-untyped-call]
            self._processor,
            images=[image.convert("RGB") for image in images] or None,
            prompts=text,
            image_token_index=getattr(self._config, "image_token_index", None),
            add_special_tokens=should_add_special_tokens(self._config.model_type, self._processor),
        )
        ids = inputs.pop("input_ids")
        pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
        return Prompt(ids, pixels, mask, inputs, self._find_pictures(ids) if images else range(0))

    def _find_pictures(self, ids: mx.array) -> range:
        """The whole prompt, where the architecture does not say which token stands for a picture."""
        marks = {getattr(self._config, name, None) for name in ("image_token_id", "image_token_index")}
        places = [place for place, token in enumerate(np.asarray(ids)[0].tolist()) if token in marks]
        return range(places[0], places[-1] + 1) if places else range(ids.size)

    def ends_answer(self, token: int) -> bool:
        return bool(self._tokenizer.stopping_criteria(token))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True)).strip()
