"""What the files of one import show about each other: their cameras, and how their dates are written."""

import filecmp
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath

from agent.imports.naming import name_cameras
from camera.video import StartHints
from camera.video.finding import may_be_video
from camera.video.path_times import DateOrder, PathTime, read_path_time

log = logging.getLogger(__name__)

# This many dates that are days apart when read one way, and months apart the other way, show the order.
_DATES_FOR_A_RUN = 3
_MAX_NAMES_BESIDE = 1000

Times = Mapping[PurePath, PathTime | None]


@dataclass(frozen=True, slots=True)
class Hints:
    camera: str
    """For a file whose owner names none."""
    start: StartHints


def hints_on_disk(files: Sequence[Path], date_order: DateOrder | None = None) -> dict[PurePath, Hints]:
    """Also looks at the names beside each file, so that one file is read as it would be with its folder."""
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
) -> dict[PurePath, Hints]:
    """Hints for each of `files`. Those `beside` them are evidence too, and `dates_only` for dates alone."""
    paths = dict.fromkeys([*files, *beside])
    counters = _counters(paths)
    times = {path: read_path_time(path, path in counters) for path in paths}
    cameras = name_cameras(times, _copies(times) if on_disk else ())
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
            order = orders.get((_home(path, found), found.spelling)) or orders.get((None, found.spelling))
        example = timed.get((path.parent, path.suffix))
        if example and cameras[example] != cameras[path]:
            example = None
        start = StartHints(date_order or order, date_order is not None, path in counters, example)
        hints[path] = Hints(cameras[path], start)
    return hints


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(islice(folder.iterdir(), _MAX_NAMES_BESIDE))
    except OSError as error:
        log.debug("Cannot list %s: %s", folder, error.strerror)
        return []


def _copies(times: Times) -> set[PurePath]:
    """Files with the same dated name and the same content as one in another folder."""
    first: dict[str, PurePath] = {}
    copies = set()
    for path, found in times.items():
        if found and found.depth == 0 and (twin := first.setdefault(path.name, path)) != path:
            try:
                if filecmp.cmp(twin, path, shallow=False):
                    copies.add(path)
            except OSError as error:
                log.debug("Cannot compare %s with %s: %s", path, twin, error.strerror)
    return copies


def _counters(paths: Iterable[PurePath]) -> set[PurePath]:
    """Files named by consecutive numbers that are not minutes: no recorder starts a file every second."""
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


def _home(path: PurePath, found: PathTime) -> PurePath:
    """The folder that holds the file or folder whose name has the date."""
    return path.parents[min(found.depth, len(path.parents) - 1)]


def _date_orders(times: Times) -> dict[tuple[PurePath | None, str], DateOrder | None]:
    """By folder and spelling. The folder None stands for the whole import."""
    groups: defaultdict[tuple[PurePath | None, str], dict[str, PathTime]] = defaultdict(dict)
    for path, found in times.items():
        if found:
            for home in (_home(path, found), None):
                groups[home, found.spelling][found.date_text] = found
    return {key: _date_order(list(dates.values())) for key, dates in groups.items()}


def _date_order(dates: Sequence[PathTime]) -> DateOrder | None:
    """The one order that fits all these different dates, if there is one."""
    orders = [order for order in dates[0].days if all(order in each.days for each in dates)]
    if len(orders) > 1 and len(dates) >= _DATES_FOR_A_RUN:
        days = {order: [each.days[order] for each in dates] for order in orders}
        orders = [order for order in orders if (max(days[order]) - min(days[order])).days < 31]
    return orders[0] if len(orders) == 1 else None
