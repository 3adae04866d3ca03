"""Validates and converts arguments: times, durations, texts, schemas and images."""

import io
import json
import re
import sys
import warnings
from datetime import datetime, time, tzinfo
from pathlib import Path
from typing import Any

from gatepost.errors import CommandError

MAX_PROMPT_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 32
MAX_DURATION_S = 7 * 86_400

_UNITS_S = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# Python takes any character for the "T", and so would read a date's offset as its time.
_DATE_AND_TIME = re.compile(r"(?:\d{4}-\d\d-\d\d|\d{8}|\d{4}-?W\d\d-?\d?)(?P<time>[T _].+)?")


def read_time(option: str, text: str | None, zone: tzinfo) -> datetime | None:
    """Parses a time into UTC. With no offset it is in `zone`; one that occurs twice is the first."""
    from agent.validation import validate_time

    if text is None:
        return None
    invalid = CommandError(f"{option}: {text!r} is not a time such as 2026-03-02T08:00")
    if not (match := _DATE_AND_TIME.fullmatch(" ".join(text.upper().split()))):
        raise invalid
    try:
        parsed = datetime.fromisoformat(match[0])
    except ValueError:
        raise invalid from None
    moment = validate_time(parsed, zone)
    # A date alone is the start of its day, even where the clocks skip midnight.
    if match["time"] and parsed.tzinfo is None and moment.astimezone(zone).replace(tzinfo=None) != parsed:
        raise CommandError(f"{option}: the clocks in {zone} skip {match[0]}")
    return moment


def read_seconds(option: str, text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(s|min|m|h|d|)", text.strip().lower())
    if not match or (seconds := float(match[1]) * _UNITS_S[match[2]]) > MAX_DURATION_S:
        raise CommandError(f"{option}: {text!r} is not a length such as 30s, 10m or 2h, of up to 7d")
    return seconds


def read_clock(option: str, text: str) -> time:
    if not (match := re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d))?", text.strip())):
        raise CommandError(f"{option}: {text!r} is not a time of day such as 22:30")
    return time(int(match[1]), int(match[2] or 0))


def read_weekdays(option: str, text: str) -> tuple[int, ...]:
    """Parses a list of days. Monday is 0, and "all" gives an empty tuple."""
    numbers = {name[:letters]: number for number, name in enumerate(_DAYS) for letters in range(3, 10)}
    names = [each.strip().removesuffix("s") for each in text.lower().split(",")]
    if names == ["all"]:
        return ()
    if not set(names) <= set(numbers):
        raise CommandError(f"{option}: {text!r} is not all, or a list such as mon,thu")
    return tuple(sorted({numbers[name] for name in names}))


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
    """Returns a model's full name on the hub, or the absolute path of its folder."""
    from vlm_engine.hub.models import local_folder
    from vlm_engine.planning.catalog import full_name

    if name is None:
        return None
    return str(local_folder(read_text(what, name)) or full_name(name))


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
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for container in containers for item in container if isinstance(item, dict | list)]
    if level:
        raise CommandError(f"{path}: JSON may be at most {MAX_JSON_DEPTH} levels deep")
    return schema


def read_image(path: Path) -> bytes:
    """Returns the image upright, as a PNG. Its size is checked before any pixel is decoded."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    from vlm_engine.types import MAX_IMAGE_SIDE

    too_large = CommandError(f"{path}: each side of a picture may be at most {MAX_IMAGE_SIDE} pixels")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if max(image.size) > MAX_IMAGE_SIDE:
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
