"""Builds events from tracklets, and joins events across back-to-back files."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean

from camera.layout import Layout
from camera.recognisers.views import select_views
from camera.tracking.tracklet import LEAD_IN_S, Tracklet, colour_similarity
from camera.types import (
    ANIMALS,
    LIVING,
    VEHICLES,
    DetectedEvent,
    Label,
    ObjectView,
    Snapshot,
    TrackedObject,
    family,
    is_rider_pair,
    top_label,
)
from camera.zones import find_crossings, find_zone_visits

Chain = Sequence[Tracklet]
"""The tracklets of one object, in time order."""

EVENT_GAP_S = 2.0
"""An event ends this long after its last track."""
MAX_EVENT_S = 300.0
MAX_TRACKLETS = 150
"""A scene that is never quiet is split into events at these limits, which bounds memory."""
MAX_REST_S = 30.0
"""The track of a person or animal includes up to this much rest before its first move."""
MAX_FRAMES = 12
"""The most frames that an event keeps."""
MAX_CROPS = 3
"""The most crops that a track keeps."""
MIN_FRAME_GAP_S = 1.5
"""The shortest time between two of an event's frames."""

MAX_HIDDEN_S = 8.0
"""The longest that an object may be hidden and still count as the same one."""
MAX_ABSENCE_S = 1.5
"""The same limit for an object that left the frame. After that, it may be the next visitor."""
MAX_OVERLAP_S = 1.0
"""A tracklet may start this long before the end of the one that it continues."""

# File names give whole seconds, so two files' clocks may differ by up to one.
CLOCK_ERRORS_S = (0.0, -0.3, 0.3, -0.6, 0.6, -0.9, 0.9)
MIN_SHARED_S = 0.5
MIN_IOU = 0.3
"""Tracks from two files are one object if their boxes overlap this much for `MIN_SHARED_S`."""
CUT_OFF_S = 1.5
"""A track that ends this close to the end of its file was cut off by the end of the file."""
MAX_JOIN_GAP_S = 5.0
"""The longest gap between such a track and its continuation: a break between files, plus time to detect."""


