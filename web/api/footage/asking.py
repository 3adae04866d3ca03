"""Questions, searches, and the names that owners give to things."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from agent.ask.manner import Manner, Step
from agent.ask.searching import Filters
from agent.results import Answer, Matches, NamedThing, Result
from camera.labels import Label
from web.api.media import gives
from web.api.shapes import AnyId, Body, Done, Id
from web.context import Context, RequestContext
from web.flows import NDJSON, Flow, Pieces, json_line, with_error_line
from web.guards.access import Access, allow, api_routes

routes = api_routes("Asking")

NumResults = Annotated[int, Query(ge=1, le=100)]


class Question(Body):
    text: str
    conversation: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    about: AnyId | None = Field(None, description="The event that it is about.")
    chart: bool = Field(False, description="Whether a count comes with figures, by hour or day.")


class Naming(Body):
    name: str
    event_id: AnyId
    track: int | None = Field(None, description="From 1, in the order of the event's tracks.")


class Names(Result):
    names: list[NamedThing]


class _Abandoned(Exception):
    """Nobody waits for the answer any more."""


@routes.post("/ask", response_model=Answer)
@allow(Access.VIEWER)
def ask(context: Context, question: Question) -> Response:
    def spell(news: Step | Answer) -> bytes:
        return news.model_dump_json().encode() if isinstance(news, Answer) else b""

    return Flow(
        context, "questions", answering(context, question, spell), "application/json", holds_status=True
    )


@routes.post("/ask/stream", response_class=Response, responses=gives(NDJSON))
@allow(Access.VIEWER)
def ask_as_stream(context: Context, question: Question) -> Response:
    """Lines of `{"step": {"window", "looks"}}`, and then `{"answer": Answer}` or `{"error"}`."""

    def spell(news: Step | Answer) -> bytes:
        return json_line({"answer" if isinstance(news, Answer) else "step": news.model_dump(mode="json")})

    return Flow(context, "questions", with_error_line(answering(context, question, spell)), NDJSON)


@routes.get("/search")
def search(
    context: Context, q: str, camera: str | None = None, label: Label | None = None, limit: NumResults = 10
) -> Matches:
    """Best first. Cameras, zones and days that the words name are filters too."""
    filters = Filters([camera] if camera else [], None, [label] if label else [])
    return context.agent.search(q, limit=limit, filters=filters)


@routes.get("/events/{event_id}/similar")
def find_similar(context: Context, event_id: Id, limit: NumResults = 10) -> Matches:
    return context.agent.similar(event_id, limit=limit)


@routes.get("/names")
def list_names(context: Context) -> Names:
    return Names(names=context.agent.names())


@routes.post("/names")
def give_name(context: Context, body: Naming) -> NamedThing:
    """Questions can then ask about it, as in "when did our car leave"."""
    return context.agent.give_name(body.name, body.event_id, body.track)


@routes.delete("/names")
def forget_name(context: Context, name: str) -> Done:
    context.agent.forget_name(name)
    return Done()


def answering(context: RequestContext, question: Question, spell: Callable[[Step | Answer], bytes]) -> Pieces:
    """Closing it cancels the question at its next step. Each caller's conversations are their own."""
    caller, steps, is_closed = context.caller, queue.SimpleQueue[Step | None](), threading.Event()
    whose = f"user {caller.user_id}" if caller.user_id else f"token {caller.key_id}"
    conversation = question.conversation and f"{whose}: {question.conversation}"

    def on_step(step: Step) -> None:
        if is_closed.is_set():
            raise _Abandoned
        steps.put(step)

    manner = Manner(question.about, caller.is_admin, question.chart, on_step)
    with ThreadPoolExecutor(1, "question") as thread:
        answer = thread.submit(context.agent.ask, question.text, conversation=conversation, manner=manner)
        answer.add_done_callback(lambda _: steps.put(None))
        try:
            while True:
                try:
                    if (step := steps.get(timeout=1)) is None:
                        break
                    yield spell(step)
                except queue.Empty:
                    yield b""
            yield spell(answer.result())
        finally:
            is_closed.set()
