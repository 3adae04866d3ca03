"""Tells of events and alerts as they are stored or changed."""

import threading
from itertools import count

from fastapi import Response

from agent.browsing.browser import Browser
from web.api.media import gives
from web.context import Context
from web.flows import Flow, Pieces
from web.guards.access import api_routes

routes = api_routes("Events")

NUM_FOLLOWED = 50
LOOK_EVERY_S = 1.0
LOOKS_A_BEAT = 15

Key = tuple[str, int]


@routes.get("/updates", response_class=Response, responses=gives("text/event-stream"))
def follow_updates(context: Context) -> Response:
    """Server-sent events, of the 50 events and alerts stored last: `event`, `alert`, and `removed`.

    Nothing is replayed, so list what you need after each `ready`.
    """
    changes = _changes(context.agent.browser, context.dashboard.stopping)
    return Flow(context, "update feeds", changes, "text/event-stream")


def _changes(browser: Browser, stopping: threading.Event) -> Pieces:
    known = _look(browser)
    yield _message("ready", "{}")
    for number in count(1):
        stopping.wait(LOOK_EVERY_S)
        before, known = known, _look(browser)
        news = [_message(key[0], data) for key, data in sorted(known.items()) if before.get(key) != data]
        news += [
            _message("removed", f'{{"kind": "{kind}", "id": {key}}}')
            for kind, key in sorted(before.keys() - known.keys())
            if _is_within(known, kind, key)
        ]
        yield b"".join(news) or (b": still here\n\n" if number % LOOKS_A_BEAT == 0 else b"")


def _look(browser: Browser) -> dict[Key, str]:
    events, alerts = browser.latest(NUM_FOLLOWED)
    return {("event", each.id): each.model_dump_json() for each in events} | {
        ("alert", each.id): each.model_dump_json() for each in alerts
    }


def _is_within(known: dict[Key, str], kind: str, key: int) -> bool:
    """Otherwise it has only been pushed out by newer ones."""
    ids = [each for its_kind, each in known if its_kind == kind]
    return len(ids) < NUM_FOLLOWED or key > min(ids)


def _message(name: str, data: str) -> bytes:
    return f"event: {name}\ndata: {data}\n\n".encode()
