"""The commands that find, export and delete footage."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Exit, Option, confirm

from camera.types import Label
from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import FAILED, CommandError
from gatepost.printable import printable

if TYPE_CHECKING:
    from agent.browsing.schemas import Deletion
    from agent.schemas import Export, Gap, NamedObject, Window


MAX_ID = 2**63 - 1

names = typer.Typer(help="Name a car, pet or person, to ask about its look-alikes.", rich_markup_mode=None)
Name = Annotated[str, Argument(metavar="NAME", help="Such as 'our car'.")]

Camera = Annotated[str | None, Option(metavar="NAME", help="The camera.")]
Start = Annotated[str | None, Option(metavar="TIME", help="When the span begins.")]
End = Annotated[str | None, Option(metavar="TIME", help="When the span ends.")]

# MERGED
# `search`, `ask`, `look` and `name`.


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
    from gatepost.cli import analysis, inputs
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import SearchRequest

    settings = common.start()
    if [text, like, image].count(None) != 2:
        raise CommandError("Give one of TEXT, --like and --image")
    request = SearchRequest(
        text="" if text is None else inputs.read_text("The search", text),
        limit=limit,
        like_event=like,
        like_image=inputs.read_image(image) if image else None,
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
        analysis.show_matches(matches.results, settings.timezone)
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
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import AskRequest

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
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import LookRequest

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

    from gatepost.app import App

    with closing(App(common.start())) as service:
        _show_names(service.agent.names(), as_json)


def _change(name: str, event_id: int | None, track: int | None, as_json: bool) -> None:
    from gatepost.cli import inputs
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import NameRequest

    settings = common.start()
    request = NameRequest(name=inputs.read_text("The name", name), event_id=event_id, track=track)
    with connect(settings, write=True) as service:
        _show_names(service.call(request).names, as_json)


def _show_names(things: list[NamedObject], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"names": [each.model_dump(mode="json") for each in things]})
        return
    for each in things:
        terminal.show(
            terminal.line(f"{each.name}: {each.label}, from {', '.join(f'#{n}' for n in each.event_ids)}")
        )
    if not things:
        terminal.show("Nothing is named. To name something: gatepost name add 'our car' --event ID")


# MERGED
# The commands for stored footage: export, protect, delete, gaps and reindex.


def export(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="The MP4 to write.")],
    event: Annotated[int | None, Option(metavar="ID", help="An event, in place of a span.")] = None,
    camera: Camera = None,
    start: Start = None,
    end: End = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    as_json: Json = False,
) -> None:
    """Write footage as one MP4, with its SHA-256 and times beside it."""
    from gatepost.app import App
    from gatepost.cli import inputs

    settings = common.start()
    since = inputs.read_time("--start", start, settings.timezone)
    until = inputs.read_time("--end", end, settings.timezone)
    with closing(App(settings)) as service:
        if event is not None and (camera, since, until) == (None, None, None):
            done = service.agent.export_event(event, file, overwrite=overwrite)
        elif event is None and camera is not None and since and until:
            name = inputs.read_text("--camera", camera)
            done = service.agent.export(name, since, until, file, overwrite=overwrite)
        else:
            raise CommandError("give either --event, or all of --camera, --start and --end")
    for gap in done.gaps:
        terminal.warn(f"there is no footage {_from_to(gap)}")
    if as_json:
        terminal.show_json(done.model_dump(mode="json"))
    else:
        terminal.show(terminal.line(f"Wrote {done.file}: {done.camera} {_from_to(done)}."))
        terminal.show(terminal.line(f"Its SHA-256 and times are in {done.record_file}."))


def protect(
    event: Annotated[int, Argument(metavar="ID", help="The event.")],
    off: Annotated[bool, Option("--off", help="Let retention remove it again.")] = False,
    as_json: Json = False,
) -> None:
    """Keep an event and its footage for good."""
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import ProtectRequest

    with connect(common.start(), write=True) as service:
        changed = service.call(ProtectRequest(event_id=event, on=not off))
    if changed.protected and changed.clip is None:
        terminal.warn(f"event {changed.id} has no footage, so only its pictures are kept")
    if as_json:
        terminal.show_json(changed.model_dump(mode="json"))
    else:
        terminal.show(f"Event {changed.id} is {'' if changed.protected else 'not '}protected.")


def delete(
    events: Annotated[list[int], Argument(metavar="ID...", help="The events.")],
    erase_recording: Annotated[
        bool, Option("--erase-recording", help="Also erase the continuous recording that shows them.")
    ] = False,
    erase_names: Annotated[
        bool, Option("--erase-names", help="Also erase their pictures from the names that use them.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be deleted.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Ask nothing first.")] = False,
    as_json: Json = False,
) -> None:
    """Delete events for good, with their pictures, clips and descriptions."""
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import DeleteEventsRequest

    request = DeleteEventsRequest(
        ids=tuple(events), erase_recording=erase_recording, erase_names=erase_names, dry_run=dry_run
    )
    with connect(common.start(), write=True) as service:
        if sys.stdin.isatty() and not (yes or dry_run or as_json):
            plan = service.call(request.model_copy(update={"dry_run": True}))
            if (answers := _ask_before_deleting(plan)) is None:
                terminal.show("Nothing was deleted.")
                return
            request = request.model_copy(update=answers)
        done = service.call(request)
    for warning in (
        *(f"event {key} was not deleted: {why}" for key, why in done.kept.items()),
        *done.warnings,
    ):
        terminal.warn(warning)
    if as_json:
        terminal.show_json(done.model_dump(mode="json"))
    else:
        terminal.show_text("\n".join(_describe_deletion(done)))
    if done.kept or done.warnings:
        raise Exit(FAILED)


def _ask_before_deleting(plan: Deletion) -> dict[str, bool] | None:
    """Returns what else the owner wants erased, or None if they cancel."""
    answers = {}
    if plan.recording.seconds and not plan.erased_recording:
        answers["erase_recording"] = confirm(f"Also erase {_recording(plan)}?", err=True)
    if plan.names and not plan.erased_names:
        answers["erase_names"] = confirm(printable(f"Also erase {_pictures_in_names(plan)}?"), err=True)
    is_sure = not plan.deleted or confirm(
        f"Delete {_event_list(plan.deleted)}? This cannot be undone.", err=True
    )
    return answers if is_sure else None


def _describe_deletion(done: Deletion) -> Iterator[str]:
    deleted, erased, kept = (
        ("Would delete", "Would erase", "Would keep") if done.dry_run else ("Deleted", "Erased", "Kept")
    )
    yield f"{deleted} {_event_list(done.deleted) if done.deleted else 'nothing'}."
    if done.recording.seconds and done.erased_recording:
        yield f"{erased} {_recording(done)}."
    elif done.recording.seconds:
        yield f"{kept} {done.recording.seconds} s of continuous recording, until it expires."
    if seconds := done.recording.protected_seconds:
        yield f"{kept} {seconds} s of recording that also shows a protected or ongoing event."
    if done.names:
        yield f"{erased if done.erased_names else kept} {_pictures_in_names(done)}."


def _recording(done: Deletion) -> str:
    others = done.recording.other_event_ids
    shared = f", which also holds video of {_event_list(others)}" if others else ""
    return f"{done.recording.seconds} s of continuous recording{shared}"


def _pictures_in_names(done: Deletion) -> str:
    names = ", ".join(f'"{name}"' for name in done.names)
    return (
        f"the pictures from {'these events' if done.deleted[1:] else 'this event'} that are saved as {names}"
    )


def _event_list(ids: list[int]) -> str:
    return f"{'events' if ids[1:] else 'event'} {', '.join(map(str, ids))}"


def gaps(camera: Camera = None, start: Start = None, end: End = None, as_json: Json = False) -> None:
    """List the times when a camera was not watched, and why."""
    from agent.ask.result import GAP_LABELS
    from gatepost.app import App
    from gatepost.cli import inputs

    settings = common.start()
    with closing(App(settings)) as service:
        found = service.agent.gaps(
            camera=None if camera is None else inputs.read_text("--camera", camera),
            start=inputs.read_time("--start", start, settings.timezone),
            end=inputs.read_time("--end", end, settings.timezone),
        )
    if as_json:
        terminal.show_json({"gaps": [gap.model_dump(mode="json") for gap in found]})
        return
    lines = [f"{gap.camera} {_from_to(gap)}: {GAP_LABELS[gap.reason]}" for gap in found]
    terminal.show_text("\n".join(lines) or "No gaps are on record.")


def reindex(
    forget_missing: Annotated[
        bool, Option("--forget-missing", help="Go on even if the media folder looks unmounted.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Rebuild the database's list of footage and events from the files."""
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import ReindexRequest

    with connect(common.start(), write=True) as service:
        done = service.call(ReindexRequest(forget_missing=forget_missing))
    for warning in done.warnings:
        terminal.warn(warning)
    if as_json:
        terminal.show_json(done.model_dump(mode="json"))
    else:
        terminal.show(f"Segments: {done.segments_added:,} added, {done.segments_dropped:,} dropped.")
        terminal.show(
            f"Events: {done.events_restored:,} restored, {done.events_without_files:,} without files."
        )


def _from_to(span: Window | Gap | Export) -> str:
    return f"from {span.start:%Y-%m-%d %H:%M:%S %z} to {span.end:%Y-%m-%d %H:%M:%S %z}"
