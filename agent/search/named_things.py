"""Things that an owner has named, such as "our car"."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import reduce

from sqlmodel import Session, col, delete, select

from agent.errors import BadInput, NotFound
from agent.footage.cutting import privacy_of
from agent.footage.pictures import masked_activity
from agent.results import NamedThing
from agent.search.similar import MOST_EXAMPLES, Sample
from agent.site import Site
from agent.store.events import event_row
from agent.store.tables import CameraRow, ExampleRow
from agent.vocabulary import KIND_OF_WORD, split_words
from camera.activity import Activity, Track
from camera.box import Box
from camera.labels import Label, family
from camera.masks import covered_pixels
from camera.names import is_plain_text
from camera.pictures import CROP_MARGIN, surround

MOST_NAMES = 200
MAX_NAME_CHARS = 100
_GRID = (360, 640)


def give_name(site: Site, name: str, event_id: int, place: int | None) -> NamedThing:
    """Naming it again adds a view of it, and drops the oldest past `MOST_EXAMPLES`."""
    name, folded = " ".join(name.split()), _fold(name)
    if not folded or len(name) > MAX_NAME_CHARS or not is_plain_text(name):
        raise BadInput(f"a name needs a letter or digit, and at most {MAX_NAME_CHARS} printable characters")
    if folded in KIND_OF_WORD:
        raise BadInput(f'"{name}" means any {KIND_OF_WORD[folded].one}: try "our {name}"')
    with site.database.write() as session:
        earlier = _examples(session, folded)
        kinds = [KIND_OF_WORD[word] for word in folded.split() if word in KIND_OF_WORD]
        labels = {
            kin
            for each in [Label(e.label) for e in earlier] or [*(kinds[-1].labels if kinds else ())]
            for kin in family(each)
        }
        track = _chosen(masked_activity(site, session, event_id), event_id, place, labels)
        if earlier and track.label not in labels:
            raise BadInput(f"{earlier[0].name} is a {earlier[0].label}, but that is a {track.label}")
        if not earlier and len(list_names(session)) >= MOST_NAMES:
            raise BadInput(f"there may be at most {MOST_NAMES} names")
        for old in [each for each in earlier if each.event_id == event_id] or earlier[: 1 - MOST_EXAMPLES]:
            session.delete(old)
        session.add(
            ExampleRow(
                name=name,
                folded_name=folded,
                label=track.label,
                event_id=event_id,
                camera_id=event_row(session, event_id).camera_id,
                region=list(astuple(_region(track))),
                jpeg=track.crops[0].jpeg,
            )
        )
        return next(each for each in list_names(session) if _fold(each.name) == folded)


def list_names(session: Session) -> list[NamedThing]:
    found: dict[str, NamedThing] = {}
    columns = select(ExampleRow.folded_name, ExampleRow.name, ExampleRow.label, ExampleRow.event_id)
    for folded, name, label, event_id in session.exec(columns.order_by(col(ExampleRow.id))):
        found.setdefault(folded, NamedThing(name=name, label=Label(label), event_ids=[])).event_ids.append(
            event_id
        )
    return [found[folded] for folded in sorted(found)]


def forget_name(session: Session, name: str) -> None:
    _known(session, name)
    session.exec(delete(ExampleRow).where(col(ExampleRow.folded_name) == _fold(name)))


def sample_of_name(site: Site, session: Session, name: str) -> Sample:
    """Without any crop that a privacy mask touches, which may have been drawn since."""
    examples, clear = _known(session, name), []
    for each in examples:
        privacy = privacy_of(site, session, session.get_one(CameraRow, each.camera_id).name)
        if not (privacy and covered_pixels(privacy, *_GRID)[Box(*each.region).pixels(_GRID)].any()):
            clear.append(each.jpeg)
    if not clear:
        raise NotFound(f"the pictures of {name} are at a privacy mask: name it again, in another event")
    return Sample(clear, Label(examples[0].label))


def _known(session: Session, name: str) -> Sequence[ExampleRow]:
    if not (examples := _examples(session, _fold(name))):
        raise NotFound(f"nothing is named {name}")
    return examples


def _region(track: Track) -> Box:
    """Where its crop may have been cut, in a frame of any usual shape."""
    near = sorted(track.path, key=lambda seen: abs(seen.at_s - track.crops[0].at_s))[:2]
    return reduce(
        Box.union, (surround(seen.box, shape, CROP_MARGIN) for seen in near for shape in (_GRID, _GRID[::-1]))
    )


def _chosen(activity: Activity, event_id: int, place: int | None, labels: set[Label]) -> Track:
    tracks = sorted(activity.tracks, key=lambda track: track.start_s)
    if place is not None and not 1 <= place <= len(tracks):
        raise BadInput(f"event {event_id} has tracks 1 to {len(tracks)}, and no track {place}")
    fitting = [tracks[place - 1]] if place else [t for t in tracks if t.label in labels] or tracks
    if len(fitting) > 1:
        choices = ", ".join(f"{n} ({t.label}, from {t.start_s:.0f} s)" for n, t in enumerate(tracks[:10], 1))
        raise BadInput(f"event {event_id} has several tracks, so say which: {choices}")
    if not (fitting and fitting[0].crops):
        raise BadInput(f"event {event_id} has no close view of that")
    return fitting[0]


def _examples(session: Session, folded: str) -> Sequence[ExampleRow]:
    return session.exec(
        select(ExampleRow).where(ExampleRow.folded_name == folded).order_by(col(ExampleRow.id))
    ).all()


def _fold(name: str) -> str:
    return " ".join(split_words(name))
