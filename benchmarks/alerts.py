"""Times a webhook from the sending of a person's first frame, while scheduled work fills the engine."""

import argparse
import itertools
import json
import math
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks import scenes
from benchmarks.hardware import report
from benchmarks.harness import Installation, temporary_installation, wait_until
from benchmarks.sender import Sender
from gatepost.rpc.messages import RunScheduleRequest
from tests.support.webhook_server import WebhookServer

TARGET_S, GIVE_UP_S = 6.0, 11.0
CHECKS = ("every hour: is the table on fire?", "every hour: is the floor wet?")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entrances", type=int, default=4)
    count, visits = parser.parse_args().entrances, scenes.visits()
    with (
        temporary_installation() as site,
        Sender(visits.path, site.rtsp.url("door")) as sender,
        WebhookServer() as receiver,
    ):
        site.add_camera("door", site.rtsp.url("door"))
        site.run("rule", "add", "tell me if there is a person", "--yes")
        site.run("notify", "add", receiver.url, "--no-digests")
        checks = [json.loads(site.run("schedule", "add", text, "--yes", "--json"))["id"] for text in CHECKS]
        site.start()
        wait_until(lambda: site.is_watching("all"), "the camera to be fully decoded")
        with checking_continuously(site, checks) as runs:
            times_s = [time_entrance(sender, visits, receiver) for _ in range(count)]
    rows = {
        "camera": scenes.CAMERA,
        "webhook": ", ".join(f"{each:.2f}" if each < math.inf else "never" for each in times_s) + " s",
        "meanwhile": f"{len(runs)} periodic checks, of which {sum(runs)} failed",
        "last message": repr(receiver.messages[-1].body) if receiver.messages else "none",
    }
    return report(rows, f"each within {TARGET_S:g} s", met=max(times_s) <= TARGET_S and not any(runs))


def time_entrance(sender: Sender, visits: scenes.Visits, receiver: WebhookServer) -> float:
    soonest = len(sender.sent_s) + scenes.FPS
    number = next(n for n in itertools.count(soonest) if n % len(sender.frames) in visits.entrances)
    wait_until(lambda: len(sender.sent_s) > number, "the next visitor", step_s=0.05)
    while time.time() < (sent_s := sender.sent_s[number]) + GIVE_UP_S:
        if arrived := [
            m for m in receiver.messages if m.at_s > sent_s and m.title == "door: person" and m.pictures
        ]:
            return arrived[0].at_s - sent_s
        time.sleep(0.05)
    return math.inf


@contextmanager
def checking_continuously(site: Installation, checks: list[int]) -> Iterator[list[bool]]:
    """Runs two periodic checks in a loop, so that one always waits for the engine."""
    control, done, failures = site.control(), threading.Event(), []
    control.call(RunScheduleRequest(schedule_id=checks[0]))  # Loads the model.

    def repeat(key: int) -> None:
        while not done.is_set():
            failures.append(control.call(RunScheduleRequest(schedule_id=key)).failed)

    with ThreadPoolExecutor(len(checks)) as threads:
        running = threads.map(repeat, checks)
        try:
            yield failures
        finally:
            done.set()
    list(running)


if __name__ == "__main__":
    sys.exit(main())
