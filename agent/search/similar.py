"""Finds what looks like a picture, an event's subject or a named thing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sqlmodel import col, select

from agent.errors import NotFound
from agent.footage.pictures import masked_activity
from agent.jobs.executor import Executor, Priority
from agent.search.finder import MAX_RESULTS, MIN_CANDIDATES, Hit
from agent.site import Site
from agent.store.sieve import Sieve
from agent.store.tables import PictureRow, TrackRow
from agent.store.vectors import Likeness, most_alike
from camera.activity import Activity, Track
from camera.labels import Label, family

MOST_EXAMPLES = 4
LOOKS_ALIKE = 0.88
"""The least cosine of two crops at which one is worth offering as the other. It proves nothing."""


@dataclass(frozen=True, slots=True)
class Sample:
    pictures: Sequence[bytes]
    label: Label | None = None
    """With one, only crops of its family are compared."""


def main_track(activity: Activity, labels: Collection[Label] = ()) -> Track | None:
    """The one that was largest for longest."""
    tracks = [each for each in activity.tracks if each.crops and (not labels or each.label in labels)]
    return max(tracks, key=lambda track: sum(seen.box.size for seen in track.path), default=None)


def sample_of_event(site: Site, event_id: int, labels: Collection[Label] = ()) -> Sample:
    with site.database.read() as session:
        activity = masked_activity(site, session, event_id)
    if track := main_track(activity, labels) or main_track(activity):
        return Sample([crop.jpeg for crop in track.crops[:2]], track.label)
    if not activity.frames:
        raise NotFound(f"event {event_id} has no pictures")
    return Sample([activity.frames[0].jpeg])


def similar(
    site: Site, executor: Executor, sample: Sample, sieve: Sieve, limit: int, least: float = -1
) -> list[Hit]:
    """One for each event, the most alike first."""
    made, limit = (
        executor.embed_pictures(sample.pictures[:MOST_EXAMPLES], Priority.PERSON_WAITING),
        min(limit, MAX_RESULTS),
    )
    labels = family(sample.label) if sample.label else frozenset()
    with site.database.read() as session:
        allowed = replace(sieve, labels=labels or sieve.labels).passing_ids(session)
        found: list[Likeness] = []
        for vector in np.asarray(made.vectors):
            found += most_alike(session, made.model, vector, allowed, max(limit, MIN_CANDIDATES))
        if labels:
            tracks = col(TrackRow.id).in_({each.track_id for each in found}), col(TrackRow.label).in_(labels)
            kin = set(session.exec(select(TrackRow.id).where(*tracks)))
            found = [each for each in found if each.track_id in kin]
        best = {each.event_id: each for each in sorted(found) if each.cosine >= least}
        chosen = sorted(best.values(), reverse=True)[:limit]
        return [Hit(each.event_id, session.get_one(PictureRow, each.picture_id).taken_at) for each in chosen]
