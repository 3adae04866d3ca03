"""Joins two activities that were seen in back-to-back files into one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from statistics import fmean

from camera.activity import Activity, Picture, Track
from camera.grouping import BETWEEN_FRAMES_S, LINGER_S, MAX_CROPS, MAX_FRAMES
from camera.labels import family
from camera.layout import Layout
from camera.places import find_crossings, find_stays
from camera.tracking.individuals import link_cost
from camera.tracking.tracklet import Tracklet

# File names give whole seconds, so two files' clocks may differ by up to one.
CLOCK_ERRORS_S = (0.0, -0.3, 0.3, -0.6, 0.6, -0.9, 0.9)
MIN_SHARED_S = 0.5
MIN_IOU = 0.3
IN_VIEW_S = 1.5
"""A track that ends this near the end of its file was cut off by it."""
MAX_REFIND_S = 5.0
"""The longest gap between such a track and the rest of it: a break between files, and time to notice it."""


def join_activities(earlier: Activity, later: Activity, layout: Layout) -> Activity | None:
    """None if they are separate. Both are on one clock, and may have seen the same seconds."""
    pairs = _pair_tracks(earlier, later)
    reached_s = max((track.end_s for track in earlier.tracks), default=earlier.start_s)
    if not pairs and later.start_s > reached_s + LINGER_S:
        return None
    tracks = [
        _join_tracks(track, later.tracks[pairs[index]], layout) if index in pairs else track
        for index, track in enumerate(earlier.tracks)
    ]
    tracks += [track for index, track in enumerate(later.tracks) if index not in pairs.values()]
    longer, shorter = sorted((earlier, later), key=lambda each: each.start_s - each.end_s)
    return Activity(
        min(earlier.start_s, later.start_s),
        max(earlier.end_s, later.end_s),
        tuple(sorted(tracks, key=lambda track: track.start_s)),
        _best_of(longer.frames, shorter.frames, MAX_FRAMES),
    )


def shifted(activity: Activity, by_s: float) -> Activity:
    """The same activity on a clock that is `by_s` ahead."""

    def pictures(old: Sequence[Picture]) -> tuple[Picture, ...]:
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
    return Activity(activity.start_s + by_s, activity.end_s + by_s, tracks, pictures(activity.frames))


def overlapping(activity: Activity, start_s: float, end_s: float) -> Activity | None:
    """Without the tracks that lie wholly outside the span. None if that leaves no track."""
    tracks = tuple(track for track in activity.tracks if track.end_s > start_s and track.start_s < end_s)
    if len(tracks) == len(activity.tracks):
        return activity
    if not tracks:
        return None
    first_s = min(track.start_s for track in tracks)
    last_s = min(max(track.end_s for track in tracks) + LINGER_S, activity.end_s)
    return Activity(first_s, last_s, tracks, _taken_in(activity.frames, first_s, last_s))


def trimmed(activity: Activity, start_s: float, end_s: float, layout: Layout) -> Activity:
    """With its times kept inside a span that all its tracks overlap."""
    tracks = []
    for track in activity.tracks:
        path = tuple(seen for seen in track.path if start_s <= seen.at_s <= end_s) or track.path[-1:]
        cut = replace(track, start_s=max(track.start_s, start_s), end_s=min(track.end_s, end_s), path=path)
        tracks.append(_with_places(replace(cut, crops=_taken_in(track.crops, start_s, end_s)), layout))
    frames = _taken_in(activity.frames, start_s, end_s)
    return Activity(max(activity.start_s, start_s), min(activity.end_s, end_s), tuple(tracks), frames)


def _taken_in(pictures: tuple[Picture, ...], start_s: float, end_s: float) -> tuple[Picture, ...]:
    return tuple(picture for picture in pictures if start_s <= picture.at_s <= end_s) or pictures[:1]


def _pair_tracks(earlier: Activity, later: Activity) -> dict[int, int]:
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
    if is_kin and is_cut_off and -IN_VIEW_S <= second.start_s - first.end_s <= MAX_REFIND_S:
        cost = link_cost(first, second)
        return 1 + cost if cost < 1 else math.inf
    return math.inf


def _tracklet(track: Track) -> Tracklet:
    end_s = track.end_s
    tracklet = Tracklet(track.path[-1].box, track.start_s, end_s, end_s, end_s, path=list(track.path))
    tracklet.votes[track.label] = 1.0
    return tracklet


def _join_tracks(first: Track, second: Track, layout: Layout) -> Track:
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


def _with_places(track: Track, layout: Layout) -> Track:
    stays, crossings = find_stays(track.path, layout.zones), find_crossings(track.path, layout.lines)
    return replace(track, stays=stays, crossings=crossings)


def _best_of(first: Sequence[Picture], second: Sequence[Picture], limit: int) -> tuple[Picture, ...]:
    """Takes from each in turn, the best first, and skips pictures of about the same moment."""
    kept: list[Picture] = []
    for picture in chain(*zip_longest(first, second)):
        if picture and all(abs(picture.at_s - other.at_s) >= BETWEEN_FRAMES_S / 2 for other in kept):
            kept.append(picture)
    return tuple(kept[:limit])