class EventBuilder:
    """Holds ended tracklets until nothing can continue them, and then groups them into events.

    `active` is always the tracklets that are still being tracked.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._ended: list[Tracklet] = []
        self._reported_s = -math.inf
        """When the last reported event ended. No later event starts before this."""

    @property
    def has_pending(self) -> bool:
        return bool(self._ended)

    def add(self, ended: Sequence[Tracklet]) -> None:
        self._ended += ended

    def is_over(self, active: Sequence[Tracklet], now_s: float) -> bool:
        """Whether there are ended tracklets, and nothing in view or still to appear could continue them."""
        if not self._ended:
            return False
        horizon_s = max(t.end_s + max(_max_hidden_s(t), EVENT_GAP_S) for t in self._ended)
        # Leaves tremble all day, so unlabelled motion that stays in place delays an event only briefly.
        is_recent = now_s < horizon_s + LEAD_IN_S
        return now_s > horizon_s and not any(
            t.start_s <= horizon_s and (is_recent or t.is_labelled or t.has_moved) for t in active
        )

    def is_too_long(self, active: Sequence[Tracklet], now_s: float) -> bool:
        began_s = min((tracklet.start_s for tracklet in self._confirmed(active)), default=now_s)
        return now_s - began_s > MAX_EVENT_S or len(self._ended) >= MAX_TRACKLETS

    def open_event(self, active: Sequence[Tracklet], now_s: float) -> DetectedEvent | None:
        """Returns everything that is confirmed and not yet reported, as one event."""
        chains = _chains(self._confirmed(active))
        return self._event(chains, now_s) if chains else None

    def flush(self, now_s: float) -> list[DetectedEvent]:
        """Returns the ended tracklets as events in time order, and forgets them."""
        groups: list[list[Chain]] = []
        reached_s = -math.inf
        for chain in _chains(self._ended):
            if _start_s(chain) > reached_s + EVENT_GAP_S:
                groups.append([])
            groups[-1].append(chain)
            reached_s = max(reached_s, chain[-1].end_s)
        events = [self._event(chains, now_s) for chains in groups]
        self._ended = []
        if events:
            self._reported_s = events[-1].end_s
        return events

    def _confirmed(self, active: Sequence[Tracklet]) -> list[Tracklet]:
        return self._ended + [tracklet for tracklet in active if tracklet.is_confirmed]

    def _event(self, chains: Sequence[Chain], now_s: float) -> DetectedEvent:
        tracks = tuple(_track(chain, self._reported_s, self._layout) for chain in chains)
        end_s = min(max(track.end_s for track in tracks) + EVENT_GAP_S, now_s)
        views = [view for chain in chains for view in _views(chain)]
        return DetectedEvent(tracks[0].start_s, end_s, tracks, _best_frames(views))


def _chains(tracklets: Sequence[Tracklet]) -> list[list[Tracklet]]:
    """Returns the tracklets as one chain for each object, in order of their start."""
    # The continuation of a tracklet that was ended early may have no view, or may never move.
    return sorted(_stitch_tracklets([t for t in tracklets if t.views and t.end_s > t.start_s]), key=_start_s)


def _track(chain: Chain, earliest_s: float, layout: Layout) -> TrackedObject:
    start_s, end_s = max(_start_s(chain), earliest_s), max(chain[-1].end_s, earliest_s)
    cuts = [*(tracklet.path[0].at_s for tracklet in chain[1:]), math.inf]
    path = tuple(
        point
        for tracklet, cut_s in zip(chain, cuts, strict=True)
        for point in tracklet.path
        if point.at_s <= tracklet.end_s and point.at_s < cut_s
    )
    views = select_views(_views(chain), MAX_CROPS, min_gap_s=1.0)
    crops = tuple(view.crop for view in sorted(views, key=lambda view: -view.quality))
    label = _label(chain)
    scores = [score for tracklet in chain for score in tracklet.scores] + [
        sum(result.get(related, 0.0) for related in family(label))
        for tracklet in chain
        for result in tracklet.classifications
    ]
    zones_and_lines = find_zone_visits(path, layout.zones), find_crossings(path, layout.lines)
    return TrackedObject(
        label, round(fmean(sorted(scores)[-3:]), 3), start_s, end_s, path, crops, *zones_and_lines
    )


def _views(chain: Chain) -> list[ObjectView]:
    """Returns the chain's views, except those taken after the object was last seen, which may be empty."""
    return [v for tracklet in chain for v in tracklet.views if v.at_s <= tracklet.end_s] or chain[0].views


def _start_s(chain: Chain) -> float:
    """Returns the track's start. It includes a rest before the first move, except for a parked vehicle."""
    first = chain[0]
    if first.rested_since_s is None or first.label not in LIVING:
        return first.start_s
    return min(first.start_s, max(first.rested_since_s, first.start_s - MAX_REST_S))


def _label(chain: Chain) -> Label:
    votes: defaultdict[Label, float] = defaultdict(float)
    for tracklet in chain:
        for label, weight in tracklet.votes.items():
            votes[label] += weight
    label = top_label(votes)
    if label in ANIMALS and votes[label] < 0.6 * sum(votes[related] for related in ANIMALS):
        return Label.ANIMAL
    return label


def _best_frames(views: Sequence[ObjectView]) -> tuple[Snapshot, ...]:
    """Returns frames spread over the event, the one with the best views first."""
    quality: defaultdict[float, float] = defaultdict(float)
    for view in views:
        quality[view.at_s] += view.quality
    moments = {view.at_s: ObjectView(quality[view.at_s], view.frame, view.crop) for view in views}
    kept = select_views(list(moments.values()), MAX_FRAMES, MIN_FRAME_GAP_S)
    return tuple(view.frame for view in sorted(kept, key=lambda view: -view.quality))


