"""The commands that add, change and try cameras. Each imports its own parts, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from gatepost.cli import terminal
from gatepost.cli.common import Json, start
from gatepost.errors import FAILED, CommandError

Name = Annotated[str, Argument(metavar="NAME", help="The camera's name.")]
User = Annotated[str | None, Option(metavar="U", help="The user to log in as.")]
Password = Annotated[str | None, Option(metavar="P", help="The password, or - to be asked for it.")]
Substream = Annotated[str | None, Option(metavar="URL", help="A smaller stream to analyse; '' for none.")]
Record = Annotated[
    Literal["continuous", "events"] | None, Option(help="Keep all footage (the default), or only events.")
]
Transport = Annotated[Literal["tcp", "udp"] | None, Option(help="How RTSP travels; tcp by default.")]
Audio = Annotated[bool | None, Option("--audio/--no-audio", help="Record sound too; off by default.")]
MaskRecording = Annotated[
    bool | None,
    Option("--mask-recording/--no-mask-recording", help="Re-encode, so that privacy masks cover recordings."),
]

WATCH_S = 25.0

app = typer.Typer(help="Add, try, change and rename cameras.", rich_markup_mode=None)
# Typer would quote a stray argument, and it is likely to be the rest of a password with a space in it.
_takes_password = {"allow_extra_args": True, "ignore_unknown_options": True}


def _refuse_strays(context: typer.Context) -> None:
    if context.args:
        raise CommandError(
            "there is an unknown option or an argument too many; put quotes around a name, URL or password "
            f"that has a space, or see: {context.command_path} --help"
        )


@app.command(context_settings=_takes_password)
def add(
    context: typer.Context,
    name: Name,
    url: Annotated[str, Argument(metavar="URL", help="rtsp://, http://, onvif://, webcam:0 or a folder.")],
    user: User = None,
    password: Password = None,
    substream: Substream = None,
    record: Record = None,
    audio: Audio = None,
    transport: Transport = None,
    mask_recording: MaskRecording = None,
    as_json: Json = False,
) -> None:
    """Try a camera, and add it."""
    from camera.live.config import CameraConfig
    from camera.live.roster import Roster
    from gatepost.cli.cameras import choices, findings, status

    _refuse_strays(context)
    settings = start()
    roster, name = Roster(settings.data), choices.read_name(name)
    password = choices.read_password(password)
    chosen = choices.Choices(url, user, password, substream, record, audio, transport, mask_recording)
    spellings = chosen.applied_to(CameraConfig(name=name, url=""), settings.data)
    roster.check_unused(name)
    camera, works = findings.try_and_tell(spellings, settings.data)
    roster.add(camera)
    if as_json:
        status.show_cameras_json(settings, just_tried={camera.key: works})
    else:
        terminal.show(terminal.line(f"Added {name}. `gatepost serve` watches it, with no restart needed."))


@app.command("set", context_settings=_takes_password)
def change(
    context: typer.Context,
    name: Name,
    url: Annotated[str | None, Option("--url", metavar="URL", help="A new address.")] = None,
    user: User = None,
    password: Password = None,
    substream: Substream = None,
    record: Record = None,
    audio: Audio = None,
    transport: Transport = None,
    mask_recording: MaskRecording = None,
    as_json: Json = False,
) -> None:
    """Change a camera's address, login or options."""
    from camera.live.roster import Roster
    from gatepost.cli.cameras import choices, findings, status

    _refuse_strays(context)
    settings = start()
    roster = Roster(settings.data)
    password = choices.read_password(password)
    chosen = choices.Choices(url, user, password, substream, record, audio, transport, mask_recording)
    before = roster.get(choices.read_name(name))
    if chosen == choices.Choices():
        raise CommandError(f"say what to change; see: {context.command_path} --help")
    spellings = chosen.applied_to(before, settings.data)
    after = findings.try_and_tell(spellings, settings.data)[0] if chosen.changes_connection else spellings[0]
    roster.carry_over(before, after)
    if as_json:
        status.show_cameras_json(settings)
    else:
        terminal.show(terminal.line(f"Changed {before.name}."))


