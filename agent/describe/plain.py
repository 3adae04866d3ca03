"""The sentence that needs no model: who was there, which way they went, and for how long."""

from collections import Counter
from collections.abc import Sequence

from camera.activity import Track
from camera.labels import Label

NUMBERS = ("no", "one", "two", "three", "four", "five", "six")
"""Past these, a crowd's tracks are only roughly its individuals."""
PLURALS = {Label.PERSON: "people", Label.BUS: "buses", Label.UNKNOWN: "unidentified objects"}
CROSSING = 0.3
"""The share of the picture that a track must cover to be given a direction."""


def sentence_from_tracks(tracks: Sequence[Track]) -> str:
    if not tracks:
        return "Nothing was tracked."
    counts = Counter(track.label for track in tracks)
    names = [_count(label, number) for label, number in counts.most_common()]
    subject = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    lasted = _duration(max(track.end_s for track in tracks) - min(track.start_s for track in tracks))
    if len(tracks) > 1:
        sentence = f"{subject} were seen over {lasted}."
    elif heading := _heading(tracks[0]):
        sentence = f"{subject} moved {heading} over {lasted}."
    else:
        sentence = f"{subject} was in view for {lasted}."
    return sentence[0].upper() + sentence[1:]


def _count(label: Label, number: int) -> str:
    if number == 1:
        name = "unidentified object" if label == Label.UNKNOWN else label.value
        return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"
    amount = NUMBERS[number] if number < len(NUMBERS) else f"about {number}"
    return f"{amount} {PLURALS.get(label, f'{label}s')}"


def _heading(track: Track) -> str | None:
    if not track.path:
        return None
    (x0, y0), (x1, y1) = track.path[0].box.centre, track.path[-1].box.centre
    if max(abs(x1 - x0), abs(y1 - y0)) < CROSSING:
        return None
    if abs(x1 - x0) >= abs(y1 - y0):
        return "from left to right" if x1 > x0 else "from right to left"
    return "down the picture" if y1 > y0 else "up the picture"


def _duration(seconds: float) -> str:
    amount, unit = (max(round(seconds), 1), "second") if seconds < 90 else (round(seconds / 60), "minute")
    return f"{amount} {unit}{'' if amount == 1 else 's'}"
