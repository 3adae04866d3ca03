"""The one entry for reading a sentence: the parser first, and then a model if that could help."""

import json
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Literal, TypeVar

from agent.inference.requests import GenerateJson, InferenceClient, Priority
from agent.language.parser import parse
from agent.query.filter import MAX_TEXT_CHARS
from agent.query.question import ConversationState
from agent.query.reading import Choice, Form, ParseContext, Parsed
from agent.understanding.checks import UnclearSentence, is_same_form
from agent.understanding.draft import Draft, DraftForm, object_schema, quote
from agent.understanding.nearest import suggest_sentences
from vlm_engine import ModelError

T = TypeVar("T")

log = logging.getLogger(__name__)

TIME_LIMIT_S = 20.0
"""How long the owner waits for a model. A reading takes under 10 s, but the model may have to load first."""
MIN_SUGGESTING_PARAMETERS = 1_500_000_000
"""Granite 3.1 1B, with 1.3 billion, suggests more wrong readings than MiniLM does, and fewer right ones."""
MIN_CAPABLE_PARAMETERS = 3_000_000_000
"""Only a model of this size, or a remote one, has its reading used without the owner picking it."""
MAX_SUGGESTIONS = 2
MAX_REPLY_TOKENS = 256
MAX_GLOSS_CHARS = 100

_GLOSS_PROMPT = """\
Give the plainest English for each listed word of the sentence, as JSON. Keep a name, or a word that you \
do not know, as it is.
Sentence: "Oliko kuistilla ketään tiistaina?"
{"oliko": "was there", "kuistilla": "at the porch", "ketään": "anyone", "tiistaina": "on Tuesday"}
Sentence: "did a mutt follow Ingrid"
{"mutt": "dog", "ingrid": "Ingrid"}
Sentence: """

_free_threads = threading.BoundedSemaphore(4)
"""Limits the readings in progress, including those that nobody waits for any more."""


def understand(
    text: str,
    context: ParseContext,
    inference: InferenceClient | None,
    expect: Literal["question", "rule", "either"] = "either",
    state: ConversationState | None = None,
    about: int | None = None,
) -> Parsed:
    """Reads a sentence as `parse` does. If it has unknown words, a model may read it or suggest readings.

    A model's reading has `source` "model", and its first note, which must be shown, gives that reading. This
    can wait `TIME_LIMIT_S`, so call it outside any transaction. A failing model raises nothing.
    """
    if len(text) > MAX_TEXT_CHARS:
        return Parsed("unclear", message=f"That is too long. Use at most {MAX_TEXT_CHARS:,} characters.")
    read = partial(parse, context=context, expect=expect, state=state, about=about)
    parsed = read(text)
    sentence = UnclearSentence(text, parsed, read)
    if inference is None or parsed.status != "unclear" or not parsed.unknown_words:
        return parsed
    if sentence.is_nonsense or sentence.names_unknown_place:
        return parsed
    form = DraftForm(context.names, expect)
    try:
        return run_with_time_limit(lambda: _read_with_model(sentence, form, inference), TIME_LIMIT_S)
    except TimeoutError:
        log.warning("No model read a sentence within %.0f s", TIME_LIMIT_S)
        reason = "A model may be able to read it, but is busy or still loading. Try again in a minute."
    except ModelError as error:
        log.warning("A model could not read a sentence: %s", error)
        reason = "A model could not be asked about it."
    except ValueError as error:
        log.warning("A model's reading of a sentence was not valid: %s", error)
        return parsed
    return replace(parsed, message=f"{parsed.message} {reason}")


def run_with_time_limit(work: Callable[[], T], limit_s: float) -> T:
    """Runs `work` on another thread, and raises `TimeoutError` if it is late or too many others are running.

    Late work is left to finish, so that the model has loaded when the owner tries again. Unlike an
    executor's threads, this one does not keep a command from exiting.
    """
    if not _free_threads.acquire(blocking=False):
        raise TimeoutError
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - The caller raises it.
            future.set_exception(error)
        finally:
            _free_threads.release()

    threading.Thread(target=run, name="model-reading", daemon=True).start()
    return future.result(limit_s)


def _read_with_model(sentence: UnclearSentence, form: DraftForm, inference: InferenceClient) -> Parsed:
    prompt, schema = form.prompt(sentence.text), form.schema()
    reply = inference.submit(
        GenerateJson(
            prompt, schema, MAX_REPLY_TOKENS, MIN_SUGGESTING_PARAMETERS, priority=Priority.INTERACTIVE
        )
    )
    if reply is None:
        if not sentence.is_foreign:
            return sentence.partial
        return _with_suggestions(
            sentence, suggest_sentences(sentence.text, form.names, form.expect, inference)
        )
    if (draft := form.read(reply)).kind == "none":
        return sentence.partial
    if verified := _verify(sentence, draft, inference):
        note = f'A model read that as "{draft.english}"'
        return replace(verified, source="model", notes=(note, *verified.notes))
    is_readable = sentence.parse(draft.english).status != "unclear"
    return _with_suggestions(sentence, [draft.english if is_readable else draft.as_sentence()])


def _verify(sentence: UnclearSentence, draft: Draft, inference: InferenceClient) -> Parsed | None:
    """Returns the reading if a capable model's rewording, fields and word-by-word glosses all agree."""
    reworded, filled = sentence.check(draft.english), sentence.check(draft.as_sentence())
    words = sentence.words_to_gloss()
    if not (words and reworded and reworded.form and filled and is_same_form(reworded.form, filled.form)):
        return None
    schema = object_schema({word: {"type": "string", "maxLength": MAX_GLOSS_CHARS} for word in words}, words)
    prompt = _GLOSS_PROMPT + quote(sentence.text)
    reply = inference.submit(
        GenerateJson(prompt, schema, MAX_REPLY_TOKENS, MIN_CAPABLE_PARAMETERS, priority=Priority.INTERACTIVE)
    )
    glosses = reply and _read_glosses(reply, words)
    return reworded if glosses and sentence.is_explained_by(glosses, reworded.form) else None


def _read_glosses(reply: str, words: list[str]) -> dict[str, str] | None:
    try:
        glosses = json.loads(reply)
        return {word: glosses[word][:MAX_GLOSS_CHARS].strip() for word in words}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        log.warning("A model did not explain every word of a sentence: %r", error)
        return None


def _with_suggestions(sentence: UnclearSentence, suggested: Iterable[str]) -> Parsed:
    """Puts the suggestions that pass the checks before the parser's own choices."""
    choices: list[Choice] = []
    forms: list[Form | None] = []
    for text in suggested:
        if (parsed := sentence.check(text)) and not any(is_same_form(parsed.form, each) for each in forms):
            choices.append(Choice(label=f'A model suggests "{text}"', text=text))
            forms.append(parsed.form)
    return replace(sentence.partial, choices=(*choices[:MAX_SUGGESTIONS], *sentence.partial.choices))
