"""Guesses each file's camera and date format from the paths in its import."""

import filecmp
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from pathlib import Path, PurePath

from agent.validation import MAX_CAMERA_NAME_CHARS
from camera.names import fold, is_blank, is_plain_text
from camera.video import StartHints
from camera.video.file import SUBSTREAM_WORD, may_be_video
from camera.video.path_times import MAX_FOLDERS, DateOrder, PathTime, read_path_time

log = logging.getLogger(__name__)

FALLBACK_NAME = "imported"

# Words for the kind of recording. They are dropped from either end of a name.
_RECORDING_WORD = r"""(?: (?:md|io|pir|hd|ai|sd|video|motion)alarm | alarmrecord | motion(?:detect(?:ed|ion))?
    | rec(?:ord(?:ing|ed)?)?s? | rec[ms]\d\w | videos? | vid | clips? | events? | scheduled? | export(?:ed|s)?
    | part | seg(?:ment)? | chunk | playback | continuous | ringvideo | (?:main|sub)stream ) \d*"""
# Generic words in devices' paths. One is not a name, but may be part of one, as in "Main Gate".
_DEVICE_WORD = r"""(?: img | imag | image | mov | movie | mvi | dsc[fn]? | pict | pxl | mah | g[hx] | gopr
    | hiv | dcim | \d{3}[a-z_]{1,5} | \w{0,2}\d\dm\d\ds | media | file | data(?:dir)? | mp4 | avi | dav
    | h26[45] | idea | tp | stream | mp4record | (?:ipc|my|cloud|sd)(?:record|video)s? | alarm | alert
    | manual | normal | regular | timer | timing | main | sub | extra | high | low | dst | utc | am | pm | ro
    | emr | emergency | lock(?:ed)? | cont | evt | person | people | human | vehicle | pet | animal | sound
    | detect(?:ion)? | with | target | nvr | dvr | xvr | hcvr | ipc | ipcam(?:era)? | sd | sdcard | tf
    | mmcblk\w* | private | avchd | bdmv | mijia | xiaomi | blink | blackvue | cardv | teslacam
    | (?:saved|recent|sentry)clips | rotating | copy | of ) \d*"""
