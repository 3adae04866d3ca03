"""Validates what a user types, before anything is done with it."""

import re
import unicodedata
from datetime import UTC, datetime, tzinfo

from agent.errors import BadInput
from agent.times import Span
from camera.names import is_blank

MAX_TEXT_CHARS = 2000
MAX_CAMERA_NAME_CHARS = 100
YEARS = range(1970, 3000)


def sanitize_text(text: str) -> str:
    """Replaces NUL and lone surrogates (bytes that were not UTF-8), which databases and JSON reject."""
    return text.encode(errors="replace").decode().replace("\0", " ")


def validate_text(text: str, what: str) -> str:
    """Returns the text, stripped and sanitized. `what` names it in the error."""
    if len(text) > MAX_TEXT_CHARS:
        raise BadInput(f"the {what} has {len(text):,} characters; the limit is {MAX_TEXT_CHARS:,}")
    text = sanitize_text(text).strip()
    if not text:
        raise BadInput(f"the {what} is empty")
    return text


def validate_yes_no_question(text: str) -> str:
    if re.match(
        r"(?:what|who|where|when|why|how|which|describe)\b", text := validate_text(text, "question"), re.I
    ):
        raise BadInput('the question must take a yes or a no, as "is the gate open?" does')
    return text


def validate_camera_name(name: str) -> str:
    return validate_name(name, "camera name")


def validate_name(name: str, what: str) -> str:
    """Returns the name, stripped. `what` says in an error what it is the name of."""
    name = name.strip()
    if is_blank(name):
        raise BadInput(f"the {what} is empty")
    if len(name) > MAX_CAMERA_NAME_CHARS:
        raise BadInput(f"the {what} has {len(name):,} characters; the limit is {MAX_CAMERA_NAME_CHARS}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise BadInput(f"the {what} {name!r} contains a control character or is not valid text")
    return name


def validate_time(moment: datetime, zone: tzinfo) -> datetime:
    """Returns the time in UTC. One without an offset is taken to be in `zone`."""
    if moment.year not in YEARS:
        raise BadInput(f"the time {moment.isoformat()} is not between the years {YEARS[0]} and {YEARS[-1]}")
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(UTC)


def validate_span(start: datetime, end: datetime, zone: tzinfo) -> Span:
    """Returns the span in UTC. It must not be empty."""
    span = Span(validate_time(start, zone), validate_time(end, zone))
    if span.end <= span.start:
        raise BadInput("the end must come after the start")
    return span


def validate_limit(limit: int) -> int:
    if limit < 1:
        raise BadInput(f"the limit must be at least 1, not {limit}")
    return limit


def is_http_url(url: str) -> bool:
    return bool(re.fullmatch(r"https?://[!-~]{1,500}", url))
