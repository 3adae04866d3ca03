"""`search`, `ask`, `look` and `name`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from camera.labels import Label
from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from agent.results import NamedThing

MAX_ID = 2**63 - 1

names = typer.Typer(help="Name a car, pet or person, to ask about its look-alikes.", rich_markup_mode=None)
Name = Annotated[str, Argument(metavar="NAME", help="Such as 'our car'.")]


def search(
    text: Annotated[
        str | None, Argument(metavar="[TEXT]", help="What to look for, such as 'red car'.")
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="The most results to give.")] = 10,
    like: Annotated[
        int | None, Option(min=1, max=MAX_ID, metavar="ID", help="Find things like this event's.")
    ] = None,
    image: Annotated[Path | None, Option(metavar="F", help="Find things like this picture.")] = None,
    camera: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this camera's. May be repeated.")
    ] = None,
    label: Annotated[list[Label] | None, Option(metavar="L", help="Only events with this label.")] = None,
    start: Annotated[str | None, Option(metavar="TIME", help="Only from this time.")] = None,
    end: Annotated[str | None, Option(metavar="TIME", help="Only up to this time.")] = None,
    as_json: Json = False,
) -> None:
    """Find the moments that best match some words, an event or a picture."""
    from gatepost.cli import inputs, listing
    from gatepost.connect import connect
    from gatepost.requests.footage import SearchRequest

    settings = common.start()
    if [text, like, image].count(None) != 2:
        raise CommandError("Give one of TEXT, --like and --image")
    request = SearchRequest(
        text="" if text is None else inputs.read_text("The search", text),
        limit=limit,
        like_event=like,
        like_picture=inputs.read_picture(image) if image else None,
        cameras=tuple(inputs.read_text("--camera", each) for each in camera or []),
        labels=tuple(label or []),
        start=inputs.read_time("--start", start, settings.timezone),
        end=inputs.read_time("--end", end, settings.timezone),
    )
    with connect(settings) as service:
        matches = service.call(request)
    for warning in matches.warnings:
        terminal.warn(warning)
    if as_json:
        terminal.show_json(matches.model_dump(mode="json"))
        return
    if matches.cameras:
        terminal.note(f"Only on {', '.join(matches.cameras)}")
    if matches.window and not (start or end):
        terminal.note(
            f"Only from {matches.window.start:%a %d %b %H:%M} to {matches.window.end:%a %d %b %H:%M}"
        )
    if matches.results:
        listing.show_matches(matches.results, settings.timezone)
    else:
        terminal.show("Nothing found.")


def ask(
    text: Annotated[str, Argument(metavar="TEXT", help="A question, such as 'what happened today?'")],
    now: Annotated[str | None, Option(metavar="TIME", help="Answer as if it were this time.")] = None,
    conversation: Annotated[
        str | None,
        Option("--conversation", "-c", metavar="ID", help="Any word. Questions that share it follow on."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Ask about the footage, in plain words."""
    from gatepost.cli import inputs
    from gatepost.connect import connect
    from gatepost.requests.footage import AskRequest

    settings = common.start()
    request = AskRequest(
        text=inputs.read_text("The question", text),
        now=inputs.read_time("--now", now, settings.timezone),
        conversation=None if conversation is None else inputs.read_text("--conversation", conversation),
    )
    with connect(settings, write=conversation is not None) as service:
        answer = service.call(request)
    if as_json:
        terminal.show_json(answer.model_dump(mode="json"))
    else:
        terminal.show_text(answer.answer)


def look(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A video, or a picture.")],
    question: Annotated[str, Argument(metavar="QUESTION", help="One that takes a yes or a no.")],
    at: Annotated[float, Option(metavar="SECONDS", help="How far into the video.")] = 0,
    as_json: Json = False,
) -> None:
    """Answer a yes/no question about one frame."""
    from gatepost.cli import inputs
    from gatepost.connect import connect
    from gatepost.requests.footage import LookRequest

    settings = common.start()
    if not 0 <= at < math.inf:
        raise CommandError(f"--at must be 0 seconds or more, not {at}")
    request = LookRequest(path=file.absolute(), question=inputs.read_text("The question", question), at_s=at)
    with connect(settings) as service:
        found = service.call(request)
    if as_json:
        terminal.show_json(found.model_dump(mode="json"))
    else:
        word = "Unsure" if found.answer is None else "Yes" if found.answer else "No"
        terminal.show(f"{word} (the chance of yes is about {found.probability:.0%})")


@names.command("add")
def add_name(
    name: Name,
    event: Annotated[int, Option(min=1, max=MAX_ID, metavar="ID", help="An event that shows it.")],
    track: Annotated[
        int | None, Option(min=1, metavar="N", help="Which of its tracks, if it has several.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Name something in an event. Naming it in more events adds more views of it."""
    _change(name, event, track, as_json)


@names.command("remove")
def remove_name(name: Name, as_json: Json = False) -> None:
    """Forget a name, and its pictures."""
    _change(name, None, None, as_json)


@names.command("list")
def list_names(as_json: Json = False) -> None:
    """List what has been named."""
    from contextlib import closing

    from gatepost.local import LocalService

    with closing(LocalService(common.start())) as service:
        _show(service.agent.names(), as_json)


def _change(name: str, event_id: int | None, track: int | None, as_json: bool) -> None:
    from gatepost.cli import inputs
    from gatepost.connect import connect
    from gatepost.requests.footage import NameRequest

    settings = common.start()
    request = NameRequest(name=inputs.read_text("The name", name), event_id=event_id, track=track)
    with connect(settings, write=True) as service:
        _show(service.call(request).names, as_json)


def _show(things: list[NamedThing], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"names": [each.model_dump(mode="json") for each in things]})
        return
    for each in things:
        terminal.show(
            terminal.line(f"{each.name}: {each.label}, from {', '.join(f'#{n}' for n in each.event_ids)}")
        )
    if not things:
        terminal.show("Nothing is named. To name something: gatepost name add 'our car' --event ID")
