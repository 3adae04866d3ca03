"""Replays a real model's recorded routing through several eviction policies."""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from benchmarks.hardware import report
from vlm_engine import Engine, Options
from vlm_engine.moe.cache import EvictionPolicy, ExpertCache
from vlm_engine.planning import catalog

MODEL = catalog.find_entry("granite").model
ANSWER_TOKENS = 96
SHARES = (0.125, 0.25, 0.5)
PROMPTS = (
    "Summarise this log: 08:02 a van stopped at the gate. 08:04 a courier left a parcel. 17:40 a car came.",
    "Write a Python function that merges overlapping intervals.",
    "Explique en français pourquoi le ciel est bleu.",
    "A train covers 180 km in 2.5 hours. Work out its speed in metres a second, step by step.",
    "Tell a short story about a fox that visits a garden every night.",
)
"""The policy was chosen on these. benchmarks.streaming judges it on others."""


@dataclass(frozen=True)
class Step:
    layer: int
    picks: np.ndarray
    keys: list[int]

    @property
    def is_decoding(self) -> bool:
        return len(self.picks) == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    engine = Engine(parser.parse_args().model, Options(4, prefix_cache_bytes=0, expert_cache_bytes=10**12))
    with recording() as steps:
        for prompt in PROMPTS:
            engine.generate(prompt, (), ANSWER_TOKENS)
    layout = engine._get_runner().model.experts.reader.layout
    policies = {
        "least recently used": least_recent,
        "least often used": least_often,
        "most used, pinned with hindsight": pinned,
        "ours": lambda steps, size: ours(steps, size, layout.layers, layout.count),
        "Belady's optimum": farthest,
    }
    sizes = [int(share * layout.layers * layout.count) for share in SHARES]
    rates = {name: [policy(steps, size) for size in sizes] for name, policy in policies.items()}
    rows = {"model": engine.model, "cached": "  ".join(f"{share:5.1%}" for share in SHARES)}
    rows |= {name: "  ".join(f"{rate:5.1%}" for rate in each) for name, each in rates.items()}
    *rivals, own, _ = (each[SHARES.index(0.25)] for each in rates.values())
    return report(rows, "the best hit rate in decoding of the first four, at 25%", met=own >= max(rivals))


@contextmanager
def recording() -> Iterator[list[Step]]:
    steps, request = [], ExpertCache.request

    def noting(cache: ExpertCache, layer: int, picks: np.ndarray, guesses: np.ndarray | None) -> None:
        keys = dict.fromkeys((picks.ravel() + layer * cache.reader.layout.count).tolist())
        steps.append(Step(layer, picks.copy(), list(keys)))
        request(cache, layer, picks, guesses)

    with mock.patch.object(ExpertCache, "request", noting):
        yield steps


def pinned(steps: Sequence[Step], size: int) -> float:
    """Returns the hit rate of pinning the most used experts, which has no cold start or spare slots."""
    counts = Counter(key for step in steps if step.is_decoding for key in step.keys)
    return sum(count for _, count in counts.most_common(size)) / counts.total()


def ours(steps: Sequence[Step], size: int, layers: int, count: int) -> float:
    slots, hits = EvictionPolicy(layers, count, size), []
    for step in steps:
        slots.record(step.layer, step.picks)
        held = [slot for key in step.keys if (slot := slots.find(key)) is not None]
        slots.admit([key for key in step.keys if slots.find(key) is None], held)
        hits.append(len(held))
    return _rate(steps, hits)


def least_recent(steps: Sequence[Step], size: int) -> float:
    return _replay(steps, size, lambda now, key, before: now)


def least_often(steps: Sequence[Step], size: int) -> float:
    return _replay(steps, size, lambda now, key, before: before + 1)


def farthest(steps: Sequence[Step], size: int) -> float:
    """Returns the hit rate of evicting the expert whose next use is farthest away."""
    next_use, soonest = {}, {}
    for now, step in reversed(list(enumerate(steps))):
        next_use |= {(now, key): soonest.get(key, math.inf) for key in step.keys}
        soonest |= dict.fromkeys(step.keys if step.is_decoding else (), now)
    return _replay(steps, size, lambda now, key, before: -next_use[now, key])


def _replay(steps: Sequence[Step], size: int, value: Callable[[int, int, float], float]) -> float:
    held, scores_by_key, hits = set(), Counter(), []
    for now, step in enumerate(steps):
        for key in step.keys:
            scores_by_key[key] = value(now, key, scores_by_key[key])
        hits.append(len(held.intersection(step.keys)))
        others = sorted(held.difference(step.keys), key=scores_by_key.__getitem__, reverse=True)
        held = {*step.keys, *others[: size - len(step.keys)]}
    return _rate(steps, hits)


def _rate(steps: Sequence[Step], hits: list[int]) -> float:
    decoded = [(hit, len(step.keys)) for step, hit in zip(steps, hits, strict=True) if step.is_decoding]
    return sum(hit for hit, _ in decoded) / sum(needed for _, needed in decoded)


if __name__ == "__main__":
    sys.exit(main())
