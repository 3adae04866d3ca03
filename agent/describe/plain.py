"""The sentence that needs no model: who was there, which way they went, and for how long."""

from collections import Counter
from collections.abc import Sequence

from agent.vocabulary import KIND_OF_LABEL
from camera.activity import Track
from camera.labels import Label

NUMBERS = ("no", "one", "two", "three", "four", "five", "six")
"""Past these, a crowd's tracks are only roughly its individuals."""
CROSSING = 0.2
"""The share of the picture that a track must cover to be given a direction."""


def sentence_from_tracks(tracks: Sequence[Track]) -> str:
    if not tracks:
        return "Nothing was tracked."
    counts = Counter(track.label for track in tracks)
    names = [_count(label, number) for label, number in counts.most_common()]
    subject = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    lasted = _duration(max(track.end_s for track in tracks) - min(track.start_s for track in tracks))
    did = what_it_did(tracks[0]) if len(tracks) == 1 else f"were seen over {lasted}"
    return f"{subject[0].upper()}{subject[1:]} {did}."


def what_it_did(track: Track, verb: str | None = None, ride: Label | None = None) -> str:
    """Told from the track, with a verb such as "walking" if one is known."""
    lasted, heading = _duration(track.end_s - track.start_s), _heading(track)
    if ride:
        return f"rode {one(ride)} {heading or 'past'}"
    if verb == "standing":
        return f"was in view for {lasted}, standing"
    return f"was {verb or 'moving'} {heading}" if heading else f"was in view for {lasted}"


def one(name: str) -> str:
    name = KIND_OF_LABEL[Label.UNKNOWN].one if name == Label.UNKNOWN else name
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def _count(label: Label, number: int) -> str:
    if number == 1:
        return one(label)
    amount = NUMBERS[number] if number < len(NUMBERS) else f"about {number}"
    return f"{amount} {KIND_OF_LABEL[label].many}"


def _heading(track: Track) -> str | None:
    dx, dy = track.path[0].box.offset_to(track.path[-1].box) if track.path else (0.0, 0.0)
    if max(abs(dx), abs(dy)) < CROSSING:
        return None
    if abs(dx) >= abs(dy):
        return "from left to right" if dx > 0 else "from right to left"
    return "past"


def _duration(seconds: float) -> str:
    amount, unit = (max(round(seconds), 1), "second") if seconds < 90 else (round(seconds / 60), "minute")
    return f"{amount} {unit}{'' if amount == 1 else 's'}"
