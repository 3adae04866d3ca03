"""Works out when a recording began, from its path, its container and its modification time."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from pathlib import Path, PurePath
from typing import Literal

from camera.errors import VideoError
from camera.video.container import open_video
from camera.video.file import scan_packets
from camera.video.path_times import EARLIEST_DAY, DateOrder, PathTime, read_path_time

_LATEST_YEAR = 2099
# Two clocks that are set to different zones differ by no more than this.
_ZONES_APART = timedelta(hours=26)
# A recorder closes a file within this long of its last frame.
_CLOSING = timedelta(minutes=2)


@dataclass(frozen=True, slots=True)
class StartTime:
    at: datetime
    """In UTC."""
    source: Literal["metadata", "name", "date", "modified"]
    """With "date", the path gives the day or the hour, and nothing gives the exact time."""


@dataclass(frozen=True, slots=True)
class StartHints:
    """What the owner, or the other files of an import, say about reading one file's path."""

    date_order: DateOrder | None = None
    is_order_given: bool = False
    is_counter: bool = False
    """The file's name is one of a run of serial numbers."""
    local_tag_example: Path | None = None
    """A file of the same camera with a time in its name, which shows the zone of its creation tag."""


@dataclass(frozen=True, slots=True)
class _Tag:
    at: datetime
    has_own_zone: bool
    """False for a tag that claims UTC, as cameras that store their local time also do."""


def find_start(
    path: Path, zone: tzinfo, hints: StartHints | None = None, original: PurePath | None = None
) -> StartTime:
    """Returns when a recording began. Raises `VideoError` if its date is ambiguous.

    `zone` is the site's time zone. `original` is the path that the file had before it was uploaded.
    """
    hints = hints or StartHints()
    tag = _read_tag(path, zone)
    if tag and tag.has_own_zone:
        return StartTime(tag.at, "metadata")
    named = read_path_time(original or path.absolute(), hints.is_counter)
    modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    is_exact = bool(named and named.clock and named.clock.precision_s <= 60)
    if tag and not (named and is_exact and not named.is_folder_time):
        return StartTime(_tag_in_its_zone(path, tag, modified, zone, hints), "metadata")
    if named is None:
        return _by_modified(path, modified)
    days = _possible_days(named, original or path.absolute(), hints, tag, modified)
    if named.clock is None or not is_exact:
        is_of_footage = named.depth == 0 or _is_only_date(original or path.absolute(), named)
        return (
            _within_day(path, named, days, modified, zone) if is_of_footage else _by_modified(path, modified)
        )
    if len(days) > 1:
        raise _ambiguous(path, named, days)
    wall = datetime.combine(days[0], named.clock.at)
    at = _in_zone(path, wall, named.clock.zone or zone, modified, tag)
    if named.is_usually_utc and not named.clock.zone and not _was_closed_after(path, at, modified):
        at = wall.replace(tzinfo=UTC)
    if named.is_folder_time and hints.is_counter:
        return StartTime(at, "date")
    return _name_or_tag(at, named.clock.precision_s, tag, zone)


