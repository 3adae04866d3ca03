"""The commands for stored footage: export, protect, delete, gaps and reindex."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, confirm

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import FAILED, CommandError
from gatepost.printable import printable

if TYPE_CHECKING:
    from agent.browsing.results import Deletion
    from agent.results import Export, Gap, Window

Camera = Annotated[str | None, Option(metavar="NAME", help="The camera.")]
Start = Annotated[str | None, Option(metavar="TIME", help="When the span begins.")]
End = Annotated[str | None, Option(metavar="TIME", help="When the span ends.")]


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
    from gatepost.cli import inputs
    from gatepost.local import LocalService

    settings = common.start()
    since = inputs.read_time("--start", start, settings.timezone)
    until = inputs.read_time("--end", end, settings.timezone)
    with closing(LocalService(settings)) as service:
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
    from gatepost.connect import connect
    from gatepost.requests.footage import ProtectRequest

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
    from gatepost.connect import connect
    from gatepost.requests.footage import DeleteRequest

    request = DeleteRequest(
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


def _ask_before_deleting(plan: "Deletion") -> dict[str, bool] | None:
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


def _describe_deletion(done: "Deletion") -> Iterator[str]:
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


def _recording(done: "Deletion") -> str:
    others = done.recording.other_event_ids
    shared = f", which also holds video of {_event_list(others)}" if others else ""
    return f"{done.recording.seconds} s of continuous recording{shared}"


def _pictures_in_names(done: "Deletion") -> str:
    names = ", ".join(f'"{name}"' for name in done.names)
    return (
        f"the pictures from {'these events' if done.deleted[1:] else 'this event'} that are saved as {names}"
    )


def _event_list(ids: list[int]) -> str:
    return f"{'events' if ids[1:] else 'event'} {', '.join(map(str, ids))}"


def gaps(camera: Camera = None, start: Start = None, end: End = None, as_json: Json = False) -> None:
    """List the times when a camera was not watched, and why."""
    from agent.ask.answering.finding import GAP_WORDS
    from gatepost.cli import inputs
    from gatepost.local import LocalService

    settings = common.start()
    with closing(LocalService(settings)) as service:
        found = service.agent.gaps(
            camera=None if camera is None else inputs.read_text("--camera", camera),
            start=inputs.read_time("--start", start, settings.timezone),
            end=inputs.read_time("--end", end, settings.timezone),
        )
    if as_json:
        terminal.show_json({"gaps": [gap.model_dump(mode="json") for gap in found]})
        return
    lines = [f"{gap.camera} {_from_to(gap)}: {GAP_WORDS[gap.reason]}" for gap in found]
    terminal.show_text("\n".join(lines) or "No gaps are on record.")


def reindex(
    forget_missing: Annotated[
        bool, Option("--forget-missing", help="Go on even if the media folder looks unmounted.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Rebuild the database's list of footage and events from the files."""
    from gatepost.connect import connect
    from gatepost.requests.footage import ReindexRequest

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


def _from_to(span: "Window | Gap | Export") -> str:
    return f"from {span.start:%Y-%m-%d %H:%M:%S %z} to {span.end:%Y-%m-%d %H:%M:%S %z}"