_CHANNEL = re.compile(r"(?:ch|chn|channel|cam|camera|ipc|d)[-_ ]?(\d{1,3})", re.IGNORECASE)
_IS_RECORDING_WORD = re.compile(_RECORDING_WORD, re.IGNORECASE | re.VERBOSE).fullmatch
_IS_DEVICE_WORD = re.compile(
    rf"{_RECORDING_WORD} | {_DEVICE_WORD} | (?:ch|channel|cam|camera)0*", re.IGNORECASE | re.VERBOSE
).fullmatch
_IS_SERIAL = re.compile(
    r"\d{4,}[a-z]{0,2}(?<![0-9]p) | (?=.*\d.*\d)[0-9a-f]{6,} | (?=(?:.*\d){5})[0-9a-z]{10,}",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
).fullmatch
# A suffix that names the stream. With a capital, the word may be part of a name: "Gate Main".
_STREAM_AT_END = re.compile(
    rf"[-_.\ ]+ (?: main \d? | {SUBSTREAM_WORD} | (?i: (?:main|sub) [-_\ ]? stream ) ) [-_.\ ]* $", re.VERBOSE
)
_WORD = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}|[^-_.,+~@#\s]+")
_NOISE = re.compile(r"\[[^\]]{0,12}\]|\(\d+\)|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# A prefix of the time: the kind of recording, as in A250607, or the day of the week.
_BEFORE_TIME = re.compile(
    r"(?<![^\W_])(?:[A-Z]{1,2}|(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?[-_, ]+)$"
)
_COUNTER = re.compile(r"(?:[-_ ]0\d\d|(?<=[a-zA-Z])\d{4,})$")
# The folder and file names that the DCF standard allows under DCIM.
_DCF_NAME = re.compile(r"\d{3}[0-9A-Z_]{5}|[0-9A-Z_]{4}\d{4}")
_EDGES = "-_.,+~@# "
_MIN_SERIAL_CHARS = 10
# More serial numbers than this under one name belong to recordings, not to cameras.
_MAX_DEVICES = 16

# This many dates that are days apart when read one way, and months apart the other way, show the order.
_DATES_FOR_A_RUN = 3
_MAX_NAMES_BESIDE = 1000

Times = Mapping[PurePath, PathTime | None]


@dataclass(frozen=True, slots=True)
class _Guess:
    """What one path says about its camera."""

    name: str
    folder: str | None
    """The nearest named folder above the part of the path that gave the name."""
    device: str
    """A serial number or a channel in a folder's name, which distinguishes cameras with the same name."""
    serial: str
    """A serial number before the time in the file's name."""
    lens: str
    """A number or a letter in the file's name, which may be a channel or only a counter."""
    start: datetime | None


def _name_cameras(
    times: Mapping[PurePath, PathTime | None], copies: Collection[PurePath] = ()
) -> dict[PurePath, str]:
    """Guesses each file's camera: its name without times, serial numbers and generic words, or its folder's.

    Files that would share a name get different names if two cameras made them. One camera does not start two
    files at the same time, unless one of them is among the `copies`.
    """
    groups: defaultdict[str, dict[PurePath, _Guess]] = defaultdict(dict)
    for path, found in times.items():
        guess = _guess(path, found)
        groups[fold(guess.name)][path] = replace(guess, start=None) if path in copies else guess
    names_in: defaultdict[str | None, set[str]] = defaultdict(set)
    for name, group in groups.items():
        for guess in group.values():
            names_in[guess.folder].add(name)
    names = {}
    for group in groups.values():
        guesses = group.values()
        is_channel = bool(_CHANNEL.search(next(iter(guesses)).name))
        by_folder = _are_simultaneous((each.start, each.folder) for each in guesses) or (
            is_channel and len({each.folder for each in guesses}) > 1
        )
        by_device = 1 < len({each.device for each in guesses} - {""}) <= _MAX_DEVICES
        serials = Counter(each.serial for each in guesses if each.serial)
        by_serial = sum(count > 1 for count in serials.values()) > 1
        by_lens = _are_simultaneous(
            (each.start and (each.start, each.folder), each.lens) for each in guesses if each.lens
        )
        for path, guess in group.items():
            marks = ((guess.device, by_device), (guess.serial, by_serial), (guess.lens, by_lens))
            parts = [guess.name, *(mark for mark, is_needed in marks if is_needed)]
            if by_folder and guess.folder:
                is_alone = len(names_in[guess.folder]) == 1
                parts[:1] = [guess.folder] if is_alone else [guess.folder, guess.name]
            names[path] = " ".join(filter(None, parts))[:MAX_CAMERA_NAME_CHARS].strip()
    return names


def _are_simultaneous(marks: Iterable[tuple[object, str | None]]) -> bool:
    """Returns whether two different marks occur at the same known time."""
    first: dict[object, str | None] = {}
    return any(when is not None and first.setdefault(when, mark) != mark for when, mark in marks)


def _guess(path: PurePath, found: PathTime | None) -> _Guess:
    own, lens = _in_file_name(path.stem, found.span if found else None)
    if "DCIM" in path.parts and _DCF_NAME.fullmatch(path.stem):
        own = ""
    serial = _serial_in(path.stem[: found.span[0]]) if found and found.span else ""
    folders = list(_folder_names(path))
    named = [(index, name) for index, (name, _) in enumerate(folders) if name]
    if own:
        named.insert(0, (-1, own))
    device = next((mark for _, mark in folders[: named[0][0] + 1 if named else None] if mark), "")
    guess = _Guess(named[0][1] if named else FALLBACK_NAME, None, device, serial, lens, None)
    if len(named) > 1:
        guess = replace(guess, folder=named[1][1])
    if found and found.clock and found.clock.precision_s <= 60:
        guess = replace(guess, start=datetime.combine(min(found.days.values()), found.clock.at))
    return guess


def _in_file_name(stem: str, time_span: tuple[int, int] | None) -> tuple[str, str]:
    """Returns the camera's name, which may be empty, and the number or letter of its lens."""
    if time_span is None:
        return _name_in(stem if _CHANNEL.fullmatch(stem) else _COUNTER.sub("", stem)), ""
    before, after = stem[: time_span[0]], _NOISE.sub(" ", stem[time_span[1] :])
    before = _BEFORE_TIME.sub("", before)
    if end := read_path_time(PurePath(f"{after}.x")):
        after = after[end.span[1] :] if end.span else after
    channel = re.search(r"(?<![^-_ ])\d{1,3}(?=[-_ ]+(?:[A-Z][-_ ]+)?$)", before)
    side = re.search(r"(?<![a-zA-Z])[NEPM]?([FRIB])[LS]?$", after)
    lens = channel[0] if channel else side[1] if side else ""
    words = _WORD.sub(lambda word: "" if _is_code(word[0]) else word[0], _printable(after))
    name = _name_in(re.sub(r"[-_]00[-_]*$", "", before))
    if re.fullmatch(r"[\d_ -]*[A-Z]?", name):
        name = ""
    return " ".join(filter(None, [name, _name_in(words)])), lens


def _is_code(word: str) -> bool:
    """Returns whether a word after the time is a counter, a time zone, an id or a flag."""
    is_code = re.search(r"\d|^[A-Z]{3,4}$|^[A-F]+$|^[a-zA-Z]{1,2}$", word)
    return not _CHANNEL.fullmatch(word) and bool(is_code or _is_generic(word))


def _folder_names(path: PurePath) -> Iterator[tuple[str, str]]:
    """Yields each folder's camera name and device id, the nearest folder first. Either may be empty."""
    for folder in path.parents[: MAX_FOLDERS + 2]:
        text = folder.name
        dated = read_path_time(PurePath(f"{text}.x"))
        if dated and dated.span:
            name, _ = _in_file_name(text, dated.span)
            yield ("" if re.fullmatch(r"\d*[a-zA-Z]{0,2}", name) else name), ""
            continue
        is_month = folder.parent.name.isdigit() and read_path_time(
            PurePath(folder.parent.name, text, "01", "video")
        )
        if (folder.parent.name == "DCIM" and _DCF_NAME.fullmatch(text)) or is_month:
            yield "", ""
        else:
            yield _name_in(text), text if re.fullmatch(r"0[0-3]\d", text) else _serial_in(text)


def _serial_in(text: str) -> str:
    words = (word for word in _WORD.findall(text) if len(word) >= _MIN_SERIAL_CHARS and not word.isdigit())
    return next(filter(_IS_SERIAL, words), "")


def _name_in(text: str) -> str:
    """Returns the text without serial numbers, or an empty string if the rest is not a name."""
    text = _STREAM_AT_END.sub("", _NOISE.sub(" ", _printable(text)))
    words = list(_WORD.finditer(text))
    if all(_is_generic(word[0]) for word in words):
        channel = _CHANNEL.fullmatch(text.strip(_EDGES))
        return channel[0] if channel and int(channel[1]) else ""
    while _IS_RECORDING_WORD(words[0][0]):
        del words[0]
    while _IS_RECORDING_WORD(words[-1][0]) or words[-1][0] in ("main", "sub"):
        del words[-1]
    text = text[words[0].start() : words[-1].end()]
    pieces = _WORD.sub(lambda word: "\0" if _IS_SERIAL(word[0]) else word[0], text).split("\0")
    return " ".join(filter(None, (piece.strip(_EDGES) for piece in pieces)))


def _is_generic(word: str) -> bool:
    is_address = word.count(".") == 3
    has_meaning = is_address or any(each.isalpha() or unicodedata.category(each) == "So" for each in word)
    return not has_meaning or is_blank(word) or bool(_IS_DEVICE_WORD(word) or _IS_SERIAL(word))


def _printable(text: str) -> str:
    return "".join(each if is_plain_text(each) else " " for each in text)


@dataclass(frozen=True, slots=True)
class PathHints:
    """What the paths of an import suggest about one of its files."""

    camera: str
    """The camera's name, used if the owner gives none."""
    start: StartHints


def hints_on_disk(files: Sequence[Path], date_order: DateOrder | None = None) -> dict[PurePath, PathHints]:
    """Finds hints from the files and those beside them, so one file gets the same hints as its folder."""
    files = [file.absolute() for file in files]
    folders = dict.fromkeys(file.parent for file in files)
    beside = [path for folder in folders for path in _entries(folder) if may_be_video(path.name)]
    dated_folders = {
        file.parents[found.depth]
        for file in files
        if (found := read_path_time(file)) and found.depth and len(found.days) > 1
    }
    other_days = [path / "video" for folder in dated_folders for path in _entries(folder)]
    return find_hints(files, beside, other_days, date_order, on_disk=True)


def find_hints(
    files: Sequence[PurePath],
    beside: Iterable[PurePath] = (),
    dates_only: Iterable[PurePath] = (),
    date_order: DateOrder | None = None,
    *,
    on_disk: bool = False,
) -> dict[PurePath, PathHints]:
    """Finds hints for each of `files`. Paths in `beside` are evidence too, and `dates_only` for dates."""
    paths = dict.fromkeys([*files, *beside])
    counters = _counters(paths)
    times = {path: read_path_time(path, path in counters) for path in paths}
    cameras = _name_cameras(times, _copies(times) if on_disk else ())
    orders = _date_orders({**{path: read_path_time(path) for path in dates_only}, **times})
    timed = {
        (path.parent, path.suffix): Path(path)
        for path, found in times.items()
        if on_disk and found and found.clock and found.depth == 0
    }
    hints = {}
    for path in files:
        found = times[path]
        order = None
        if found:
            order = orders.get((_date_folder(path, found), found.spelling)) or orders.get(
                (None, found.spelling)
            )
        example = timed.get((path.parent, path.suffix))
        if example and cameras[example] != cameras[path]:
            example = None
        start = StartHints(date_order or order, date_order is not None, path in counters, example)
        hints[path] = PathHints(cameras[path], start)
    return hints


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(islice(folder.iterdir(), _MAX_NAMES_BESIDE))
    except OSError as error:
        log.debug("Cannot list %s: %s", folder, error.strerror)
        return []


def _copies(times: Times) -> set[PurePath]:
    """Returns the files that have the same dated name and content as one in another folder."""
    first: dict[str, PurePath] = {}
    copies = set()
    for path, found in times.items():
        if found and found.depth == 0 and (original := first.setdefault(path.name, path)) != path:
            try:
                if filecmp.cmp(original, path, shallow=False):
                    copies.add(path)
            except OSError as error:
                log.debug("Cannot compare %s with %s: %s", path, original, error.strerror)
    return copies


def _counters(paths: Iterable[PurePath]) -> set[PurePath]:
    """Returns the files named by consecutive numbers that are not times. No recorder starts one a second."""
    numbered = {
        (path.parent, int(path.stem)): path
        for path in paths
        if path.stem.isascii() and path.stem.isdigit() and len(path.stem) in (1, 3, 5, 6)
    }
    return {
        path
        for (folder, number), path in numbered.items()
        if (folder, number - 1) in numbered or (folder, number + 1) in numbered
    }


def _date_folder(path: PurePath, found: PathTime) -> PurePath:
    """Returns the folder that contains the file or folder whose name has the date."""
    return path.parents[min(found.depth, len(path.parents) - 1)]


def _date_orders(times: Times) -> dict[tuple[PurePath | None, str], DateOrder | None]:
    """Returns the date order by folder and date format. The folder None stands for the whole import."""
    groups: defaultdict[tuple[PurePath | None, str], dict[str, PathTime]] = defaultdict(dict)
    for path, found in times.items():
        if found:
            for folder in (_date_folder(path, found), None):
                groups[folder, found.spelling][found.date_text] = found
    return {key: _date_order(list(dates.values())) for key, dates in groups.items()}


def _date_order(dates: Sequence[PathTime]) -> DateOrder | None:
    """Returns the one order that fits all of these dates, if there is exactly one."""
    orders = [order for order in dates[0].days if all(order in each.days for each in dates)]
    if len(orders) > 1 and len(dates) >= _DATES_FOR_A_RUN:
        days = {order: [each.days[order] for each in dates] for order in orders}
        orders = [order for order in orders if (max(days[order]) - min(days[order])).days < 31]
    return orders[0] if len(orders) == 1 else None
