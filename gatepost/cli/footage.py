"""The commands that analyse, find, export and delete footage."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Exit, Option, confirm

from camera.types import Label
from common.text import format_datetime, printable
from gatepost.cli import common, inputs, terminal
from gatepost.cli.common import MAX_ID, FilterJson, Json
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from agent.browsing.schemas import Deletion
    from agent.schemas import Export, Gap, NamedObject, Window


name_app = typer.Typer(help="Name a car, pet or person, so that you can ask about it.", rich_markup_mode=None)
Name = Annotated[str, Argument(metavar="NAME", help="Such as 'our car'.")]

Camera = Annotated[str | None, Option(metavar="NAME", help="The camera.")]
Start = Annotated[str | None, Option(metavar="TIME", help="When the span begins.")]
End = Annotated[str | None, Option(metavar="TIME", help="When the span ends.")]


def analyze(
    paths: Annotated[list[Path], Argument(metavar="PATH", readable=False, help="Videos, or folders.")],
    camera: Annotated[str | None, Option(metavar="NAME", help="The camera that filmed them.")] = None,
    start: Annotated[
        str | None, Option(metavar="TIME", help="When the first video begins. The others follow it.")
    ] = None,
    date_order: Annotated[
        Literal["ymd", "dmy", "mdy"] | None, Option(help="How to read a date such as 06-07-2025.")
    ] = None,
    no_describe: Annotated[bool, Option("--no-describe", help="Skip the model's descriptions.")] = False,
    detector: Annotated[Path | None, Option(metavar="FILE", help="Your own ONNX detector.")] = None,
    as_json: Json = False,
) -> None:
    """Find, describe and store the events in videos."""
    from agent.validation import validate_camera_name
    from gatepost.cli import analysis
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import AnalyzeOptions

    settings = common.start()
    options = AnalyzeOptions(
        date_order=date_order,
        camera=None if camera is None else validate_camera_name(camera),
        start=inputs.read_time("--start", start, settings.timezone),
        describe=not no_describe,
        detector=detector.absolute() if detector else settings.detector,
    )
    with connect(settings, write=True) as client:
        summary = analysis.analyze_all(
            client,
            paths,
            settings.data,
            options,
            lambda result: None if as_json else analysis.show_analysis(result, settings.timezone),
        )
    if as_json:
        terminal.show_json(summary.as_json())
    raise Exit(summary.status)


def events(
    camera: Annotated[str | None, Option(metavar="NAME", help="Only events of this camera.")] = None,
    filter_json: FilterJson = "",
    as_json: Json = False,
) -> None:
    """List the stored events, oldest first."""
    from gatepost.cli import analysis

    settings = common.start()
    camera = None if camera is None else inputs.read_text("--camera", camera)
    with common.read_only_agent(settings) as agent:
        found = agent.events(camera=camera, filters=agent.read_filter(filter_json))[::-1]
        cameras = agent.camera_names()
    if as_json:
        terminal.show_json({"events": found})
    elif found:
        analysis.show_events(found, settings.timezone)
    elif camera and cameras and camera not in cameras:
        terminal.show_line(f"No camera is named {camera}. There are: {', '.join(cameras)}.")
    elif filter_json:
        terminal.show("No event fits the filter.")
    else:
        terminal.show("No events yet. Add some with: gatepost analyze VIDEO")


def search(
    text: Annotated[
        str | None, Argument(metavar="[TEXT]", help="What to look for, such as 'red car'.")
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="The maximum number of results.")] = 10,
    like: Annotated[
        int | None, Option(min=1, max=MAX_ID, metavar="ID", help="Find things like this event's.")
    ] = None,
    image: Annotated[Path | None, Option(metavar="F", help="Find things like this picture.")] = None,
    camera: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only events of this camera. May be repeated.")
    ] = None,
    label: Annotated[list[Label] | None, Option(metavar="L", help="Only events with this label.")] = None,
    start: Annotated[str | None, Option(metavar="TIME", help="Only from this time.")] = None,
    end: Annotated[str | None, Option(metavar="TIME", help="Only up to this time.")] = None,
    filter_json: FilterJson = "",
    as_json: Json = False,
) -> None:
    """Find the moments that best match some words, an event or a picture."""
    from gatepost.cli import analysis
    from gatepost.rpc.messages import SearchRequest

    settings = common.start()
    if [text, like, image].count(None) != 2:
        raise CommandError("Give one of TEXT, --like and --image")
    request = SearchRequest(
        text="" if text is None else inputs.read_text("The search", text),
        limit=limit,
        like_event=like,
        like_image=inputs.read_image(image) if image else None,
        filter=filter_json and inputs.read_text("--filter", filter_json),
        cameras=tuple(inputs.read_text("--camera", each) for each in camera or []),
        labels=tuple(label or []),
        start=inputs.read_time("--start", start, settings.timezone),
        end=inputs.read_time("--end", end, settings.timezone),
    )
    matches = common.call(request, settings, write=False)
    for warning in matches.warnings:
        terminal.warn(warning)
    if as_json:
        terminal.show_json(matches)
        return
    if matches.cameras:
        terminal.note(f"Only on {', '.join(matches.cameras)}")
    if matches.window and not (start or end):
        terminal.note(f"Only {_format_span(matches.window)}")
    for line in matches.understood:
        if not line.startswith(("Cameras", "When")):
            terminal.note(line)
    if matches.results:
        analysis.show_matches(matches.results, settings.timezone)
    else:
        terminal.show("Nothing found.")


def look(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A video, or a picture.")],
    question: Annotated[str, Argument(metavar="QUESTION", help="A yes/no question.")],
    at: Annotated[float, Option(metavar="SECONDS", help="How far into the video.")] = 0,
    as_json: Json = False,
) -> None:
    """Answer a yes/no question about one frame."""
    from gatepost.rpc.messages import LookRequest

    settings = common.start()
    if not 0 <= at < math.inf:
        raise CommandError(f"--at must be 0 seconds or more, not {at}")
    request = LookRequest(path=file.absolute(), question=inputs.read_text("The question", question), at_s=at)
    found = common.call(request, settings, write=False)
    word = {True: "Yes", False: "No", None: "Unsure"}[found.answer]
    terminal.show_result(as_json, found, f"{word} (the chance of yes is about {found.probability:.0%})")


@name_app.command("add")
def add_name(
    name: Name,
    event: Annotated[int, Option(min=1, max=MAX_ID, metavar="ID", help="An event that shows it.")],
    track: Annotated[
        int | None, Option(min=1, metavar="N", help="Which of its tracks, if it has several.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Name something in an event. Naming it in more events adds more views of it."""
    _change_name(name, event, track, as_json)


