"""Refuses a bad request by name, before any model is loaded for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vlm_engine.errors import BadRequest
from vlm_engine.generation import Question

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PICTURE_SIDE = 8192
MAX_PICTURES = 32
MAX_OPTIONS = 26


def check_request(images: Sequence[Image], max_tokens: int = 1) -> None:
    if max_tokens < 1:
        raise BadRequest(f"max_tokens must be at least 1, not {max_tokens}")
    if len(images) > MAX_PICTURES:
        raise BadRequest(f"A request may have {MAX_PICTURES} pictures, not {len(images)}")
    for image in images:
        if not all(1 <= side <= MAX_PICTURE_SIDE for side in image.size):
            raise BadRequest(
                f"A picture is {image.width} x {image.height} pixels; "
                f"each side must be from 1 to {MAX_PICTURE_SIDE}"
            )


def check_list(items: Sequence[object], what: str) -> None:
    if isinstance(items, str):
        raise TypeError(f"Expected a sequence of {what}, not one string")


def checked_questions(questions: Sequence[str | Question]) -> list[Question]:
    check_list(questions, "questions")
    checked = [Question(each) if isinstance(each, str) else each for each in questions]
    for question in checked:
        options = question.options
        check_list(options, "options")
        if not question.text.strip() or not all(option.strip() for option in options):
            raise BadRequest("A question or one of its options is empty")
        if len(options) == 1 or len(options) > MAX_OPTIONS or len(set(options)) < len(options):
            raise BadRequest(f"A question takes from 2 to {MAX_OPTIONS} options, all different")
    return checked