@app.command("list")
def list_cameras(as_json: Json = False) -> None:
    """List the cameras, and how each is doing."""
    from gatepost.cli.cameras import status

    (status.show_cameras_json if as_json else status.show_cameras)(start())


@app.command()
def rename(
    old: Annotated[str, Argument(metavar="OLD", help="The camera's name now.")],
    new: Annotated[str, Argument(metavar="NEW", help="What to call it.")],
    merge: Annotated[
        bool, Option("--merge", help="Add OLD to the camera that is named NEW. This cannot be undone.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Rename a camera, or merge it into another. Its events, recordings, masks and rules go with it."""
    from gatepost.cli.cameras import choices, status
    from gatepost.connect import connect
    from gatepost.requests.cameras import RenameCameraRequest

    settings = start()
    old, new = choices.read_name(old), choices.read_name(new)
    with connect(settings, write=True) as service:
        new = service.call(RenameCameraRequest(camera=old, name=new, merge=merge)).name
    if as_json:
        status.show_cameras_json(settings)
    else:
        terminal.show(terminal.line(f"Merged {old} into {new}." if merge else f"Renamed {old} to {new}."))


@app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Stop watching a camera, or stop expecting files from one. Its footage and events are kept."""
    from agent.errors import StoreError
    from camera.live.roster import Roster
    from gatepost.cli.cameras import choices, status
    from gatepost.connect import connect
    from gatepost.requests.cameras import NoteRemovalRequest, RemoveCameraRequest

    settings = start()
    roster, name = Roster(settings.data), choices.read_name(name)
    if roster.find(name):
        # The file comes first, so that recording stops even while the store is busy or damaged.
        name = roster.remove(name).name
        try:
            with connect(settings, write=True) as service:
                service.call(NoteRemovalRequest(name=name))
        except (StoreError, CommandError) as error:
            terminal.warn(f"answers may list {name} as a gap until `gatepost serve` next runs: {error}")
    else:
        with connect(settings, write=True) as service:
            name = service.call(RemoveCameraRequest(camera=name)).name
    if as_json:
        status.show_cameras_json(settings)
    else:
        terminal.show(terminal.line(f"Removed {name}. Its footage and events are kept."))


@app.command("test", context_settings=_takes_password)
def try_out(
    context: typer.Context,
    target: Annotated[str, Argument(metavar="NAME|URL", help="A camera, or an address to try.")],
    user: User = None,
    password: Password = None,
    transport: Transport = None,
    snapshot: Annotated[
        Path | None, Option(metavar="FILE", help="Save a JPEG or PNG with the layout and a grid drawn on it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Connect to a camera, and say what it sends or what is wrong."""
    from gatepost.cli.cameras import choices, findings

    _refuse_strays(context)
    settings = start()
    chosen = choices.Choices(user=user, password=choices.read_password(password), transport=transport)
    spellings = choices.read_target(target, chosen, settings.data)
    if not findings.report(spellings, WATCH_S, snapshot, settings.data, as_json=as_json):
        raise typer.Exit(FAILED)


@app.command()
def discover(
    seconds: Annotated[float, Option(min=0.1, max=60, metavar="S", help="How long to wait for replies.")] = 3,
    interface: Annotated[
        str | None, Option(metavar="IP", help="Search only the network of this address of this machine.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Look for ONVIF cameras on the local network."""
    from dataclasses import asdict

    from camera.sources import onvif
    from gatepost.cli.cameras import choices

    start()
    interface = onvif.EVERY_INTERFACE if interface is None else choices.read_interface(interface)
    found = onvif.discover(seconds, interface, onvif.MULTICAST)
    if as_json:
        terminal.show_json({"devices": [asdict(device) for device in found]})
        return
    for device in found:
        terminal.show(terminal.line("  ".join(filter(None, (device.url, device.name, device.model)))))
    terminal.show(
        "Add one with: gatepost camera add NAME URL --user U --password P"
        if found
        else "No camera answered. Turn ONVIF on in the camera's settings, or add it by its URL."
    )