def _stitch_tracklets(tracklets: Sequence[Tracklet]) -> list[list[Tracklet]]:
    """Returns one chain of tracklets for each object, in time order."""
    whole = [t for t in tracklets if not any(_belongs_to(t, other) for other in tracklets)]
    links = [(_link_cost(a, b), a, b) for a in whole for b in whole if _may_follow(a, b)]
    successor: dict[Tracklet, Tracklet] = {}
    followers: set[Tracklet] = set()
    for cost, earlier, later in sorted(links, key=lambda link: link[0]):
        if cost < 1 and earlier not in successor and later not in followers:
            successor[earlier] = later
            followers.add(later)
    chains = [[tracklet] for tracklet in whole if tracklet not in followers]
    for chain in chains:
        while chain[-1] in successor:
            chain.append(successor[chain[-1]])
    return chains


def _max_hidden_s(tracklet: Tracklet) -> float:
    """Returns how long after its end another tracklet could still continue this one."""
    return MAX_ABSENCE_S if tracklet.box_at(tracklet.end_s).touches_edge else MAX_HIDDEN_S


def _belongs_to(part: Tracklet, whole: Tracklet) -> bool:
    """Whether `part` stayed on `whole` throughout: a second box, a shadow, or a driver in a car."""
    if part is whole or part.start_s > whole.end_s or part.end_s < whole.start_s:
        return False
    is_driver = part.label == Label.PERSON and whole.label in VEHICLES
    if not is_driver:
        if _evidence(part) >= _evidence(whole):
            return False
        if is_rider_pair(part.label, whole.label) or (
            part.sure_detections >= 2 and part.label not in family(whole.label)
        ):
            return False
    margin = 0.0 if part.sure_detections else 0.25
    points = [point for point in part.path if point.at_s <= part.end_s]
    together = sum(
        whole.start_s - 0.5 <= each.at_s <= whole.end_s + 0.5
        and each.box.fraction_inside(whole.box_at(each.at_s).expanded(margin))
        > (0.8 if part.sure_detections >= 3 else 0.5)
        for each in points
    )
    return together > 0.7 * len(points)


def _evidence(tracklet: Tracklet) -> tuple[int, float]:
    """Returns a sort key for how well a tracklet is supported."""
    return tracklet.sure_detections, tracklet.end_s - tracklet.start_s


def _may_follow(earlier: Tracklet, later: Tracklet) -> bool:
    """Whether the times and labels allow `later` to continue `earlier`."""
    if not (earlier.start_s < later.start_s and earlier.end_s < later.end_s):
        return False
    is_guess = min(earlier.sure_detections, later.sure_detections) < 2
    if later.label not in family(earlier.label) and not is_guess:
        return False
    gap_s = later.start_s - earlier.end_s
    has_left = earlier.box_at(earlier.end_s).touches_edge or later.path[0].box.touches_edge
    if has_left and earlier.label in VEHICLES:
        # Vehicles do not turn on the spot, so one that enters where another left is a different one.
        return abs(gap_s) <= MAX_OVERLAP_S and _heading_agrees(earlier, later)
    return -MAX_OVERLAP_S <= gap_s <= (MAX_ABSENCE_S if has_left else MAX_HIDDEN_S)


def _link_cost(earlier: Tracklet, later: Tracklet) -> float:
    """Scores a link. It is under 1 if `later` starts about where `earlier` was going, and looks like it."""
    gap_s = max(later.start_s - earlier.end_s, 0.0)
    last, first = earlier.box_at(min(earlier.end_s, later.start_s)), later.path[0].box
    size = max(last.size, later.box_at(later.start_s + 0.5).size, 1e-3)
    vx, vy = _velocity(earlier, earlier.end_s - 1, earlier.end_s)
    coasted = last.shifted(vx * gap_s, vy * gap_s)
    # A person may have stopped behind the obstacle or walked on. A vehicle drives on.
    guesses = [coasted] if earlier.label in VEHICLES else [coasted, last]
    miss = min(math.hypot(*guess.offset_to(first)) for guess in guesses) / size
    cost = miss / (1.0 + 0.4 * min(gap_s, 3.0)) + 0.3 * gap_s / MAX_HIDDEN_S
    if earlier.appearance is not None and later.appearance is not None:
        cost += (2.5 + gap_s) * max(0.85 - colour_similarity(earlier.appearance, later.appearance), 0.0)
    if later.label not in family(earlier.label):
        cost += 0.5
    return cost


