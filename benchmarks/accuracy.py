"""Scores events, search and `look` against the labelled clips in GATEPOST_FOOTAGE, through the command line.

The folder's truth.json lists, for each clip, its `file`, its `activity` (label, start, end, count, and
`marginal` where it is too slight to insist on) and its `queries` (text, start, end).
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

import numpy as np

from camera.types import Label, family
from gatepost.ops.bench.results import describe_hardware
from gatepost.settings import load_settings

START = datetime(2026, 1, 1, tzinfo=UTC)
SLACK_S = 2.0
"""Labels are only this exact."""
TARGETS = {"recall": 0.9, "precision": 0.9, "counts": 0.8, "search": 0.85, "questions": 0.85}


@dataclass(frozen=True)
class Interval:
    kind: frozenset[Label] | None
    start_s: float
    end_s: float

    def moments(self) -> np.ndarray:
        return np.arange(self.start_s, self.end_s + 1e-9, 0.25)

    def holds(self, at_s: float, slack_s: float = 0.0) -> bool:
        return self.start_s - slack_s <= at_s <= self.end_s + slack_s


@dataclass
class Scores:
    recall: list[bool] = field(default_factory=list)
    precision: list[float] = field(default_factory=list)
    counts: list[bool] = field(default_factory=list)
    search: list[bool] = field(default_factory=list)
    questions: list[float] = field(default_factory=list)
    false_events: int = 0


def main() -> int:
    folder = load_settings().footage
    if folder is None or not (folder / "truth.json").is_file():
        sys.exit("Set GATEPOST_FOOTAGE to a folder of clips with a truth.json")
    clips, scores = json.loads((folder / "truth.json").read_text()), Scores()
    with tempfile.TemporaryDirectory() as data:
        for number, clip in enumerate(clips):
            place = ("--camera", f"camera {number}", "--start", START.isoformat())
            score_events(clip, run(data, "analyze", folder / clip["file"], *place)["events"], scores)
        for number, clip in enumerate(clips):
            for query in clip["queries"]:
                found = run(data, "search", query["text"], "--limit", "3")["results"]
                wanted = Interval(None, query["start"], query["end"])
                times = [seconds(match["at"]) for match in found if match["camera"] == f"camera {number}"]
                scores.search.append(any(wanted.holds(at_s, SLACK_S) for at_s in times))
            for question in clip["questions"]:
                said = run(data, "look", folder / clip["file"], question["text"], "--at", str(question["at"]))
                scores.questions.append(
                    0.5 if said["answer"] is None else said["answer"] == question["answer"]
                )
    print(f"hardware      {describe_hardware()}")
    for name in TARGETS:
        values = getattr(scores, name)
        print(f"{name:13} {fmean(values):.2f} over {len(values)}")
    print(f"false events  {scores.false_events}")
    met = not scores.false_events and all(fmean(getattr(scores, name)) >= at for name, at in TARGETS.items())
    print(f"target        {'met' if met else 'MISSED'}: {TARGETS}, and no false event")
    return 0 if met else 1


def score_events(clip: dict, events: list[dict], scores: Scores) -> None:
    truth = [(Interval(kind_of(a["label"]), a["start"], a["end"]), a) for a in clip["activity"]]
    tracks = [interval_of(track) for event in events for track in event["tracks"]]

    def is_labelled(at_s: float, kind: frozenset[Label] | None) -> bool:
        return any(kind in (None, real.kind) and real.holds(at_s, SLACK_S) for real, _ in truth)

    for event in events:
        print(f"{clip['file']} at {seconds(event['start']):.0f} s: {event['description']}")
        scores.false_events += not any(is_labelled(at_s, None) for at_s in interval_of(event).moments())
    if tracks:
        scores.precision.append(fmean(is_labelled(at_s, t.kind) for t in tracks for at_s in t.moments()))
    for real, label in truth:
        seen = [any(t.kind == real.kind and t.holds(at_s) for t in tracks) for at_s in real.moments()]
        if not label.get("marginal"):
            scores.recall.append(fmean(seen) >= 1 / 3)
    for kind in {real.kind for real, _ in truth}:
        counts = [
            None if label.get("marginal") else label["count"] for real, label in truth if real.kind == kind
        ]
        if all(counts):
            error = abs(sum(track.kind == kind for track in tracks) - sum(counts))
            scores.counts.append(error <= (sum(counts) / 4 if sum(counts) > 6 else 0))


def kind_of(label: str) -> frozenset[Label] | None:
    return None if label == Label.UNKNOWN else family(Label(label))


def interval_of(item: dict) -> Interval:
    return Interval(kind_of(item.get("label", Label.UNKNOWN)), seconds(item["start"]), seconds(item["end"]))


def seconds(moment: str) -> float:
    return (datetime.fromisoformat(moment) - START).total_seconds()


def run(data: str, *arguments: str | Path) -> dict:
    command = [sys.executable, "-m", "gatepost", *arguments, "--json"]
    done = subprocess.run(command, env=os.environ | {"GATEPOST_DATA": data}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


if __name__ == "__main__":
    sys.exit(main())