def _in_zone(path: Path, wall: datetime, zone: tzinfo, modified: datetime, tag: _Tag | None) -> datetime:
    """Converts a local time to UTC.

    In the hour that repeats when summer time ends, it takes the first unless the file shows the second.
    """
    first, second = (wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    if second > first:
        for written in (tag.at, modified) if tag else (modified,):
            if fitting := [at for at in (first, second) if _was_closed_after(path, at, written)]:
                return fitting[0]
    return first


def _name_or_tag(named_at: datetime, precision_s: int, tag: _Tag | None, zone: tzinfo) -> StartTime:
    """Chooses between the time in the name and the tag.

    A tag that disagrees is usually in the wrong zone, or is the time of ending or exporting.
    """
    if tag is None:
        return StartTime(named_at, "name")
    for tagged_at in (tag.at, _as_local(tag.at, zone)):
        if timedelta() <= tagged_at - named_at < timedelta(seconds=precision_s):
            return StartTime(tagged_at, "metadata")
    # A name much later than the tag gives the time when the file was copied.
    return StartTime(tag.at, "metadata") if named_at - tag.at > _ZONES_APART else StartTime(named_at, "name")


def _tag_in_its_zone(path: Path, tag: _Tag, modified: datetime, zone: tzinfo, hints: StartHints) -> datetime:
    local = _as_local(tag.at, zone)
    if local != tag.at and (_was_closed_after(path, local, modified) or _has_local_tag(hints, zone)):
        return local
    return tag.at


def _has_local_tag(hints: StartHints, zone: tzinfo) -> bool:
    if (example := hints.local_tag_example) is None:
        return False
    try:
        tag, start = _read_tag(example, zone), find_start(example, zone)
    except VideoError:
        return False  # Its own import reports what is wrong with it.
    return tag is not None and abs(_as_local(tag.at, zone) - start.at) < _CLOSING


def _possible_days(
    named: PathTime, path: PurePath, hints: StartHints, tag: _Tag | None, modified: datetime
) -> list[date]:
    """Narrows the readings of a date by each kind of evidence in turn, the strongest first."""
    days = sorted(set(named.days.values()))
    hinted = [day for order, day in named.days.items() if order == hints.date_order]
    above = "/".join(path.parts[: -named.depth - 1])
    for supported in (
        hinted if hints.is_order_given and not named.default_order else [],
        [day for day in days if tag and abs(day - tag.at.date()).days <= 1],
        [day for day in days if re.search(rf"(?<!\d)(20)?{day:%y}[-_./]?{day:%m}(\d\d)?(?!\d)", above)],
        hinted,
        [day for order, day in named.days.items() if order == named.default_order and day <= _tomorrow()],
        [day for day in days if abs(day - modified.date()).days <= 1],
        [day for day in days if day <= min(modified.date() + timedelta(days=1), _tomorrow())],
    ):
        if narrowed := [day for day in days if day in supported]:
            days = narrowed
    return days


def _within_day(path: Path, named: PathTime, days: list[date], modified: datetime, zone: tzinfo) -> StartTime:
    """Returns the start for a path with only a day or an hour. A later modification time is a copy's."""
    if modified.date() <= days[0] + timedelta(days=1):
        return _by_modified(path, modified)
    if len(days) > 1:
        raise _ambiguous(path, named, days)
    at = datetime.combine(days[0], named.clock.at if named.clock else time(), zone)
    return StartTime(at.astimezone(UTC), "date")


def _is_only_date(path: PurePath, named: PathTime) -> bool:
    """Whether a folder's name is only a date. The date of "backup 2025-06-07" is not its footage's."""
    name = path.parts[-named.depth - 1]
    return not re.search(r"[^\W\d_]{3}", name.replace(named.date_text, ""))


def _ambiguous(path: Path, named: PathTime, days: list[date]) -> VideoError:
    readings = " or ".join(f"{day.day} {day:%B %Y}" for day in days)
    orders = " or ".join(order for order, day in named.days.items() if day in days)
    return VideoError.about(
        path,
        f"its date, {named.date_text}, is ambiguous: it could be {readings}, and nothing shows whether the "
        f"day or the month comes first. Choose the date order (--date-order {orders}), give --start, "
        f"or write the date year first, as in {days[0]}",
    )


def _read_tag(path: Path, zone: tzinfo) -> _Tag | None:
    with open_video(path) as source:
        tags = {**source.stream.metadata, **source.container.metadata}
        recorder_time = source.recorder_time
    if recorder_time and _is_plausible(recorder_time):
        return _Tag(recorder_time.replace(tzinfo=zone).astimezone(UTC), has_own_zone=True)
    # Apple's own tag survives an export, which overwrites the common one.
    for name in ("com.apple.quicktime.creationdate", "creation_time"):
        try:
            at = datetime.fromisoformat(tags.get(name, "").strip())
        except ValueError:
            continue
        if _is_plausible(at):
            # AVI's tag has no zone, and holds the camera's local time.
            has_own_zone = name != "creation_time" or at.tzinfo is None
            return _Tag(at.replace(tzinfo=at.tzinfo or zone).astimezone(UTC), has_own_zone)
    return None


def _is_plausible(at: datetime) -> bool:
    return at.date() >= EARLIEST_DAY and at.year <= _LATEST_YEAR


def _as_local(at: datetime, zone: tzinfo) -> datetime:
    return at.replace(tzinfo=zone).astimezone(UTC)


def _by_modified(path: Path, modified: datetime) -> StartTime:
    return StartTime(modified - timedelta(seconds=scan_packets(path).seconds), "modified")


def _was_closed_after(path: Path, start: datetime, modified: datetime) -> bool:
    """Whether a time of writing, such as the modification time, fits a recording that began at `start`."""
    return start - _CLOSING <= modified <= start + timedelta(seconds=scan_packets(path).seconds) + _CLOSING


def _tomorrow() -> date:
    return datetime.now(UTC).date() + timedelta(days=1)
