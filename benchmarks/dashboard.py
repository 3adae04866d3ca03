"""Times the dashboard's pages over HTTP, with a login, in a generated store.

The store is that of `benchmarks.asking`, with a week of segments and an alert for one event in five.
"""

import argparse
import socket
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import httpx2

from benchmarks.asking import CAMERAS, NOW, fill, insert_rows, open_agent
from benchmarks.hardware import report
from benchmarks.llama import in_subprocess
from gatepost.server.http import serving_http
from tests.support.fake_system import FakeSystem, settings_service
from web.app import create_app
from web.context import Dashboard

MAX_S, ROUNDS = 0.2, 9
SEGMENT_S, RECORDED_DAYS = 60, 7
PAGES = {
    "/": "A person in",
    "/?camera=porch&label=cat": "A cat in",
    "/?day=2025-08-01": "A person in",
    "/?protected=true": "No event fits",
    "/?label=bus": "No event fits",
    "/alerts": "Someone came",
    "/alerts?camera=porch&label=cat&state=new": "Someone came",
    "/timeline?day=2026-06-29": 'class="mark-footage" d="M',
    "/timeline?day=2025-08-01": 'class="mark-alert" d="M',
}
"""Each page, with words that it must contain. A filter that matches nothing reads the most rows."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--within", default=Path.home(), help="a folder on a real disk; default: home")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.within, prefix="gatepost-dashboard-") as name:
        in_subprocess(fill, Path(name), options.events)
        add_alerts_and_segments(Path(name))
        times_s = measure(Path(name))
    rows = {"store": f"{options.events:,} events"}
    rows |= {
        page: f"{1000 * median(s):.0f} ms; the slowest {1000 * max(s):.0f}" for page, s in times_s.items()
    }
    return report(rows, f"each in {1000 * MAX_S:.0f} ms", met=max(map(median, times_s.values())) < MAX_S)


def add_alerts_and_segments(folder: Path) -> None:
    last, step = int(NOW.timestamp() * 1e6), SEGMENT_S * 10**6
    segments = [
        (camera, f"{camera}/{start}.mp4", start, start + step, 10**7, "quiet", start)
        for start in range(last - RECORDED_DAYS * 86_400 * 10**6, last, step)
        for camera in range(1, len(CAMERAS) + 1)
    ]
    with closing(sqlite3.connect(folder / "gatepost.db")) as store, store:
        insert_rows(store, "segments", "camera_id file start_at end_at size_bytes worth kept_since", segments)
        store.execute(
            "INSERT INTO alerts (kind, camera_id, event_id, start_at, title, reasons, severity, certainty,"
            " state, is_history, is_told, has_person, is_open)"
            " SELECT 'visit', camera_id, id, start_at, 'Someone came', '[]', 'warning', 'tracked',"
            " CASE id % 2 WHEN 0 THEN 'new' ELSE 'acknowledged' END, 0, 1, 1, 0 FROM events WHERE id % 5 = 0"
        )


def measure(folder: Path) -> dict[str, list[float]]:
    with open_agent(folder, write=True) as agent, socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = create_app(Dashboard(agent, FakeSystem(agent), settings_service(agent), url, clock=lambda: NOW))
        login = {"Authorization": f"Bearer {agent.tokens.create_api_token('benchmark', 'admin').token}"}
        with (
            serving_http(app, listener),
            httpx2.Client(base_url=url, headers=login, trust_env=False) as client,
        ):
            return {page: [timed(client, page) for _ in range(ROUNDS)] for page in PAGES}


def timed(client: httpx2.Client, page: str) -> float:
    started = time.perf_counter()
    if PAGES[page] not in client.get(page).raise_for_status().text:
        sys.exit(f"{page} does not show what it should, so its time means nothing")
    return time.perf_counter() - started


if __name__ == "__main__":
    sys.exit(main())
