"""The `camera` commands. A running `serve` follows what they write to `cameras.json`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from gatepost.cli import terminal
from gatepost.cli.common import Json, LayoutPart, call, start
from gatepost.errors import FAILED, CommandError

Name = Annotated[str, Argument(metavar="NAME", help="The camera's name.")]
User = Annotated[str | None, Option(metavar="U", help="The user to log in as.")]
Password = Annotated[str | None, Option(metavar="P", help="The password, or - to be asked for it.")]
Substream = Annotated[str | None, Option(metavar="URL", help="A smaller stream to analyse; '' for none.")]
Record = Annotated[
    Literal["continuous", "events"] | None, Option(help="Keep all footage (the default), or only events.")
]
Transport = Annotated[Literal["tcp", "udp"] | None, Option(help="The RTSP transport; tcp by default.")]
Audio = Annotated[bool | None, Option("--audio/--no-audio", help="Record sound too; off by default.")]
MaskRecording = Annotated[
    bool | None,
    Option("--mask-recording/--no-mask-recording", help="Re-encode, so that privacy masks cover recordings."),
]

TEST_DURATION_S = 25.0

app = typer.Typer(help="Add, test, change and rename cameras.", rich_markup_mode=None)
# Typer would quote a stray argument, and it is likely to be the rest of a password with a space in it.
_TAKES_PASSWORD = {"allow_extra_args": True, "ignore_unknown_options": True}

Camera = Annotated[str, Argument(metavar="CAMERA", help="The camera's name.")]
ShapeName = Annotated[str, Argument(metavar="NAME", help="What to call it.")]
Points = Annotated[
    list[str], Argument(metavar="X,Y...", help="Points from 0,0 (top left) to 1,1 (bottom right).")
]

_AREA_HELP = "Give the corners of its outline in order, or two opposite corners of a rectangle."
_LINE_HELP = "Give its start and its end. Walking from one to the other, 'in' is to the right."


def _refuse_extra_arguments(context: typer.Context) -> None:
    if context.args:
        raise CommandError(
            "there is an unknown option or an extra argument; put quotes around a name, URL or password "
            f"that has a space, or see: {context.command_path} --help"
        )


@app.command(context_settings=_TAKES_PASSWORD)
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
    """Test a camera, and add it."""
    from agent.cameras.service import CameraUpdate, validate_new_name
    from camera.config import CameraConfig, CameraRegistry
    from gatepost.cli import camera_setup

    _refuse_extra_arguments(context)
    settings = start()
    registry, name = CameraRegistry(settings.data), validate_new_name(name)
    password = camera_setup.read_password(password)
    update = CameraUpdate(url, user, password, substream, record, audio, transport, mask_recording)
    candidates = update.applied_to(CameraConfig(name=name, url=""), settings.data)
    registry.check_unused(name)
    camera, works = camera_setup.probe_before_saving(candidates, settings.data)
    registry.add(camera)
    if as_json:
        camera_setup.show_cameras_json(settings, just_tested={camera.key: works})
    else:
        terminal.show_line(f"Added {name}. `gatepost serve` watches it, with no restart needed.")


@app.command("set", context_settings=_TAKES_PASSWORD)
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
    from agent.cameras.service import CameraUpdate, validate_new_name
    from camera.config import CameraRegistry
    from gatepost.cli import camera_setup

    _refuse_extra_arguments(context)
    settings = start()
    registry = CameraRegistry(settings.data)
    password = camera_setup.read_password(password)
    update = CameraUpdate(url, user, password, substream, record, audio, transport, mask_recording)
    before = registry.get(validate_new_name(name))
    if update == CameraUpdate():
        raise CommandError(f"say what to change; see: {context.command_path} --help")
    candidates = update.applied_to(before, settings.data)
    after = (
        camera_setup.probe_before_saving(candidates, settings.data)[0]
        if update.changes_connection
        else candidates[0]
    )
    registry.apply_changes(before, after)
    if as_json:
        camera_setup.show_cameras_json(settings)
    else:
        terminal.show_line(f"Changed {before.name}.")


@app.command("list")
def list_cameras(as_json: Json = False) -> None:
    """List the cameras, and how each is doing."""
    from gatepost.cli import camera_setup

    (camera_setup.show_cameras_json if as_json else camera_setup.show_cameras)(start())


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
    from agent.cameras.service import validate_new_name
    from gatepost.cli import camera_setup
    from gatepost.rpc.messages import RenameCameraRequest

    settings = start()
    old, new = validate_new_name(old), validate_new_name(new)
    new = call(RenameCameraRequest(camera=old, name=new, merge=merge), settings).name
    if as_json:
        camera_setup.show_cameras_json(settings)
    else:
        terminal.show_line(f"Merged {old} into {new}." if merge else f"Renamed {old} to {new}.")


@app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Stop watching a camera, or stop expecting files from one. Its footage and events are kept."""
    from agent.cameras.service import validate_new_name
    from agent.errors import StoreError
    from camera.config import CameraRegistry
    from gatepost.cli import camera_setup
    from gatepost.rpc.messages import RecordCameraRemovalRequest, RemoveCameraRequest

    settings = start()
    registry, name = CameraRegistry(settings.data), validate_new_name(name)
    if registry.find(name):
        # The file comes first, so that recording stops even while the database is busy or damaged.
        name = registry.remove(name).name
        try:
            call(RecordCameraRemovalRequest(name=name), settings)
        except (StoreError, CommandError) as error:
            terminal.warn(f"answers may list {name} as a gap until `gatepost serve` next runs: {error}")
    else:
        name = call(RemoveCameraRequest(camera=name), settings).name
    if as_json:
        camera_setup.show_cameras_json(settings)
    else:
        terminal.show_line(f"Removed {name}. Its footage and events are kept.")


