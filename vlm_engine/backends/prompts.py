"""Turns a message and pictures into a model's inputs, with its own template and processor."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import mlx.core as mx
import numpy as np
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import prepare_inputs, should_add_special_tokens
from PIL.Image import Image, Resampling

from vlm_engine.reasoning import close_open_reasoning

# What processors call cutting a picture into tiles, each of which costs as much as the whole.
_TILING_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
_MARK = re.compile(r"<[^<>]{1,60}>|\[[^][<]{1,60}\]")


@dataclass(frozen=True)
class PromptTurn:
    role: Literal["user", "assistant"]
    text: str
    num_pictures: int = 0


@dataclass(frozen=True)
class PromptText:
    """A turn from the user. It has those of the request's pictures that no earlier turn has."""

    text: str
    system: str | None = None
    lead: str = ""
    """Words that the answer is made to begin with."""
    earlier: tuple[PromptTurn, ...] = ()

    @property
    def all_text(self) -> str:
        return "".join((self.system or "", *(each.text for each in self.earlier), self.text, self.lead))


@dataclass(frozen=True)
class EncodedPrompt:
    ids: mx.array
    pixels: mx.array | None
    mask: mx.array | None
    extras: dict[str, Any]
    """Whatever else this architecture's processor made for it, such as the pictures' grid sizes."""
    pictures: range = range(0)
    """From the first token of the first picture to the last token of the last."""
    digest: bytes = b""
    """Of the pictures, which all have the same tokens."""

    @cached_property
    def tokens(self) -> list[int]:
        return list(np.asarray(self.ids)[0].tolist())


class PromptEncoder:
    def __init__(self, processor: Any, config: Any, picture_side: int | None = None) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._processor = processor
        self._config = config
        self._picture_side = picture_side
        self._image_processor = getattr(processor, "image_processor", None)
        self._adds_special_tokens = should_add_special_tokens(config.model_type, processor)
        self._special_tokens = {
            str(each) for each in self.tokenizer.added_tokens_decoder.values() if each.special
        }
        for switch in _TILING_SWITCHES:
            if hasattr(self._image_processor, switch):
                setattr(self._image_processor, switch, False)

    @property
    def takes_pictures(self) -> bool:
        return self._image_processor is not None

    def prepare(self, image: Image) -> Image:
        """In RGB, and no larger than the options allow."""
        image.load()
        image = image if image.mode == "RGB" else image.convert("RGB")
        scale = (self._picture_side or math.inf) / math.sqrt(image.width * image.height)
        if scale >= 1:
            return image
        size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        return image.resize(size, Resampling.BICUBIC, reducing_gap=2)

    def encode(self, message: PromptText, pictures: Sequence[Image]) -> EncodedPrompt:
        """The pictures come from `prepare`."""
        inputs = prepare_inputs(  # type: ignore[no-untyped-call]
            self._processor,
            images=list(pictures) or None,
            prompts=self._render(message, len(pictures)),
            image_token_index=getattr(self._config, "image_token_index", None),
            add_special_tokens=self._adds_special_tokens,
        )
        ids = inputs.pop("input_ids")
        pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
        if not pictures:
            return EncodedPrompt(ids, pixels, mask, inputs)
        return EncodedPrompt(ids, pixels, mask, inputs, self._find_pictures(ids), _digest(pictures))

    def sketch(self, message: PromptText, num_images: int) -> list[int]:
        """The tokens of `encode`, but with only the template's mark for each picture. It costs far less."""
        text = self._render(message, num_images)
        return list(self.tokenizer.encode(text, add_special_tokens=self._adds_special_tokens))

    def is_end_token(self, token: int) -> bool:
        return bool(self.tokenizer.stopping_criteria(token))

    @property
    def end_tokens(self) -> list[int]:
        return [int(token) for token in self.tokenizer.stopping_criteria.eos_token_ids if token is not None]

    def _render(self, message: PromptText, num_images: int) -> str:
        turns = [self._turn(each) for each in (*message.earlier, PromptTurn("user", message.text))]
        if message.system:
            turns.insert(0, {"role": "system", "content": self._as_text(message.system)})
        text = apply_chat_template(
            self._processor, self._config, turns, num_images=num_images, enable_thinking=False
        )
        text = close_open_reasoning(str(text))
        return text + (" " if message.lead and not text[-1].isspace() else "") + self._as_text(message.lead)

    def _turn(self, said: PromptTurn) -> dict[str, Any]:
        text = self._as_text(said.text)
        parts = [*[{"type": "image"}] * said.num_pictures, {"type": "text", "text": text}]
        return {"role": said.role, "content": parts if said.num_pictures else text}

    def _as_text(self, text: str) -> str:
        """Breaks up whatever the tokenizer would take for a turn's end, a picture or another control."""
        return _MARK.sub(lambda m: f"{m[0][0]} {m[0][1:]}" if m[0] in self._special_tokens else m[0], text)

    def _find_pictures(self, ids: mx.array) -> range:
        """The whole prompt, where the architecture does not say which token stands for a picture."""
        marks = {getattr(self._config, name, None) for name in ("image_token_id", "image_token_index")}
        places = [place for place, token in enumerate(np.asarray(ids)[0].tolist()) if token in marks]
        return range(places[0], places[-1] + 1) if places else range(ids.size)


def _digest(pictures: Sequence[Image]) -> bytes:
    digest = hashlib.sha256()
    for picture in pictures:
        digest.update(repr(picture.size).encode())
        digest.update(picture.tobytes())
    return digest.digest()
