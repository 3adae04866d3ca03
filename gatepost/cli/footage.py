"""The commands for stored footage: export, protect, gaps and reindex."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError

if TYPE_CHECKING:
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
