"""Times how long after a person's first frame is sent their event can be read from the store."""

import argparse
import io
import itertools
import math
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import av

from benchmarks import scenes
from benchmarks.hardware import report
from benchmarks.harness import Installation, temporary_installation, wait_until
from benchmarks.sender import Sender
from gatepost.rpc.messages import GenerateRequest

TARGET_S = 3.0
GIVE_UP_S = 9.0
POLL_S = 0.05
NUM_ASKERS = 2
"""One request always waits behind the running one, so the VLM is never idle."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entrances", type=int, default=4, help="how many to time in each condition")
    options = parser.parse_args()
    visits = scenes.visits()
    with temporary_installation() as site, Sender(visits.path, site.rtsp.url("door")) as sender:
        site.add_camera("door", site.rtsp.url("door"))
        site.start()
        wait_until(lambda: site.is_watching("all"), "the camera to be fully decoded")
        idle = [time_entrance(site, sender, visits) for _ in range(options.entrances)]
        with keeping_vlm_busy(site) as answers:
            busy = [time_entrance(site, sender, visits) for _ in range(options.entrances)]
    rows = {
        "camera": scenes.CAMERA,
        "VLM idle": f"{_listed(idle)}, but for describing these events",
        "VLM busy": f"{_listed(busy)}, while it gave {len(answers)} answers about a picture",
    }
    return report(rows, f"every event within {TARGET_S:g} s", met=max(idle + busy) <= TARGET_S)


def time_entrance(site: Installation, sender: Sender, visits: scenes.Visits) -> float:
    """Returns the next visitor's latency, which is infinite if they get no event of their own."""
    soonest = len(sender.sent_s) + scenes.FPS
    number = next(n for n in itertools.count(soonest) if n % len(sender.frames) in visits.entrances)
    wait_until(lambda: len(sender.sent_s) > number, "the next visitor", step_s=POLL_S)
    known = {event.id for event in site.agent.events(limit=2)}
    while (waited_s := time.time() - sender.sent_s[number]) < GIVE_UP_S:
        for event in site.agent.events(limit=1):
            if event.id not in known and any(track.label == "person" for track in event.tracks):
                return time.time() - sender.sent_s[number]
        time.sleep(POLL_S)
    print(f"No new event after {waited_s:.0f} s: {site.agent.camera_status()}", file=sys.stderr)
    return math.inf


@contextmanager
def keeping_vlm_busy(site: Installation) -> Iterator[list[str]]:
    with av.open(str(scenes.six_visitors())) as container:
        next(container.decode(video=0)).to_image().save(jpeg := io.BytesIO(), "JPEG")
    request = GenerateRequest(
        prompt="Describe this room in detail.", images=(jpeg.getvalue(),), max_tokens=48
    )
    control, done, answers = site.control(), threading.Event(), []
    control.call(request.model_copy(update={"max_tokens": 1}))  # Loads it.

    def ask() -> None:
        while not done.is_set():
            answers.append(control.call(request).text)

    with ThreadPoolExecutor(NUM_ASKERS) as threads:
        askers = [threads.submit(ask) for _ in range(NUM_ASKERS)]
        try:
            yield answers
        finally:
            done.set()
    for asker in askers:
        asker.result()


def _listed(latencies_s: list[float]) -> str:
    return ", ".join(f"{each:.2f}" if each < math.inf else "never" for each in latencies_s) + " s"


if __name__ == "__main__":
    sys.exit(main())