@app.command("test", context_settings=_TAKES_PASSWORD)
def test_camera(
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
    from agent.cameras.service import CameraUpdate
    from gatepost.cli import camera_setup

    _refuse_extra_arguments(context)
    settings = start()
    update = CameraUpdate(user=user, password=camera_setup.read_password(password), transport=transport)
    candidates = camera_setup.read_target(target, update, settings.data)
    if not camera_setup.show_probe(candidates, TEST_DURATION_S, snapshot, settings.data, as_json=as_json):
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
    from camera.sources import onvif
    from gatepost.cli import camera_setup

    start()
    interface = onvif.EVERY_INTERFACE if interface is None else camera_setup.read_interface(interface)
    found = onvif.discover(seconds, interface, onvif.MULTICAST)
    if as_json:
        terminal.show_json({"devices": found})
        return
    for device in found:
        terminal.show_line("  ".join(filter(None, (device.url, device.name, device.model))))
    terminal.show(
        "Add one with: gatepost camera add NAME URL --user U --password P"
        if found
        else "No camera answered. Turn ONVIF on in the camera's settings, or add it by its URL."
    )


@app.command()
def trust(
    name: Name,
    fingerprint: Annotated[
        str | None, Option(metavar="SHA256", help="Accept only this certificate, without asking.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Accept the new certificate without asking.")] = False,
    as_json: Json = False,
) -> None:
    """Accept a camera's new TLS certificate."""
    from agent.cameras.service import CertificateService, validate_new_name
    from camera.config import CameraRegistry

    data = start().data
    camera, service = CameraRegistry(data).get(validate_new_name(name)), CertificateService(data)
    failures = service.refresh(camera)
    pinned = service.pinned(camera).certificates
    offered = [each.new_fingerprint for each in pinned if each.new_fingerprint]
    if failures and not offered and len(failures) == len(pinned):
        raise CommandError(failures[0], FAILED)
    show = terminal.note if as_json else terminal.show_text
    for failure in failures:
        terminal.warn(failure)
    for each in pinned:
        show(f"{each.address}, SHA-256 fingerprint")
        show(f"  Trusted: {each.fingerprint}")
        if each.new_fingerprint:
            show(f"  New:     {each.new_fingerprint}")
    if offered and fingerprint is None and not yes:
        _confirm_trust()
    for accepted in offered if fingerprint is None else [fingerprint]:
        service.trust(camera, accepted)
    if offered:
        show(f"Accepted. `gatepost serve` connects to {camera.name} again, with no restart needed.")
    elif pinned:
        show(f"The certificate of {camera.name} has not changed.")
    else:
        show(f"{camera.name} has no pinned certificate. One is pinned at its first encrypted connection.")
    if as_json:
        terminal.show_json(service.pinned(camera))


def _confirm_trust() -> None:
    terminal.note(
        "Accept it only if you reset, updated or replaced the camera. "
        "Otherwise another device may be posing as the camera, to get its password."
    )
    if not sys.stdin.isatty():
        raise CommandError("Nothing was accepted. Add --yes to accept it.")
    if not typer.confirm("Accept the new certificate?", default=False, err=True):
        raise typer.Exit(FAILED)


def _layout_group(part: LayoutPart, noun: str, purpose: str) -> typer.Typer:
    group = typer.Typer(help=purpose, rich_markup_mode=None)

    # Without this, a negative coordinate would be reported as an unknown option.
    @group.command(
        help=f"Add one {noun}. {_LINE_HELP if part == 'lines' else _AREA_HELP}",
        context_settings={"ignore_unknown_options": True},
    )
    def add(camera: Camera, name: ShapeName, points: Points, as_json: Json = False) -> None:
        from gatepost.cli.camera_setup import LayoutEditor

        editor = LayoutEditor(start().data, camera, part, noun)
        editor.add(name, points)
        editor.show(as_json=as_json)

    @group.command("list", help=f"List a camera's {noun}s.")
    def list_shapes(camera: Camera, as_json: Json = False) -> None:
        from gatepost.cli.camera_setup import LayoutEditor

        LayoutEditor(start().data, camera, part, noun).show(as_json=as_json)

    @group.command(help=f"Remove one {noun}.")
    def remove(camera: Camera, name: ShapeName, as_json: Json = False) -> None:
        from gatepost.cli.camera_setup import LayoutEditor

        editor = LayoutEditor(start().data, camera, part, noun)
        editor.remove(name)
        editor.show(as_json=as_json)

    return group


app.add_typer(
    _layout_group("zones", "zone", "Named areas. Tracks record entering them, and how long they stay."),
    name="zone",
)
app.add_typer(
    _layout_group("lines", "line", "Counting lines. Tracks record crossing them, and in which direction."),
    name="line",
)
app.add_typer(_layout_group("ignore", "ignore mask", "Areas in which nothing is tracked."), name="ignore")
app.add_typer(
    _layout_group("privacy", "privacy mask", "Areas that are blacked out of every picture."), name="privacy"
)
