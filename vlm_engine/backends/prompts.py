"""Turns text and images into a model's inputs, with the model's own chat template and processor."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import prepare_inputs, should_add_special_tokens
from PIL.Image import Image, Resampling

from vlm_engine.reasoning import close_open_reasoning
from vlm_engine.types import PromptText, PromptTurn

_TILING_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
"""The processors' settings for cutting an image into tiles, each of which costs as much as the whole."""
_LIKE_SPECIAL_TOKEN = re.compile(r"<[^<>]{1,60}>|\[[^][<]{1,60}\]")


@dataclass(frozen=True)
class EncodedPrompt:
    ids: mx.array
    pixels: mx.array | None
    mask: mx.array | None
    extras: dict[str, Any]
    """The processor's other outputs for this architecture, such as the images' grid sizes."""
    image_span: range = range(0)
    """The positions from the first token of the first image to the last token of the last."""
    image_digest: bytes = b""
    """A hash of the images. Their tokens cannot tell them apart, since all images have the same."""

    @cached_property
    def tokens(self) -> list[int]:
        return list(np.asarray(self.ids)[0].tolist())


class PromptEncoder:
    """Wraps a model's processor, with tiling turned off."""

    def __init__(self, processor: Any, config: Any, image_side: int | None = None) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._processor = processor
        self._config = config
        self._image_side = image_side
        self._image_processor = getattr(processor, "image_processor", None)
        self._adds_special_tokens = should_add_special_tokens(config.model_type, processor)
        self._special_tokens = {
            str(each) for each in self.tokenizer.added_tokens_decoder.values() if each.special
        }
        for switch in _TILING_SWITCHES:
            if hasattr(self._image_processor, switch):
                setattr(self._image_processor, switch, False)

    @property
    def takes_images(self) -> bool:
        return self._image_processor is not None

    def prepare_image(self, image: Image) -> Image:
        """Decodes an image to RGB, and shrinks it if it is larger than the options allow."""
        image.load()
        image = image if image.mode == "RGB" else image.convert("RGB")
        scale = (self._image_side or math.inf) / math.sqrt(image.width * image.height)
        if scale >= 1:
            return image
        size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        return image.resize(size, Resampling.BICUBIC, reducing_gap=2)

    def encode(self, text: PromptText, images: Sequence[Image]) -> EncodedPrompt:
        """Encodes a prompt, whose images come from `prepare_image`."""
        inputs = prepare_inputs(  # type: ignore[no-untyped-call]
            self._processor,
            images=list(images) or None,
            prompts=self._render(text, len(images)),
            image_token_index=getattr(self._config, "image_token_index", None),
            add_special_tokens=self._adds_special_tokens,
        )
        ids = inputs.pop("input_ids")
        pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
        if not images:
            return EncodedPrompt(ids, pixels, mask, inputs)
        return EncodedPrompt(ids, pixels, mask, inputs, self._find_image_span(ids), _digest(images))

    def tokenize(self, text: PromptText, num_images: int) -> list[int]:
        """Returns the tokens of `encode`, but with only a placeholder for each image. It is much cheaper."""
        rendered = self._render(text, num_images)
        return list(self.tokenizer.encode(rendered, add_special_tokens=self._adds_special_tokens))

    def is_end_token(self, token: int) -> bool:
        return bool(self.tokenizer.stopping_criteria(token))

    @property
    def end_tokens(self) -> list[int]:
        return [int(token) for token in self.tokenizer.stopping_criteria.eos_token_ids if token is not None]

    def _render(self, text: PromptText, num_images: int) -> str:
        messages = [self._message(turn) for turn in (*text.history, PromptTurn("user", text.text))]
        if text.system:
            messages.insert(0, {"role": "system", "content": self._escape(text.system)})
        rendered = apply_chat_template(
            self._processor, self._config, messages, num_images=num_images, enable_thinking=False
        )
        prompt = close_open_reasoning(str(rendered))
        if text.answer_prefix and not prompt[-1].isspace():
            prompt += " "
        return prompt + self._escape(text.answer_prefix)

    def _message(self, turn: PromptTurn) -> dict[str, Any]:
        text = self._escape(turn.text)
        parts = [*[{"type": "image"}] * turn.num_images, {"type": "text", "text": text}]
        return {"role": turn.role, "content": parts if turn.num_images else text}

    def _escape(self, text: str) -> str:
        """Puts a space in anything that the tokenizer would take for a special token, such as `<image>`."""
        return _LIKE_SPECIAL_TOKEN.sub(
            lambda m: f"{m[0][0]} {m[0][1:]}" if m[0] in self._special_tokens else m[0], text
        )

    def _find_image_span(self, ids: mx.array) -> range:
        """If the config does not name the image token, the span is the whole prompt."""
        image_tokens = {getattr(self._config, name, None) for name in ("image_token_id", "image_token_index")}
        positions = [at for at, token in enumerate(np.asarray(ids)[0].tolist()) if token in image_tokens]
        return range(positions[0], positions[-1] + 1) if positions else range(ids.size)


def _digest(images: Sequence[Image]) -> bytes:
    digest = hashlib.sha256()
    for image in images:
        digest.update(repr(image.size).encode())
        digest.update(image.tobytes())
    return digest.digest()
