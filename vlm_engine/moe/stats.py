"""Counters and traces of expert streaming."""

from __future__ import annotations

import json
import operator
import threading
import time
from dataclasses import dataclass, field, fields
from typing import Any

from vlm_engine.errors import ModelError

MAX_SPANS = 100_000


def check_cache_size(cache_bytes: int, layer_bytes: int) -> None:
    """Raises unless the cache can hold one layer's experts, since a chunk of a prompt may need them all."""
    if layer_bytes > cache_bytes:
        raise ModelError(
            f"An expert cache of {cache_bytes / 10**6:g} MB is too small: "
            f"it must hold one layer's experts, which take {-(-layer_bytes // 10**6)} MB"
        )


@dataclass(frozen=True)
class ExpertUse:
    """Counters of expert streaming.

    An expert counts once for each step, however many of its tokens pick it.
    """

    tokens: int = 0
    hits: int = 0
    """Experts that were in the cache."""
    prefetched: int = 0
    """Experts whose read had been started by a prediction."""
    misses: int = 0
    """Experts that were read only once they were needed."""
    read_bytes: int = 0
    wasted_bytes: int = 0
    """The part of `read_bytes` that was spent on wrong predictions."""
    stalled_s: float = 0.0
    """The time spent waiting for the disk."""
    hit_rate: float = field(default=0.0, init=False)
    bytes_per_token: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        """Computes the ratios. They are fields so that they are in the JSON too."""
        object.__setattr__(self, "hit_rate", self.hits / max(1, self.hits + self.prefetched + self.misses))
        object.__setattr__(self, "bytes_per_token", self.read_bytes / max(1, self.tokens))

    def __add__(self, other: ExpertUse) -> ExpertUse:
        return ExpertUse(*map(operator.add, self._counters(), other._counters()))

    def __sub__(self, other: ExpertUse) -> ExpertUse:
        return ExpertUse(*map(operator.sub, self._counters(), other._counters()))

    def _counters(self) -> list[Any]:
        return [getattr(self, each.name) for each in fields(self) if each.init]


class Trace:
    """A timeline of reading and computing, for Perfetto.

    It keeps the first `MAX_SPANS` spans, and counts the rest.
    """

    def __init__(self) -> None:
        self.spans: list[tuple[str, str, float, float, dict[str, object]]] = []
        """The thread, the name, the start and the end in seconds, and details."""
        self.num_dropped = 0
        self._origin_s = time.perf_counter()

    def add(self, name: str, start_s: float, end_s: float, **details: object) -> None:
        """Adds a span to the calling thread's track. The times are from `time.perf_counter`."""
        if len(self.spans) >= MAX_SPANS:
            self.num_dropped += 1
            return
        self.spans.append(
            (threading.current_thread().name, name, start_s - self._origin_s, end_s - self._origin_s, details)
        )

    def to_json(self) -> str:
        """Returns it in Chrome's JSON trace format."""
        spans = list(self.spans)
        tracks = {name: number for number, name in enumerate(sorted({span[0] for span in spans}), 1)}
        events: list[dict[str, object]] = [
            {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": name}}
            for name, number in tracks.items()
        ]
        for thread, name, start_s, end_s, details in spans:
            start, end = round(start_s * 1e6), round(end_s * 1e6)
            place = {"pid": 1, "tid": tracks[thread], "ts": start, "dur": end - start}
            events.append({"ph": "X", "name": name, **place, "args": details})
        document = {"traceEvents": events, "otherData": {"dropped": self.num_dropped}}
        return json.dumps(document, separators=(",", ":"))
