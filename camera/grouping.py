"""Groups finished tracklets into activities, each with its tracks and pictures."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from camera.activity import Activity, Picture, Track
from camera.labels import ANIMALS, LIVING, Label, elect, family
from camera.layout import Layout
from camera.pictures import View, thin
from camera.places import find_crossings, find_stays
from camera.tracking.individuals import find_individuals
from camera.tracking.tracklet import Tracklet

Chain = Sequence[Tracklet]
"""The tracklets of one individual, in time order."""

LINGER_S = 2.0
"""An activity ends this long after its last track."""
LONGEST_REST_S = 30.0
MAX_FRAMES = 12
MAX_CROPS = 3
BETWEEN_FRAMES_S = 1.5


@dataclass(frozen=True)
class Grouping:
    layout: Layout
    earliest_s: float
    latest_s: float
    """No activity reaches outside these two times."""

    def split(self, tracklets: Sequence[Tracklet]) -> list[Activity]:
        """Activities in time order."""
        stretches: list[list[Chain]] = []
        reached_s = -math.inf
        for chain in _chains(tracklets):
            if _start_s(chain) > reached_s + LINGER_S:
                stretches.append([])
            stretches[-1].append(chain)
            reached_s = max(reached_s, chain[-1].end_s)
        return [self._activity(chains) for chains in stretches]

    def as_one(self, tracklets: Sequence[Tracklet]) -> Activity | None:
        chains = _chains(tracklets)
        return self._activity(chains) if chains else None

    def _activity(self, chains: Sequence[Chain]) -> Activity:
        tracks = tuple(_track(chain, self.earliest_s, self.layout) for chain in chains)
        end_s = min(max(track.end_s for track in tracks) + LINGER_S, self.latest_s)
        views = [view for chain in chains for view in _views(chain)]
        return Activity(tracks[0].start_s, end_s, tracks, _best_frames(views))


def _chains(tracklets: Sequence[Tracklet]) -> list[list[Tracklet]]:
    # The sequel of a tracklet that was cut short may never be seen again, or never move.
    return sorted(find_individuals([t for t in tracklets if t.views and t.end_s > t.start_s]), key=_start_s)


def _track(chain: Chain, earliest_s: float, layout: Layout) -> Track:
    start_s, end_s = max(_start_s(chain), earliest_s), max(chain[-1].end_s, earliest_s)
    cuts = [*(tracklet.path[0].at_s for tracklet in chain[1:]), math.inf]
    path = tuple(
        sighting
        for tracklet, cut_s in zip(chain, cuts, strict=True)
        for sighting in tracklet.path
        if sighting.at_s <= tracklet.end_s and sighting.at_s < cut_s
    )
    views = thin(_views(chain), MAX_CROPS, least_gap_s=1.0)
    crops = tuple(view.crop for view in sorted(views, key=lambda view: -view.quality))
    label = _label(chain)
    scores = [score for tracklet in chain for score in tracklet.scores] + [
        sum(odds.get(kin, 0.0) for kin in family(label)) for tracklet in chain for odds in tracklet.opinions
    ]
    places = find_stays(path, layout.zones), find_crossings(path, layout.lines)
    return Track(label, round(fmean(sorted(scores)[-3:]), 3), start_s, end_s, path, crops, *places)


def _views(chain: Chain) -> list[View]:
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
    label = elect(votes)
    if label in ANIMALS and votes[label] < 0.6 * sum(votes[kin] for kin in ANIMALS):
        return Label.ANIMAL
    return label


def _best_frames(views: Sequence[View]) -> tuple[Picture, ...]:
    """Frames spread over the activity, led by the one that shows the most of it."""
    quality: defaultdict[float, float] = defaultdict(float)
    for view in views:
        quality[view.at_s] += view.quality
    moments = {view.at_s: View(quality[view.at_s], view.frame, view.crop) for view in views}
    kept = thin(list(moments.values()), MAX_FRAMES, BETWEEN_FRAMES_S)
    return tuple(view.frame for view in sorted(kept, key=lambda view: -view.quality))
