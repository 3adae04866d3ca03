"""Kills Gatepost at random moments, and counts the video and the events that each kill cost."""

import argparse
import os
import random
import signal
import sys
import time
from collections import defaultdict
from dataclasses import dataclass

import av

from benchmarks import scenes
from benchmarks.hardware import report
from benchmarks.harness import Installation, temporary_installation, wait_until
from benchmarks.sender import Sender
from camera.recording.segments import SegmentError, is_being_written, read_segment, segment_paths, start_of

TARGET_S = 1.0
VICTIMS = (
    "group",
    "recorder",
    "server",
    "group",
    "perception",
    "recorder",
    "group",
    "server",
    "engine",
    "group",
)
MAX_WAIT_S = 6.0
TAIL_BYTES = 48
"""Enough of a frame's end to know it by. RTSP may change how it begins."""


@dataclass(frozen=True)
class Round:
    victim: str
    recording_from_s: float
    killed_s: float
    events: set[int]
    """The events that could be read just before the kill."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with temporary_installation() as site, Sender(scenes.visits().path, site.rtsp.url("door")) as sender:
        site.add_camera("door", site.rtsp.url("door"))
        site.start()
        wait_until(site.agent.events, "a first event")
        rounds = [
            kill(site, VICTIMS[number % len(VICTIMS)], rng.uniform(0, MAX_WAIT_S))
            for number in range(options.rounds)
        ]
        wait_until(site.is_watching, "watching to resume")
        site.stop()
        recorded, kept = recorded_frames(site, sender), stored_events(site)
    losses_s = defaultdict(list)
    for each in rounds:
        due = {n for n, at_s in enumerate(sender.sent_s) if each.recording_from_s <= at_s <= each.killed_s}
        losses_s[each.victim].append(len(due - recorded) / scenes.FPS)
    seen = set().union(*(each.events for each in rounds))
    rows = {"camera": scenes.CAMERA, "rounds": f"{len(rounds)}, with --seed {options.seed}"}
    rows |= {
        f"kill {victim}": f"lost {', '.join(f'{s:.2f}' for s in each)} s" for victim, each in losses_s.items()
    }
    rows["events"] = f"{len(seen)} stored before a kill, {len(seen - kept)} lost"
    met = max(map(max, losses_s.values())) <= TARGET_S and seen <= kept
    return report(rows, f"each kill loses at most {TARGET_S:g} s of what was sent, and no event", met=met)


def kill(site: Installation, victim: str, after_s: float) -> Round:
    wait_until(lambda: _recording_from_s(site), "recording to resume", 60, step_s=0.05)
    recording_from_s = _recording_from_s(site) or time.time()
    processes = site.processes()
    time.sleep(after_s)
    events = stored_events(site)
    killed_s = time.time()
    if victim == "group":
        os.killpg(site.server.pid, signal.SIGKILL)
    else:
        processes[victim].kill()
    if victim in ("group", "server"):
        site.server.wait()
        site.start()
    else:
        wait_until(lambda: not processes[victim].is_running(), f"the {victim} to exit", 60, step_s=0.05)
    return Round(victim, recording_from_s, killed_s, events)


def _recording_from_s(site: Installation) -> float | None:
    for path in filter(is_being_written, segment_paths(site.data)):
        try:
            return read_segment(path).start_s
        except SegmentError:
            return None  # It has no frame yet.
    return None


def stored_events(site: Installation) -> set[int]:
    """Returns the ids of the stored events. An event whose snapshot has gone raises `NotFound`."""
    return {e.id for e in site.agent.events() if site.agent.snapshot_path(e.id).stat().st_size}


def recorded_frames(site: Installation, sender: Sender) -> set[int]:
    """The numbers of the sent frames that are in a file, whole."""
    in_loop = {frame[-TAIL_BYTES:]: number for number, frame in enumerate(sender.frames)}
    if len(in_loop) < len(sender.frames):
        sys.exit("Two frames of the scene cannot be told apart")
    found = set()
    for path in segment_paths(site.data):
        try:
            read_segment(path)
        except SegmentError as error:
            print(f"Counted as lost: {error}", file=sys.stderr)
            continue
        with av.open(str(path)) as container:
            for packet in container.demux(video=0):
                if (first := in_loop.get(bytes(packet)[-TAIL_BYTES:])) is not None:
                    at_s = start_of(path) + float(packet.pts * packet.time_base)
                    repeats = range(first, len(sender.sent_s), len(sender.frames))
                    found.add(min(repeats, key=lambda number: abs(sender.sent_s[number] - at_s)))
    return found


if __name__ == "__main__":
    sys.exit(main())
