"""Shrinks a guest's large pictures before the models' thread gets them, since alerts wait for that."""

import io
import math
import threading
from dataclasses import replace

from PIL import Image

from vlm_engine import BadRequest, Chat
from vlm_engine.answering.limits import check_request
from vlm_engine.pictures import FORMATS, Pictures

LONGEST_SIDE = 2048
MOST_UNPACKED_PIXELS = 4096 * 4096
"""Only a JPEG can be decoded at a fraction of its size. A WebP of 36 bytes can take a gigabyte."""

_ONE_AT_A_TIME = threading.Lock()


def lightened(chat: Chat) -> Chat:
    """The more pictures, the smaller each, so that together they have no more pixels than one may."""
    side = min(LONGEST_SIDE, math.isqrt(MOST_UNPACKED_PIXELS // max(len(chat.pictures), 1)))
    turns = (
        replace(turn, pictures=tuple(_light(each, side) for each in turn.pictures)) for turn in chat.turns
    )
    return replace(chat, turns=tuple(turns))


def _light(encoded: bytes, side: int) -> bytes:
    with _ONE_AT_A_TIME, Pictures([encoded], FORMATS)[0] as image:
        check_request([image])
        if image.width * image.height <= side**2:
            return encoded
        scale = side / max(image.size)
        image.draft("RGB", (int(image.width * scale), int(image.height * scale)))
        if image.width * image.height > MOST_UNPACKED_PIXELS:
            raise BadRequest("A picture of more than 4096 x 4096 pixels must be a JPEG")
        try:
            (small := image.convert("RGB")).thumbnail((side, side), Image.Resampling.BICUBIC)
        except (OSError, SyntaxError) as error:
            raise BadRequest(f"A picture cannot be read: {error}") from error
        small.save(jpeg := io.BytesIO(), "JPEG", quality=92)
        return jpeg.getvalue()
