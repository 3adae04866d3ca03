"""Times search and counts in a generated store, with a stand-in for the models that takes no time.

Each event has one or two tracks, and six embedded pictures. The vectors are random, in clusters around one
common direction, as SigLIP2's are. A store of 100,000 events takes 3 GB of disk, and is removed afterwards.
"""

import argparse
import json
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from agent.db.vectors import update_index
from agent.inference.requests import Embeddings, EmbedText, InferenceRequest
from agent.query.question import Question
from agent.service import Agent
from benchmarks.hardware import peak_rss_mb, report
from benchmarks.llama import in_subprocess
from gatepost.planning.budget import divide_memory

NOW = datetime(2026, 6, 30, 12, tzinfo=UTC)
DAYS, PICTURES, WIDTH, BATCH, ROUNDS = 365, 6, 768, 2000, 5
MAX_S_FOR_100K = 0.3
CAMERAS = ("porch", "drive", "yard", "gate", "garage", "lane", "shop", "hall")
LABELS = {"person": 0.55, "car": 0.3, "truck": 0.05, "dog": 0.05, "cat": 0.05}
COLOURS = ("red", "blue", "white", "black", "grey", "green")
QUESTIONS = (
    "how many people came yesterday",
    "how many cars on the drive last month",
    "how many people after 6pm this year",
    "how many people came",
    "how many events on the porch",
    "busiest hour last week",
    "busiest hour for cars",
    "when did the last truck come",
)
FORMS = {
    "average people per day": Question(intent="average", labels=["person"], per="day"),
    "usual time of the first car": Question(intent="typical_time", labels=["car"], pick="first"),
    "longest time with no truck": Question(intent="absent", labels=["truck"], pick="most"),
    "most cars at once": Question(intent="count", labels=["car"], measure="at_once"),
    "longest stay of a dog": Question(intent="how_long", labels=["dog"], pick="most"),
    "people today against usual": Question(intent="compare", labels=["person"], versus="usual"),
    "trend of cars": Question(intent="compare", labels=["car"], versus="trend"),
}
SEARCHES = (
    "red car on the drive last week",
    "person in red on the porch",
    "white truck this month",
    "person in red",
)


class InstantModels:
    def submit(self, request: InferenceRequest[Any]) -> Any:
        assert isinstance(request, EmbedText)
        vector = np.random.default_rng(len(request.text)).standard_normal((1, WIDTH), np.float32)
        return Embeddings("random", vector / np.linalg.norm(vector))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--within", default=Path.home(), help="a folder on a real disk; default: home")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.within, prefix="gatepost-asking-") as name:
        in_subprocess(fill, Path(name), options.events)
        times_s, grown_mb = in_subprocess(measure, Path(name))
        size = sum(file.stat().st_size for file in Path(name).iterdir())
    max_s, max_mb = (
        MAX_S_FOR_100K * max(1, options.events / 100_000),
        divide_memory(6 * 10**9, 2).server / 1e6,
    )
    rows = {"store": f"{options.events:,} events in {size / 1e9:.1f} GB"}
    rows |= {text: f"{1000 * seconds:.0f} ms" for text, seconds in times_s.items()}
    rows["memory"] = f"the peak grew by {grown_mb:.0f} MB"
    met = max(times_s.values()) < max_s and grown_mb < max_mb
    return report(rows, f"each in {1000 * max_s:.0f} ms, and in the server's {max_mb:.0f} MB", met=met)


def open_agent(folder: Path, *, write: bool) -> Agent:
    return Agent(
        folder, lambda: ZoneInfo("Europe/London"), InstantModels(), None, write=write, clock=lambda: NOW
    )


def measure(folder: Path) -> tuple[dict[str, float], float]:
    with open_agent(folder, write=False) as agent:
        before_mb = peak_rss_mb()
        times_s = {f"ask: {text}": timed(lambda text=text: agent.ask(text).count) for text in QUESTIONS}
        times_s |= {
            f"ask: {name}": timed(lambda form=form: agent.ask(form).count) for name, form in FORMS.items()
        }
        times_s |= {
            f"search: {text}": timed(lambda text=text: agent.search(text).results) for text in SEARCHES
        }
    return times_s, peak_rss_mb() - before_mb


def timed(work: Callable[[], object]) -> float:
    times_s = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        if not work():
            sys.exit("A question found nothing, so its time means nothing")
        times_s.append(time.perf_counter() - started)
    return median(times_s)


def fill(folder: Path, count: int) -> None:
    last = int(NOW.timestamp() * 1e6)
    first, rng = last - DAYS * (timedelta(days=1) // timedelta(microseconds=1)), np.random.default_rng(0)
    centres = rng.standard_normal(WIDTH, np.float32) * 1.5 + rng.standard_normal((4096, WIDTH), np.float32)
    with open_agent(folder, write=True) as agent, closing(sqlite3.connect(folder / "gatepost.db")) as store:
        store.execute("PRAGMA synchronous=OFF")
        insert = partial(insert_rows, store)
        insert("cameras", "name folded_name", [(name, name) for name in CAMERAS])
        insert(
            "spans",
            "camera_id state start_at end_at",
            [(n + 1, "watched", first, last) for n in range(len(CAMERAS))],
        )
        starts = np.linspace(first, last - 10**8, count).astype(np.int64).tolist()
        for at in range(0, count, BATCH):
            add_events(insert, dict(enumerate(starts[at : at + BATCH], at + 1)), centres, rng)
            store.commit()
            for _ in range(2):
                with agent._database.write() as session:
                    update_index(session)


def add_events(
    insert: Callable[..., None], starts: dict[int, int], centres: np.ndarray, rng: np.random.Generator
) -> None:
    events, texts, tracks, pictures = [], [], [], []
    path = json.dumps([[0.25 * n, 0.1234, 0.2345, 0.3456, 0.4567] for n in range(20)])
    labels = iter(rng.choice(list(LABELS), 2 * len(starts), p=list(LABELS.values())).tolist())
    for key, start in starts.items():
        own, end = [next(labels) for _ in range(1 + key % 2)], start + 20 * 10**6
        text = f"A {own[0]} in {COLOURS[rng.integers(len(COLOURS))]} was moving from left to right."
        events.append((key, int(rng.integers(len(CAMERAS))) + 1, start, end, text, "model", 0, 0, 0, 0))
        texts.append((key, text, " ".join(own)))
        tracks += [(key, label, 0.9, start, end, path) for label in own]
        pictures += [((key - 1) * PICTURES + n + 1, key, "frame", n, start, "") for n in range(PICTURES)]
    vectors = centres[rng.integers(len(centres), size=len(starts))].repeat(PICTURES, axis=0)
    vectors += rng.random(vectors.shape, np.float32) * 2 - 1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    flags = "size_bytes kept_since is_ongoing is_protected"
    insert("events", f"id camera_id start_at end_at description described_by {flags}", events)
    insert("event_text", "rowid description labels", texts)
    insert("tracks", "event_id label confidence start_at end_at path", tracks)
    insert("pictures", "id event_id kind rank taken_at file", pictures)
    insert(
        "embeddings",
        "picture_id model vector",
        [(p[0], "random", v.tobytes()) for p, v in zip(pictures, vectors, strict=True)],
    )


def insert_rows(store: sqlite3.Connection, table: str, columns: str, rows: list[tuple]) -> None:
    marks = ", ".join("?" * len(rows[0]))
    store.executemany(f"INSERT INTO {table} ({', '.join(columns.split())}) VALUES ({marks})", rows)


if __name__ == "__main__":
    sys.exit(main())