def _heading_agrees(earlier: Tracklet, later: Tracklet) -> bool:
    ax, ay = _velocity(earlier, earlier.end_s - 1, earlier.end_s)
    bx, by = _velocity(later, later.start_s, later.start_s + 1)
    return ax * bx + ay * by > 0


def _velocity(tracklet: Tracklet, from_s: float, to_s: float) -> tuple[float, float]:
    from_s, to_s = max(from_s, tracklet.path[0].at_s), min(to_s, tracklet.path[-1].at_s)
    if to_s <= from_s:
        return 0.0, 0.0
    (x0, y0), (x1, y1) = tracklet.box_at(from_s).centre, tracklet.box_at(to_s).centre
    return (x1 - x0) / (to_s - from_s), (y1 - y0) / (to_s - from_s)


def join_events(earlier: DetectedEvent, later: DetectedEvent, layout: Layout) -> DetectedEvent | None:
    """Joins events from back-to-back files into one, or returns None if they are separate.

    Both must be on one clock. They may overlap in time.
    """
    pairs = _pair_tracks(earlier, later)
    reached_s = max((track.end_s for track in earlier.tracks), default=earlier.start_s)
    if not pairs and later.start_s > reached_s + EVENT_GAP_S:
        return None
    tracks = [
        _join_tracks(track, later.tracks[pairs[index]], layout) if index in pairs else track
        for index, track in enumerate(earlier.tracks)
    ]
    tracks += [track for index, track in enumerate(later.tracks) if index not in pairs.values()]
    longer, shorter = sorted((earlier, later), key=lambda each: each.start_s - each.end_s)
    return DetectedEvent(
        min(earlier.start_s, later.start_s),
        max(earlier.end_s, later.end_s),
        tuple(sorted(tracks, key=lambda track: track.start_s)),
        _best_of(longer.frames, shorter.frames, MAX_FRAMES),
    )


def shift_event(event: DetectedEvent, by_s: float) -> DetectedEvent:
    """Returns the event with `by_s` added to all its times."""

    def snapshots(old: Sequence[Snapshot]) -> tuple[Snapshot, ...]:
        return tuple(replace(snapshot, at_s=snapshot.at_s + by_s) for snapshot in old)

    tracks = tuple(
        replace(
            track,
            start_s=track.start_s + by_s,
            end_s=track.end_s + by_s,
            path=tuple(replace(point, at_s=point.at_s + by_s) for point in track.path),
            crops=snapshots(track.crops),
            stays=tuple(
                replace(each, start_s=each.start_s + by_s, end_s=each.end_s + by_s) for each in track.stays
            ),
            crossings=tuple(replace(crossing, at_s=crossing.at_s + by_s) for crossing in track.crossings),
        )
        for track in event.tracks
    )
    return DetectedEvent(event.start_s + by_s, event.end_s + by_s, tracks, snapshots(event.frames))


def drop_tracks_outside(event: DetectedEvent, start_s: float, end_s: float) -> DetectedEvent | None:
    """Returns the event without the tracks that lie wholly outside the span, or None if none is left."""
    tracks = tuple(track for track in event.tracks if track.end_s > start_s and track.start_s < end_s)
    if len(tracks) == len(event.tracks):
        return event
    if not tracks:
        return None
    first_s = min(track.start_s for track in tracks)
    last_s = min(max(track.end_s for track in tracks) + EVENT_GAP_S, event.end_s)
    return DetectedEvent(first_s, last_s, tracks, _snapshots_in(event.frames, first_s, last_s))


def trim_event(event: DetectedEvent, start_s: float, end_s: float, layout: Layout) -> DetectedEvent:
    """Returns the event cut to a span. All its tracks must overlap that span."""
    tracks = []
    for track in event.tracks:
        path = tuple(point for point in track.path if start_s <= point.at_s <= end_s) or track.path[-1:]
        cut = replace(track, start_s=max(track.start_s, start_s), end_s=min(track.end_s, end_s), path=path)
        tracks.append(_with_zones(replace(cut, crops=_snapshots_in(track.crops, start_s, end_s)), layout))
    frames = _snapshots_in(event.frames, start_s, end_s)
    return DetectedEvent(max(event.start_s, start_s), min(event.end_s, end_s), tuple(tracks), frames)