@name_app.command("remove")
def remove_name(name: Name, as_json: Json = False) -> None:
    """Forget a name, and its pictures."""
    _change_name(name, None, None, as_json)


@name_app.command("list")
def list_names(as_json: Json = False) -> None:
    """List what has been named."""
    with common.read_only_agent(common.start()) as agent:
        _show_names(agent.names(), as_json)


def _change_name(name: str, event_id: int | None, track: int | None, as_json: bool) -> None:
    from gatepost.rpc.messages import NameRequest

    settings = common.start()
    request = NameRequest(name=inputs.read_text("The name", name), event_id=event_id, track=track)
    _show_names(common.call(request, settings).names, as_json)


def _show_names(objects: list[NamedObject], as_json: bool) -> None:
    lines = [
        f"{each.name}: {each.label}, from {', '.join(f'#{n}' for n in each.event_ids)}" for each in objects
    ]
    advice = "Nothing is named. To name something: gatepost name add 'our car' --event ID"
    terminal.show_result(as_json, {"names": objects}, *lines or [advice])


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
    settings = common.start()
    since = inputs.read_time("--start", start, settings.timezone)
    until = inputs.read_time("--end", end, settings.timezone)
    with common.read_only_agent(settings) as agent:
        if event is not None and (camera, since, until) == (None, None, None):
            result = agent.export_event(event, file, overwrite=overwrite)
        elif event is None and camera is not None and since and until:
            name = inputs.read_text("--camera", camera)
            result = agent.export(name, since, until, file, overwrite=overwrite)
        else:
            raise CommandError("give either --event, or all of --camera, --start and --end")
    for gap in result.gaps:
        terminal.warn(f"there is no footage {_format_span(gap)}")
    terminal.show_result(
        as_json,
        result,
        f"Wrote {result.file}: {result.camera} {_format_span(result)}.",
        f"Its SHA-256 and times are in {result.record_file}.",
    )


def protect(
    event: Annotated[int, Argument(metavar="ID", help="The event.")],
    off: Annotated[bool, Option("--off", help="Let retention remove it again.")] = False,
    as_json: Json = False,
) -> None:
    """Keep an event and its footage for ever."""
    from gatepost.rpc.messages import ProtectRequest

    changed = common.call(ProtectRequest(event_id=event, on=not off))
    if changed.protected and changed.clip is None:
        terminal.warn(f"event {changed.id} has no footage, so only its pictures are kept")
    terminal.show_result(
        as_json, changed, f"Event {changed.id} is {'' if changed.protected else 'not '}protected."
    )


