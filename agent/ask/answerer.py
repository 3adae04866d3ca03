"""Answers a `Question` that is already filled in. It reads no sentence, and stores nothing."""

import logging
from collections.abc import Callable
from datetime import datetime

from agent.ask.fields import describe_question, find_refusal, unknown_names, unused_options
from agent.ask.handlers import QuestionContext, answer_question
from agent.ask.live import LiveVision
from agent.ask.schemas import Answer, plain_answer
from agent.ask.system import SystemState
from agent.context import AppContext
from agent.errors import BadInput
from agent.inference.requests import InferenceClient, Priority
from agent.known_names import load_parse_context
from agent.query.names import resolve_names
from agent.query.question import Question
from agent.query.reading import ParseContext, Parsed, Source, Status, summarise
from agent.schemas import Result, Window
from agent.vision.vqa import YesNoScorer
from camera.detection import DetectorError
from common.text import as_sentence
from vlm_engine.errors import ModelError

log = logging.getLogger(__name__)


class AskProgress(Result):
    """The progress of an answer."""

    window: Window | None = None
    looks: int = 0
    """How many images the model has been shown."""


class Answerer:
    def __init__(
        self, ctx: AppContext, inference: InferenceClient, vision: LiveVision, system: SystemState
    ) -> None:
        self._ctx, self._inference, self._vision, self._system = ctx, inference, vision, system

    def context(self, now: datetime) -> ParseContext:
        with self._ctx.database.read() as session:
            return load_parse_context(self._ctx, session, now)

    def answer(
        self,
        question: Question,
        context: ParseContext,
        *,
        source: Source = "form",
        wants_chart: bool = False,
        on_progress: Callable[[AskProgress], None] = lambda _: None,
    ) -> Answer:
        """Answers a question as of `context.now`. If it cannot, the answer says why, and has no window.

        Raises `BadInput` if it names a camera, zone or line that does not exist.
        """
        question, progress = resolve_names(question, context.names), _ProgressReporter(on_progress)
        scorer = YesNoScorer(self._inference, Priority.INTERACTIVE, progress.count_image)
        ctx = QuestionContext(
            self._ctx, context, scorer, self._vision, self._system, wants_chart, progress.set_window
        )
        status: Status = "understood"
        if message := find_refusal(question, context.zone) or "":
            status, answer = "unsupported", plain_answer(message)
        else:
            answer = _run(ctx, question).with_notes(list(unused_options(question, context.zone)))
            if unknown_names(question, context.names):
                status, message = "unsupported", "Gatepost cannot tell who is who."
        reading = summarise(Parsed(status, question, message, source=source), context)
        return answer.model_copy(
            update={"reading": reading, "parts": describe_question(question, context.zone)}
        )


def _run(ctx: QuestionContext, question: Question) -> Answer:
    try:
        return answer_question(ctx, question)
    except BadInput as error:
        return plain_answer(as_sentence(str(error)))
    except (ModelError, DetectorError, OSError) as error:
        log.warning("A question could not be answered from its images: %s", error)
        return plain_answer(f"I cannot say, because I could not look at the pictures: {error}")


class _ProgressReporter:
    def __init__(self, report: Callable[[AskProgress], None]) -> None:
        self._report = report
        self._window: Window | None = None
        self._num_images = 0

    def set_window(self, window: Window) -> None:
        """Reports the first window only, since a comparison has two."""
        if self._window is None:
            self._window = window
            self._report(AskProgress(window=window))

    def count_image(self) -> None:
        self._num_images += 1
        self._report(AskProgress(window=self._window, looks=self._num_images))