def _snapshots_in(snapshots: tuple[Snapshot, ...], start_s: float, end_s: float) -> tuple[Snapshot, ...]:
    return tuple(snapshot for snapshot in snapshots if start_s <= snapshot.at_s <= end_s) or snapshots[:1]


def _pair_tracks(earlier: DetectedEvent, later: DetectedEvent) -> dict[int, int]:
    """Maps the index of each earlier track to the index of the later track of the same object."""
    firsts = {i: _tracklet(t) for i, t in enumerate(earlier.tracks) if t.path}
    seconds = {i: _tracklet(t) for i, t in enumerate(later.tracks) if t.path}
    costs = [
        (_join_cost(first, second, earlier.end_s), i, j)
        for i, first in firsts.items()
        for j, second in seconds.items()
    ]
    pairs: dict[int, int] = {}
    for cost, i, j in sorted(costs):
        if cost < math.inf and i not in pairs and j not in pairs.values():
            pairs[i] = j
    return pairs


def _join_cost(first: Tracklet, second: Tracklet, cut_s: float) -> float:
    """Scores a pair: under 1 if seen in the same place, under 2 for a likely continuation, else infinite."""
    since_s, until_s = max(first.start_s, second.start_s), min(first.end_s, second.end_s)
    is_same_family = second.label in family(first.label)
    if until_s - since_s >= MIN_SHARED_S:
        moments = [since_s + (until_s - since_s) * step / 10 for step in range(11)]
        iou = max(
            fmean(first.box_at(at_s).iou(second.box_at(at_s + error_s)) for at_s in moments)
            * (1 - abs(error_s) / 4)
            for error_s in CLOCK_ERRORS_S
        )
        if iou >= (MIN_IOU if is_same_family else 2 * MIN_IOU):
            return 1 - iou
    is_cut_off = first.end_s >= cut_s - CUT_OFF_S and first.start_s < second.start_s
    if is_same_family and is_cut_off and -CUT_OFF_S <= second.start_s - first.end_s <= MAX_JOIN_GAP_S:
        cost = _link_cost(first, second)
        return 1 + cost if cost < 1 else math.inf
    return math.inf


def _tracklet(track: TrackedObject) -> Tracklet:
    """Rebuilds enough of a tracklet from a finished track to score links with."""
    end_s = track.end_s
    tracklet = Tracklet(track.path[-1].box, track.start_s, end_s, end_s, end_s, path=list(track.path))
    tracklet.votes[track.label] = 1.0
    return tracklet


def _join_tracks(first: TrackedObject, second: TrackedObject, layout: Layout) -> TrackedObject:
    since_s, until_s = first.path[0].at_s, first.path[-1].at_s
    path = [*first.path, *(point for point in second.path if not since_s <= point.at_s <= until_s)]
    longer, shorter = sorted((first, second), key=lambda track: track.start_s - track.end_s)
    joined = replace(
        longer,
        confidence=max(first.confidence, second.confidence),
        start_s=min(first.start_s, second.start_s),
        end_s=max(first.end_s, second.end_s),
        path=tuple(sorted(path, key=lambda point: point.at_s)),
        crops=_best_of(longer.crops, shorter.crops, MAX_CROPS),
    )
    return _with_zones(joined, layout)


def _with_zones(track: TrackedObject, layout: Layout) -> TrackedObject:
    visits, crossings = find_zone_visits(track.path, layout.zones), find_crossings(track.path, layout.lines)
    return replace(track, stays=visits, crossings=crossings)


def _best_of(first: Sequence[Snapshot], second: Sequence[Snapshot], limit: int) -> tuple[Snapshot, ...]:
    """Takes from both in turn, the best first, and skips snapshots of about the same moment."""
    kept: list[Snapshot] = []
    for snapshot in (each for pair in zip_longest(first, second) for each in pair):
        if snapshot and all(abs(snapshot.at_s - other.at_s) >= MIN_FRAME_GAP_S / 2 for other in kept):
            kept.append(snapshot)
    return tuple(kept[:limit])
