"""Chooses pictures, has the model caption them, and keeps what survives the checks."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agent.describe.check import agrees_with
from agent.describe.plain import sentence_from_tracks
from agent.describe.tidy import tidy
from camera.activity import Activity

log = logging.getLogger(__name__)

Captioner = Callable[[str, Sequence[bytes], int], str]
"""Takes a prompt, JPEG pictures and a limit on tokens, and returns the model's raw reply."""

PROMPT = "In one short sentence, who or what is here and what are they doing?"
MAX_TOKENS = 48


@dataclass(frozen=True, slots=True)
class Description:
    text: str
    by_model: bool


def describe(activity: Activity, caption: Captioner) -> Description:
    for picture in activity.frames[:1]:
        reply = caption(PROMPT, [picture.jpeg], MAX_TOKENS)
        sentence = tidy(reply)
        if sentence and agrees_with(sentence, activity.tracks):
            return Description(sentence, by_model=True)
        log.info("Set aside the caption %r", reply)
    return Description(sentence_from_tracks(activity.tracks), by_model=False)