def delete(
    events: Annotated[list[int], Argument(metavar="ID...", help="The events.")],
    erase_recording: Annotated[
        bool, Option("--erase-recording", help="Also erase the continuous recording that shows them.")
    ] = False,
    erase_names: Annotated[
        bool, Option("--erase-names", help="Also erase their pictures from the names that use them.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be deleted.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    as_json: Json = False,
) -> None:
    """Delete events permanently, with their pictures, clips and descriptions."""
    from gatepost.rpc.client import connect
    from gatepost.rpc.messages import DeleteEventsRequest

    request = DeleteEventsRequest(
        ids=tuple(events), erase_recording=erase_recording, erase_names=erase_names, dry_run=dry_run
    )
    with connect(common.start(), write=True) as client:
        if sys.stdin.isatty() and not (yes or dry_run or as_json):
            plan = client.call(request.model_copy(update={"dry_run": True}))
            if (answers := _ask_before_deleting(plan)) is None:
                terminal.show("Nothing was deleted.")
                return
            request = request.model_copy(update=answers)
        result = client.call(request)
    for key, reason in result.kept.items():
        terminal.warn(f"event {key} was not deleted: {reason}")
    for warning in result.warnings:
        terminal.warn(warning)
    terminal.show_result(as_json, result, *_describe_deletion(result))
    if result.kept or result.warnings:
        raise Exit(FAILED)


def _ask_before_deleting(plan: Deletion) -> dict[str, bool] | None:
    """Returns what else the owner wants erased, or None if they cancel."""
    answers = {}
    if plan.recording.seconds and not plan.erased_recording:
        answers["erase_recording"] = confirm(f"Also erase {_describe_recording(plan)}?", err=True)
    if plan.names and not plan.erased_names:
        answers["erase_names"] = confirm(printable(f"Also erase {_describe_name_images(plan)}?"), err=True)
    is_sure = not plan.deleted or confirm(
        f"Delete {_event_list(plan.deleted)}? This cannot be undone.", err=True
    )
    return answers if is_sure else None


def _describe_deletion(result: Deletion) -> Iterator[str]:
    deleted, erased, kept = (
        ("Would delete", "Would erase", "Would keep") if result.dry_run else ("Deleted", "Erased", "Kept")
    )
    yield f"{deleted} {_event_list(result.deleted) if result.deleted else 'nothing'}."
    if result.recording.seconds and result.erased_recording:
        yield f"{erased} {_describe_recording(result)}."
    elif result.recording.seconds:
        yield f"{kept} {result.recording.seconds} s of continuous recording, until it expires."
    if seconds := result.recording.protected_seconds:
        yield f"{kept} {seconds} s of recording that also shows a protected or ongoing event."
    if result.names:
        yield f"{erased if result.erased_names else kept} {_describe_name_images(result)}."


def _describe_recording(result: Deletion) -> str:
    others = result.recording.other_event_ids
    shared = f", which also holds video of {_event_list(others)}" if others else ""
    return f"{result.recording.seconds} s of continuous recording{shared}"


def _describe_name_images(result: Deletion) -> str:
    names = ", ".join(f'"{name}"' for name in result.names)
    source = "these events" if len(result.deleted) > 1 else "this event"
    return f"the pictures from {source} that are saved as {names}"


def _event_list(ids: list[int]) -> str:
    return f"{'events' if ids[1:] else 'event'} {', '.join(map(str, ids))}"


def gaps(camera: Camera = None, start: Start = None, end: End = None, as_json: Json = False) -> None:
    """List the times when a camera was not watched, and why."""
    from agent.ask.gaps import GAP_LABELS

    settings = common.start()
    with common.read_only_agent(settings) as agent:
        found = agent.gaps(
            camera=None if camera is None else inputs.read_text("--camera", camera),
            start=inputs.read_time("--start", start, settings.timezone),
            end=inputs.read_time("--end", end, settings.timezone),
        )
    lines = [f"{gap.camera} {_format_span(gap)}: {GAP_LABELS[gap.reason]}" for gap in found]
    terminal.show_result(as_json, {"gaps": found}, *lines or ["No gaps are on record."])


def reindex(
    forget_missing: Annotated[
        bool, Option("--forget-missing", help="Continue even if the media folder looks unmounted.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Rebuild the database's list of footage and events from the files."""
    from gatepost.rpc.messages import ReindexRequest

    result = common.call(ReindexRequest(forget_missing=forget_missing))
    for warning in result.warnings:
        terminal.warn(warning)
    terminal.show_result(
        as_json,
        result,
        f"Segments: {result.segments_added:,} added, {result.segments_dropped:,} dropped.",
        f"Events: {result.events_restored:,} restored, {result.events_without_files:,} without files.",
    )


def _format_span(span: Window | Gap | Export) -> str:
    start, end = (format_datetime(at, seconds=True, zone=True) for at in (span.start, span.end))
    return f"from {start} to {end}"
