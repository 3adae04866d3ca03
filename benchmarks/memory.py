"""Measures all of Gatepost's memory on a 6 GB host: two busy cameras, searches and questions."""

import argparse
import json
import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import scenes
from benchmarks.hardware import report
from benchmarks.harness import Installation, memory_mb, temporary_installation, wait_until

MEMORY = "6GB"
MAX_MB = 3000
MAX_ERROR = 0.15
SAMPLE_S = 0.1
CAMERAS = ("door", "hall")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3)
    options = parser.parse_args()
    os.environ["GATEPOST_MEMORY"] = MEMORY
    done = threading.Event()
    with temporary_installation() as site, ThreadPoolExecutor(1) as watcher:
        for name, video in zip(CAMERAS, (scenes.visits().path, scenes.six_visitors()), strict=True):
            site.add_camera(name, site.rtsp.publish(name, video))
        plan = json.loads(site.run("plan", "--json"))
        site.start()
        peak = watcher.submit(find_peak, site.processes(), done)
        try:
            rounds = keep_asking(site, options.minutes * 60)
        finally:
            done.set()
        events, restarts = site.agent.events(), sum(child.restarts for child in site.children())
    parts, described = peak.result(), sum(event.described_by == "model" for event in events)
    total, cameras = sum(parts.values()), Counter(event.camera for event in events)
    error = plan["peak_mb"] / total - 1
    rows = {
        "work": f"events {dict(cameras)}, {described} described; {rounds} searches and questions",
        "plan": f"{plan['model']}, {plan['peak_mb']} MB: {plan['parts_mb']}",
        "summed PSS": f"{total:.0f} MB at its peak: {', '.join(f'{n} {mb:.0f}' for n, mb in parts.items())}",
        "estimate": f"{error:+.1%}",
    }
    was_busy = described and len(cameras) == len(CAMERAS) and not restarts
    met = bool(was_busy) and total < MAX_MB and abs(error) <= MAX_ERROR
    return report(rows, f"under {MAX_MB} MB, with the plan's estimate within {MAX_ERROR:.0%}", met=met)


def keep_asking(site: Installation, seconds: float) -> int:
    wait_until(lambda: any(e.described_by == "model" for e in site.agent.events()), "a description", step_s=1)
    rounds, deadline = 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        snapshot = site.agent.snapshot_path(next(e.id for e in site.agent.events() if not e.ongoing))
        site.run("search", "a person in a dark jacket")
        site.run("ask", "how many people came today")
        site.run("choose", "Is anyone carrying something?", "--image", str(snapshot))
        rounds += 1
    return rounds


def find_peak(processes: dict[str, psutil.Process], done: threading.Event) -> dict[str, float]:
    """Each process's share of the highest sum. The commands that ask are Gatepost's processes too."""
    peak: dict[str, float] = {}
    while not done.wait(SAMPLE_S):
        now = {name: memory_mb(process) for name, process in processes.items()}
        now["command"] = sum(map(_command_mb, set(psutil.Process().children()) - set(processes.values())))
        peak = max(peak, now, key=lambda parts: sum(parts.values()))
    return peak


def _command_mb(process: psutil.Process) -> float:
    try:
        return memory_mb(process) if "gatepost" in process.cmdline() else 0
    except psutil.NoSuchProcess:
        return 0


if __name__ == "__main__":
    sys.exit(main())
