"""Checks and converts what was typed: times, texts and pictures."""

import io
import json
import sys
import warnings
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from agent.limits import checked_moment
from gatepost.errors import CommandError
from vlm_engine.answering.limits import MAX_PICTURE_SIDE
from vlm_engine.hub.fetching import own_folder

MAX_PROMPT_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 32


def read_time(option: str, text: str | None, zone: tzinfo) -> datetime | None:
    """In UTC. A time with no offset is in `zone`; one that a clock change repeats is the first of the two."""
    if text is None:
        return None
    try:
        typed = datetime.fromisoformat(text.strip())
    except ValueError:
        raise CommandError(f"{option}: {text!r} is not a time such as 2026-03-02T08:00") from None
    moment = checked_moment(typed, zone)
    if typed.tzinfo is None and moment.astimezone(zone).replace(tzinfo=None) != typed:
        raise CommandError(f"{option}: the clocks in {zone} skip {text}")
    return moment


def read_text(what: str, text: str) -> str:
    if not text.strip():
        raise CommandError(f"{what} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CommandError(f"{what} is not UTF-8 text") from None
    return text


def read_prompt(prompt: str) -> str:
    if prompt == "-":
        piped = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        if len(piped) > MAX_PROMPT_BYTES:
            raise CommandError(f"The prompt is longer than {MAX_PROMPT_BYTES // 2**20} MB")
        prompt = piped.decode("utf-8-sig", errors="surrogateescape")
    return read_text("The prompt", prompt)


def read_model(name: str | None, what: str = "--model") -> str | None:
    """A model's whole name on the hub, or a folder in a form that `serve` can find too."""
    from vlm_engine.planning.lookup import full_name

    if name is None:
        return None
    return str(own_folder(read_text(what, name)) or full_name(name))


def read_schema(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            schema = json.loads(file.read(MAX_PROMPT_BYTES))
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path}: not JSON ({error})") from error
    if not isinstance(schema, dict):
        raise CommandError(f"{path}: a JSON schema is an object")
    level: list[Any] = [schema]
    for _ in range(MAX_JSON_DEPTH):
        insides = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for inside in insides for item in inside if isinstance(item, dict | list)]
    if level:
        raise CommandError(f"{path}: JSON may be at most {MAX_JSON_DEPTH} levels deep")
    return schema


def read_picture(path: Path) -> bytes:
    """The picture, upright and losslessly encoded. Its size is checked before any pixel is decoded."""
    too_large = CommandError(f"{path}: each side of a picture may be at most {MAX_PICTURE_SIDE} pixels")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if max(image.size) > MAX_PICTURE_SIDE:
                raise too_large
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise CommandError(f"{path}: not a picture") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise CommandError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    encoded = io.BytesIO()
    upright.save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()
