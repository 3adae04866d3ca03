"""Examines the owner's other engines, from what is on record. It sends them nothing."""

from collections.abc import Iterator

from agent.engines.entries import PICTURES_ONLY, EngineState, Entry
from gatepost.doctor.check import Check
from gatepost.remotes import engines_of
from gatepost.settings import Settings
from vlm_engine import ModelError


def engines(settings: Settings) -> Iterator[Check]:
    book = engines_of(settings)
    for name, entry in book.choices().engines.items():
        engine = book.get(name)
        sent = "pictures and text leave" if engine.may_see_pictures else "only text leaves"
        detail = f"{engine.model} at {engine.url}, for {', '.join(engine.tasks) or 'no task'}"
        is_outflow = engine.tasks and not engine.on_this_machine
        yield Check(f"engine {name}", "ok", f"{detail}; {sent} this machine" if is_outflow else detail)
        for trouble, remedy in (*_of_set_up(engine, entry), *_of_use(engine)):
            yield Check(f"engine {name}", "note", trouble, remedy)


def _of_set_up(engine: EngineState, entry: Entry) -> Iterator[tuple[str, str]]:
    try:
        entry.endpoint()
    except ModelError as error:
        yield str(error), "Set that variable wherever gatepost runs."
    if not engine.may_see_pictures and (blind := [task for task in engine.tasks if task in PICTURES_ONLY]):
        remedy = f"Add it again with --send-pictures, or run: gatepost engine use local {' '.join(blind)}"
        yield f"it may not see pictures, so it cannot {' or '.join(blind)}", remedy
    if engine.url.lower().startswith("http:") and not engine.on_this_machine:
        yield "what is sent to it is not encrypted", "Use an https address, unless you trust that network."


def _of_use(engine: EngineState) -> Iterator[tuple[str, str]]:
    test = f"gatepost engine test {engine.name}"
    if engine.daily_cap and engine.requests_today >= engine.daily_cap:
        remedy = "It starts again at midnight. To raise it, add the engine again with --daily-cap."
        yield f"it has had its {engine.daily_cap:,} requests for today", remedy
    for quirk in engine.quirks:
        yield quirk, f"Gatepost allows for that. If its server has changed, run: {test}"
