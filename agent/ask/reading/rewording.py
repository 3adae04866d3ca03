"""Lets a capable model fill in the query for a question that code could not read.

It sees the question and the cameras' names, and never a picture or a description. Its one tool only reads,
and code turns its time phrase into a window and does the counting.
"""

import json
import logging
from dataclasses import replace
from typing import Any

from agent.ask.query import Intent, Query, Subject, Where
from agent.ask.reading.setting import Setting
from agent.ask.reading.subjects import described
from agent.ask.reading.words import plain_words, split
from agent.ask.times.phrases import take_time
from agent.ask.times.when import BadTime, When
from agent.jobs.executor import Executor, Priority
from agent.vocabulary import KIND_OF_WORD
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)

MOST_CALLS = 3
MOST_TOKENS = 120
ANY = "any"
_INTENTS = (
    Intent.LIST,
    Intent.COUNT,
    Intent.WHETHER,
    Intent.FIRST,
    Intent.LAST,
    Intent.HOW_LONG,
    Intent.BUSIEST,
    Intent.HEALTH,
)
_KINDS = sorted({kind.many for kind in KIND_OF_WORD.values()})
_PROMPT = """Turn a question about security footage into one tool call, in JSON and in English.
tool: "query_footage", or "decline" if it is not about what cameras saw.
intent: {intents}.
things: {kinds}, or "any".
camera: {cameras}, or "any".
when: a time such as "yesterday", "last night" or "in the last 2 hours"; "" if it names none.
looks: a colour or other detail of the thing, such as "red"; "" if it names none.

Question: "anything four-legged while we slept?"
{{"tool": "query_footage", "intent": "whether", "things": "animals", "camera": "any", "when": "last night", \
"looks": ""}}
Question: "wie viele Autos kamen heute?"
{{"tool": "query_footage", "intent": "count", "things": "cars", "camera": "any", "when": "today", \
"looks": ""}}
Question: "who wrote Hamlet?"
{{"tool": "decline"}}
Question: {question}"""


def reword(executor: Executor, text: str, setting: Setting) -> Query | None:
    """None if there is no such model, or if it declines, fails or gives no usable call."""
    cameras = setting.names.cameras
    prompt = _PROMPT.format(
        intents=", ".join(_INTENTS),
        kinds=", ".join(_KINDS),
        cameras=json.dumps(cameras),
        question=json.dumps(text, ensure_ascii=False),
    )
    for _ in range(MOST_CALLS):
        try:
            if (
                reply := executor.fill_in(prompt, _schema(cameras), MOST_TOKENS, Priority.PERSON_WAITING)
            ) is None:
                return None
            return None if (call := json.loads(reply))["tool"] == "decline" else _query(call, setting)
        except ModelError as error:
            log.warning("The model could not read the question: %s", error)
            return None
        except (BadTime, ValueError, LookupError, TypeError) as error:
            prompt += f"\n{reply}\nThat call was refused: {error}. Try again."
    return None


def _schema(cameras: tuple[str, ...]) -> dict[str, Any]:
    def call(tool: str, **fields: dict[str, Any]) -> dict[str, Any]:
        properties = {"tool": {"const": tool}, **fields}
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    phrase = {"type": "string", "maxLength": 48}
    choices = {
        "intent": list(_INTENTS),
        "things": [*_KINDS, ANY],
        "camera": list(dict.fromkeys([*cameras, ANY])),
    }
    fields = {name: {"enum": options} for name, options in choices.items()}
    return {"anyOf": [call("query_footage", **fields, when=phrase, looks=phrase), call("decline")]}


def _query(call: dict[str, str], setting: Setting) -> Query:
    """Checked again here, since a remote model may ignore the schema."""
    intent, things, camera = Intent(call["intent"]), call["things"], call["camera"]
    if (
        call["tool"] != "query_footage"
        or intent not in _INTENTS
        or camera not in (*setting.names.cameras, ANY)
    ):
        raise ValueError("there is no such tool, intent or camera")
    timed = take_time(plain_words(call["when"][:100], ())[0], setting.now, setting.zone)
    if timed.rest:
        raise ValueError(f'"{call["when"]}" is not a time')
    subject = Subject(() if things == ANY else (KIND_OF_WORD[things],))
    if looks := [word for word in split(call["looks"][:100]) if word not in KIND_OF_WORD and word != ANY]:
        subject = replace(described([*looks, *(kind.one for kind in subject.kinds)]), kinds=subject.kinds)
    what = subject.description or ("events" if things == ANY else things)
    note = f"The model read that as: {intent.replace('_', ' ')}, {what}, {call['when'] or 'at any time'}."
    where = Where(() if camera == ANY else (camera,))
    return Query(intent, subject, where, timed.when or When(), notes=(note, *timed.readings))
