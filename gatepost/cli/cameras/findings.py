"""Tries a camera, and tells the owner what came of it."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from camera.live.config import CameraConfig
from camera.sources import SourceError
from camera.sources.certificates import PinStore
from camera.sources.sketch import sketch
from camera.sources.trial import Findings, Trial, try_camera
from camera.video import VideoError, find_videos
from gatepost.cli import terminal
from gatepost.errors import FAILED, CommandError

_CODEC_NAMES = {"h264": "H.264", "hevc": "H.265", "mjpeg": "JPEG", "rawvideo": "uncompressed"}
_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png")


def try_and_tell(spellings: Sequence[CameraConfig], data: Path) -> tuple[CameraConfig, bool]:
    """The set-up to store, and whether it works now. One that does not is only warned about."""
    camera = spellings[0]
    if camera.is_folder:
        found = _look_in(camera)
        _tell("Folder", found)
        return camera, not isinstance(found, SourceError)
    trial = try_camera(spellings, PinStore(data))
    for title, outcome in _outcomes(trial).items():
        _tell(title, outcome if isinstance(outcome, SourceError) else _describe(outcome))
    if isinstance(trial.main, SourceError) and len(spellings) > 1:
        terminal.warn("the password may or may not be percent-encoded; if it is refused later, set it again")
    if isinstance(trial.main, Findings) and camera.audio and trial.main.audio is None:
        terminal.warn("the camera sends no sound, so only video is recorded")
    return trial.camera, isinstance(trial.main, Findings)


def report(
    spellings: Sequence[CameraConfig],
    watch_s: float,
    snapshot: Path | None,
    data: Path,
    *,
    as_json: bool,
) -> bool:
    """Shows all that can be learnt about a camera, and returns whether it works."""
    if snapshot and spellings[0].is_folder:
        raise CommandError("--snapshot needs a live camera, not a folder")
    if snapshot and snapshot.suffix.lower() not in _PICTURE_SUFFIXES:
        raise CommandError(f"--snapshot: the name must end in one of {', '.join(_PICTURE_SUFFIXES)}")
    if spellings[0].is_folder:
        return _show(spellings[0], {"Folder": _look_in(spellings[0])}, as_json=as_json)
    with_sound = [camera.model_copy(update={"audio": True}) for camera in spellings]
    trial = try_camera(with_sound, PinStore(data, read_only=True), watch_s=watch_s)
    if snapshot and isinstance(trial.main, Findings):
        _save(trial.main, trial.camera, snapshot)
    return _show(trial.camera, dict(_outcomes(trial)), as_json=as_json)


def _show(camera: CameraConfig, outcomes: dict[str, Findings | SourceError | str], *, as_json: bool) -> bool:
    for title, outcome in outcomes.items():
        if isinstance(outcome, SourceError):
            terminal.complain(f"substream: {outcome}" if title == "Substream" else str(outcome))
        elif not as_json:
            words = outcome if isinstance(outcome, str) else _describe(outcome)
            terminal.show(terminal.line(f"{title}: {words}"))
    works = not any(isinstance(outcome, SourceError) for outcome in outcomes.values())
    if as_json:
        parts = {title.lower(): _as_json(outcome) for title, outcome in outcomes.items()}
        terminal.show_json({"ok": works, "url": camera.url} | parts)
    return works


def _outcomes(trial: Trial) -> dict[str, Findings | SourceError]:
    return {"Stream": trial.main} | ({"Substream": trial.substream} if trial.substream else {})


def _tell(title: str, outcome: str | SourceError) -> None:
    if isinstance(outcome, SourceError):
        terminal.warn(f"{outcome}. The {title.lower()} is stored all the same, and will be tried again.")
    else:
        terminal.note(f"{title}: {outcome}")


def _look_in(camera: CameraConfig) -> str | SourceError:
    try:
        count = len(find_videos(camera.folder))
    except VideoError as error:
        return SourceError("path", str(error))
    return f"{count} video{'' if count == 1 else 's'} in it now"


def _describe(found: Findings) -> str:
    parts = [
        _CODEC_NAMES.get(found.codec, found.codec),
        f"{found.width} x {found.height}",
        f"{found.fps:g} fps",
    ]
    if found.pixel_aspect != 1:
        parts.insert(2, f"shown as {round(found.width * found.pixel_aspect)} x {found.height}")
    if found.keyframe_interval_s is not None:
        parts.append(f"a keyframe every {found.keyframe_interval_s:g} s")
    if found.audio:
        parts.append(f"sound ({found.audio})")
    return ", ".join(parts)


def _as_json(outcome: Findings | SourceError | str) -> dict[str, object]:
    if isinstance(outcome, SourceError):
        return {"fault": outcome.kind, "message": str(outcome)}
    if isinstance(outcome, str):
        return {"message": outcome}
    return {
        field.name: getattr(outcome, field.name)
        for field in fields(outcome)
        if field.name not in ("frame", "pixel_aspect")
    }


def _save(found: Findings, camera: CameraConfig, target: Path) -> None:
    if found.frame is None:
        raise CommandError("no whole picture came in time for a snapshot; try again", FAILED)
    try:
        sketch(found.frame, camera.layout).save(target, quality=90)
    except OSError as error:
        raise CommandError(f"cannot write {target}: {error.strerror or error}") from error
    terminal.note(f"Saved {target}")
