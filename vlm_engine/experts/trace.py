"""A timeline of reads and of computing, in the JSON trace format that Perfetto opens."""

import json
import threading
import time

MOST_SPANS = 100_000


class Trace:
    """It keeps the first `MOST_SPANS`, and counts the rest."""

    def __init__(self) -> None:
        self.spans: list[tuple[str, str, float, float, dict[str, object]]] = []
        """The thread, the name, the start and the end in seconds, and details."""
        self.num_dropped = 0
        self._zero = time.perf_counter()

    def add(self, name: str, began: float, ended: float, **details: object) -> None:
        """On the calling thread's track, with times from `time.perf_counter`."""
        if len(self.spans) >= MOST_SPANS:
            self.num_dropped += 1
            return
        self.spans.append(
            (threading.current_thread().name, name, began - self._zero, ended - self._zero, details)
        )

    def to_json(self) -> str:
        spans = list(self.spans)
        tracks = {name: number for number, name in enumerate(sorted({span[0] for span in spans}), 1)}
        events: list[dict[str, object]] = [
            {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": name}}
            for name, number in tracks.items()
        ]
        for thread, name, began, ended, details in spans:
            start, end = round(began * 1e6), round(ended * 1e6)
            place = {"pid": 1, "tid": tracks[thread], "ts": start, "dur": end - start}
            events.append({"ph": "X", "name": name, **place, "args": details})
        document = {"traceEvents": events, "otherData": {"dropped": self.num_dropped}}
        return json.dumps(document, separators=(",", ":"))
