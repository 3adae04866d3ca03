"""Simulates a user who keeps using the dashboard, and often disconnects in the middle of a stream."""

import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass

import httpx2

from benchmarks.soak.faults import Fault

PAGES = ("/", "/alerts", "/live", "/timeline", "/system", "/digests", "/metrics", "/api/events.csv")
QUESTIONS = (
    "how many people came in the last hour",
    "when was someone last at the door",
    "a person in a dark jacket",
    "what happened in the hall today",
    "is anyone in the shed now",
    "was anyone carrying something today",
)
TIMEOUT_S = 300


@dataclass(frozen=True)
class Reply:
    path: str
    status: int
    start_s: float
    end_s: float


class Traffic:
    def __init__(self, url: str, token: str, cameras: list[str]) -> None:
        login = {"Authorization": f"Bearer {token}"}
        self._client = httpx2.Client(base_url=url, headers=login, timeout=TIMEOUT_S, trust_env=False)
        self._cameras, self._questions = cameras, itertools.cycle(QUESTIONS)
        self._replies: list[Reply] = []

    def browse(self) -> None:
        camera = f"/api/cameras/{random.choice(self._cameras)}"
        paths = [*PAGES, "/api/updates", f"{camera}/picture", f"{camera}/video"]
        if (listing := self._client.get("/api/events")).is_success and (events := listing.json()["events"]):
            event = f"/events/{random.choice(events)['id']}"
            paths += [event, f"/api{event}/snapshot", f"/api{event}/clip"]
        self._send("GET", random.choice(paths))

    def ask(self) -> None:
        self._send("POST", "/api/ask", {"text": next(self._questions)})

    def _send(self, method: str, path: str, body: object = None) -> None:
        start_s = time.time()
        try:
            with self._client.stream(method, path, json=body) as reply:
                status, pieces = reply.status_code, reply.iter_bytes()
                list(itertools.islice(pieces, 1 if path.endswith(("/updates", "/video")) else None))
        except httpx2.TransportError:
            status = 0
        self._replies.append(Reply(path, status, start_s, time.time()))

    def problems(self, faults: list[Fault]) -> list[str]:
        """During a fault a request may be turned down, with a reason. It may never crash or hang."""

        def is_expected(reply: Reply) -> bool:
            return reply.status not in (0, 500) and any(f.covers(reply.end_s, reply.start_s) for f in faults)

        bad = Counter(
            (reply.path, reply.status)
            for reply in self._replies
            if (reply.status == 0 or reply.status >= 500) and not is_expected(reply)
        )
        return [f"{path} gave {status or 'no answer'} {count} times" for (path, status), count in bad.items()]

    def rows(self) -> dict[str, str]:
        rows = {}
        for name, is_question in (("requests", False), ("questions", True)):
            counts = Counter(
                each.status for each in self._replies if (each.path == "/api/ask") == is_question
            )
            rows[name] = ", ".join(f"{count} gave {status}" for status, count in sorted(counts.items()))
        return rows
