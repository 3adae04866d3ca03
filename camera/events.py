"""Builds events from tracklets, and joins events across back-to-back files."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from statistics import fmean

from camera.layout import Layout
from camera.recognisers.views import select_views
from camera.tracking.tracklet import Tracklet, colour_similarity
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
"""The tracklets of one individual, in time order."""

EVENT_GAP_S = 2.0
"""An activity ends this long after its last track."""
LONGEST_REST_S = 30.0
MAX_FRAMES = 12
MAX_CROPS = 3
BETWEEN_FRAMES_S = 1.5

MAX_GAP_S = 8.0
"""The longest that something may be hidden and come out as the same individual."""
MAX_ABSENCE_S = 1.5
"""The same, for something that left the picture. Any longer, and it may well be the next visitor."""
MAX_OVERLAP_S = 1.0

# File names give whole seconds, so two files' clocks may differ by up to one.
CLOCK_ERRORS_S = (0.0, -0.3, 0.3, -0.6, 0.6, -0.9, 0.9)
MIN_SHARED_S = 0.5
MIN_IOU = 0.3
IN_VIEW_S = 1.5
"""A track that ends this near the end of its file was cut off by it."""
MAX_JOIN_GAP_S = 5.0
"""The longest gap between such a track and the rest of it: a break between files, and time to notice it."""

# MERGED
# Groups finished tracklets into activities, each with its tracks and pictures.


@dataclass(frozen=True)
class EventBuilder:
    layout: Layout
    earliest_s: float
    latest_s: float
    """No activity reaches outside these two times."""

    def split(self, tracklets: Sequence[Tracklet]) -> list[DetectedEvent]:
        """Activities in time order."""
        stretches: list[list[Chain]] = []
        reached_s = -math.inf
        for chain in _chains(tracklets):
            if _start_s(chain) > reached_s + EVENT_GAP_S:
                stretches.append([])
            stretches[-1].append(chain)
            reached_s = max(reached_s, chain[-1].end_s)
        return [self._activity(chains) for chains in stretches]

    def as_one(self, tracklets: Sequence[Tracklet]) -> DetectedEvent | None:
        chains = _chains(tracklets)
        return self._activity(chains) if chains else None

    def _activity(self, chains: Sequence[Chain]) -> DetectedEvent:
        tracks = tuple(_track(chain, self.earliest_s, self.layout) for chain in chains)
        end_s = min(max(track.end_s for track in tracks) + EVENT_GAP_S, self.latest_s)
        views = [view for chain in chains for view in _views(chain)]
        return DetectedEvent(tracks[0].start_s, end_s, tracks, _best_frames(views))


def _chains(tracklets: Sequence[Tracklet]) -> list[list[Tracklet]]:
    # The sequel of a tracklet that was cut short may never be seen again, or never move.
    return sorted(stitch_tracklets([t for t in tracklets if t.views and t.end_s > t.start_s]), key=_start_s)


def _track(chain: Chain, earliest_s: float, layout: Layout) -> TrackedObject:
    start_s, end_s = max(_start_s(chain), earliest_s), max(chain[-1].end_s, earliest_s)
    cuts = [*(tracklet.path[0].at_s for tracklet in chain[1:]), math.inf]
    path = tuple(
        sighting
        for tracklet, cut_s in zip(chain, cuts, strict=True)
        for sighting in tracklet.path
        if sighting.at_s <= tracklet.end_s and sighting.at_s < cut_s
    )
    views = select_views(_views(chain), MAX_CROPS, least_gap_s=1.0)
    crops = tuple(view.crop for view in sorted(views, key=lambda view: -view.quality))
    label = _label(chain)
    scores = [score for tracklet in chain for score in tracklet.scores] + [
        sum(odds.get(kin, 0.0) for kin in family(label)) for tracklet in chain for odds in tracklet.opinions
    ]
    places = find_zone_visits(path, layout.zones), find_crossings(path, layout.lines)
    return TrackedObject(label, round(fmean(sorted(scores)[-3:]), 3), start_s, end_s, path, crops, *places)


def _views(chain: Chain) -> list[ObjectView]:
    """Views from after the last sign of a thing may show an empty place."""
    return [v for tracklet in chain for v in tracklet.views if v.at_s <= tracklet.end_s] or chain[0].views


def _start_s(chain: Chain) -> float:
    """A creature's track takes in the rest before its first move. A parked car's does not."""
    first = chain[0]
    if first.rested_since_s is None or first.label not in LIVING:
        return first.start_s
    return min(first.start_s, max(first.rested_since_s, first.start_s - LONGEST_REST_S))


def _label(chain: Chain) -> Label:
    votes: defaultdict[Label, float] = defaultdict(float)
    for tracklet in chain:
        for label, weight in tracklet.votes.items():
            votes[label] += weight
    label = top_label(votes)
    if label in ANIMALS and votes[label] < 0.6 * sum(votes[kin] for kin in ANIMALS):
        return Label.ANIMAL
    return label


def _best_frames(views: Sequence[ObjectView]) -> tuple[Snapshot, ...]:
    """Frames spread over the activity, led by the one that shows the most of it."""
    quality: defaultdict[float, float] = defaultdict(float)
    for view in views:
        quality[view.at_s] += view.quality
    moments = {view.at_s: ObjectView(quality[view.at_s], view.frame, view.crop) for view in views}
    kept = select_views(list(moments.values()), MAX_FRAMES, BETWEEN_FRAMES_S)
    return tuple(view.frame for view in sorted(kept, key=lambda view: -view.quality))


# MERGED
# Turns finished tracklets into individuals: joins the broken ones, and drops the doubles.


def stitch_tracklets(tracklets: Sequence[Tracklet]) -> list[list[Tracklet]]:
    """Chains of tracklets, each in time order."""
    whole = [t for t in tracklets if not any(_belongs_to(t, other) for other in tracklets)]
    links = [(link_cost(a, b), a, b) for a in whole for b in whole if _may_follow(a, b)]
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


def longest_gap_s(tracklet: Tracklet) -> float:
    """How long after its end something could still turn out to continue it."""
    return MAX_ABSENCE_S if tracklet.box_at(tracklet.end_s).touches_edge else MAX_GAP_S


def _belongs_to(part: Tracklet, whole: Tracklet) -> bool:
    """Whether it spent its life on or in the other: a second box, a shadow, a driver behind a windscreen."""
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
    life = [sighting for sighting in part.path if sighting.at_s <= part.end_s]
    together = sum(
        whole.start_s - 0.5 <= s.at_s <= whole.end_s + 0.5
        and s.box.fraction_inside(whole.box_at(s.at_s).expanded(margin))
        > (0.8 if part.sure_detections >= 3 else 0.5)
        for s in life
    )
    return together > 0.7 * len(life)


def _evidence(tracklet: Tracklet) -> tuple[int, float]:
    return tracklet.sure_detections, tracklet.end_s - tracklet.start_s


def _may_follow(earlier: Tracklet, later: Tracklet) -> bool:
    if not (earlier.start_s < later.start_s and earlier.end_s < later.end_s):
        return False
    is_guess = min(earlier.sure_detections, later.sure_detections) < 2
    if later.label not in family(earlier.label) and not is_guess:
        return False
    gap_s = later.start_s - earlier.end_s
    has_left = earlier.box_at(earlier.end_s).touches_edge or later.path[0].box.touches_edge
    if has_left and earlier.label in VEHICLES:
        # Vehicles do not turn on the spot: what comes in where one went out is another.
        return abs(gap_s) <= MAX_OVERLAP_S and _heading_agrees(earlier, later)
    return -MAX_OVERLAP_S <= gap_s <= (MAX_ABSENCE_S if has_left else MAX_GAP_S)


def link_cost(earlier: Tracklet, later: Tracklet) -> float:
    """Under 1 when the later one begins about where the earlier was going, and looks like it."""
    gap_s = max(later.start_s - earlier.end_s, 0.0)
    last, first = earlier.box_at(min(earlier.end_s, later.start_s)), later.path[0].box
    size = max(last.size, later.box_at(later.start_s + 0.5).size, 1e-3)
    vx, vy = _velocity(earlier, earlier.end_s - 1, earlier.end_s)
    coasted = last.shifted(vx * gap_s, vy * gap_s)
    # A person may have stopped behind the obstacle or gone on; traffic goes on.
    guesses = [coasted] if earlier.label in VEHICLES else [coasted, last]
    miss = min(math.hypot(*guess.offset_to(first)) for guess in guesses) / size
    cost = miss / (1.0 + 0.4 * min(gap_s, 3.0)) + 0.3 * gap_s / MAX_GAP_S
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


# MERGED
# Joins two activities that were seen in back-to-back files into one.


def join_events(earlier: DetectedEvent, later: DetectedEvent, layout: Layout) -> DetectedEvent | None:
    """None if they are separate. Both are on one clock, and may have seen the same seconds."""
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


def shift_event(activity: DetectedEvent, by_s: float) -> DetectedEvent:
    """The same activity on a clock that is `by_s` ahead."""

    def pictures(old: Sequence[Snapshot]) -> tuple[Snapshot, ...]:
        return tuple(replace(picture, at_s=picture.at_s + by_s) for picture in old)

    tracks = tuple(
        replace(
            track,
            start_s=track.start_s + by_s,
            end_s=track.end_s + by_s,
            path=tuple(replace(seen, at_s=seen.at_s + by_s) for seen in track.path),
            crops=pictures(track.crops),
            stays=tuple(replace(s, start_s=s.start_s + by_s, end_s=s.end_s + by_s) for s in track.stays),
            crossings=tuple(replace(crossing, at_s=crossing.at_s + by_s) for crossing in track.crossings),
        )
        for track in activity.tracks
    )
    return DetectedEvent(activity.start_s + by_s, activity.end_s + by_s, tracks, pictures(activity.frames))


def drop_tracks_outside(activity: DetectedEvent, start_s: float, end_s: float) -> DetectedEvent | None:
    """Without the tracks that lie wholly outside the span. None if that leaves no track."""
    tracks = tuple(track for track in activity.tracks if track.end_s > start_s and track.start_s < end_s)
    if len(tracks) == len(activity.tracks):
        return activity
    if not tracks:
        return None
    first_s = min(track.start_s for track in tracks)
    last_s = min(max(track.end_s for track in tracks) + EVENT_GAP_S, activity.end_s)
    return DetectedEvent(first_s, last_s, tracks, _taken_in(activity.frames, first_s, last_s))


def trim_event(activity: DetectedEvent, start_s: float, end_s: float, layout: Layout) -> DetectedEvent:
    """With its times kept inside a span that all its tracks overlap."""
    tracks = []
    for track in activity.tracks:
        path = tuple(seen for seen in track.path if start_s <= seen.at_s <= end_s) or track.path[-1:]
        cut = replace(track, start_s=max(track.start_s, start_s), end_s=min(track.end_s, end_s), path=path)
        tracks.append(_with_places(replace(cut, crops=_taken_in(track.crops, start_s, end_s)), layout))
    frames = _taken_in(activity.frames, start_s, end_s)
    return DetectedEvent(max(activity.start_s, start_s), min(activity.end_s, end_s), tuple(tracks), frames)


def _taken_in(pictures: tuple[Snapshot, ...], start_s: float, end_s: float) -> tuple[Snapshot, ...]:
    return tuple(picture for picture in pictures if start_s <= picture.at_s <= end_s) or pictures[:1]


def _pair_tracks(earlier: DetectedEvent, later: DetectedEvent) -> dict[int, int]:
    """The index of each later track that is the same individual, by the index of the earlier track."""
    firsts = {i: _tracklet(t) for i, t in enumerate(earlier.tracks) if t.path}
    seconds = {i: _tracklet(t) for i, t in enumerate(later.tracks) if t.path}
    costs = [
        (_cost(first, second, earlier.end_s), i, j)
        for i, first in firsts.items()
        for j, second in seconds.items()
    ]
    pairs: dict[int, int] = {}
    for cost, i, j in sorted(costs):
        if cost < math.inf and i not in pairs and j not in pairs.values():
            pairs[i] = j
    return pairs


def _cost(first: Tracklet, second: Tracklet, cut_s: float) -> float:
    """Under 1 for two that were seen in the same place, under 2 for a likely sequel, and else infinite."""
    since_s, until_s = max(first.start_s, second.start_s), min(first.end_s, second.end_s)
    is_kin = second.label in family(first.label)
    if until_s - since_s >= MIN_SHARED_S:
        moments = [since_s + (until_s - since_s) * step / 10 for step in range(11)]
        iou = max(
            fmean(first.box_at(at_s).iou(second.box_at(at_s + error_s)) for at_s in moments)
            * (1 - abs(error_s) / 4)
            for error_s in CLOCK_ERRORS_S
        )
        if iou >= (MIN_IOU if is_kin else 2 * MIN_IOU):
            return 1 - iou
    is_cut_off = first.end_s >= cut_s - IN_VIEW_S and first.start_s < second.start_s
    if is_kin and is_cut_off and -IN_VIEW_S <= second.start_s - first.end_s <= MAX_JOIN_GAP_S:
        cost = link_cost(first, second)
        return 1 + cost if cost < 1 else math.inf
    return math.inf


def _tracklet(track: TrackedObject) -> Tracklet:
    end_s = track.end_s
    tracklet = Tracklet(track.path[-1].box, track.start_s, end_s, end_s, end_s, path=list(track.path))
    tracklet.votes[track.label] = 1.0
    return tracklet


def _join_tracks(first: TrackedObject, second: TrackedObject, layout: Layout) -> TrackedObject:
    since_s, until_s = first.path[0].at_s, first.path[-1].at_s
    path = [*first.path, *(seen for seen in second.path if not since_s <= seen.at_s <= until_s)]
    longer, shorter = sorted((first, second), key=lambda track: track.start_s - track.end_s)
    joined = replace(
        longer,
        confidence=max(first.confidence, second.confidence),
        start_s=min(first.start_s, second.start_s),
        end_s=max(first.end_s, second.end_s),
        path=tuple(sorted(path, key=lambda seen: seen.at_s)),
        crops=_best_of(longer.crops, shorter.crops, MAX_CROPS),
    )
    return _with_places(joined, layout)


def _with_places(track: TrackedObject, layout: Layout) -> TrackedObject:
    stays, crossings = find_zone_visits(track.path, layout.zones), find_crossings(track.path, layout.lines)
    return replace(track, stays=stays, crossings=crossings)


def _best_of(first: Sequence[Snapshot], second: Sequence[Snapshot], limit: int) -> tuple[Snapshot, ...]:
    """Takes from each in turn, the best first, and skips pictures of about the same moment."""
    kept: list[Snapshot] = []
    for picture in chain(*zip_longest(first, second)):
        if picture and all(abs(picture.at_s - other.at_s) >= BETWEEN_FRAMES_S / 2 for other in kept):
            kept.append(picture)
    return tuple(kept[:limit])
