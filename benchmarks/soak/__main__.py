"""Four cameras, questions and dashboard traffic, with camera drops, engine kills, locks and a full disk."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import scenes
from benchmarks.hardware import report
from benchmarks.harness import Installation, temporary_installation, wait_until
from benchmarks.soak.faults import Fault, FaultInjector
from benchmarks.soak.resources import ResourceMonitor
from benchmarks.soak.stored_data import StoredDataCheck
from benchmarks.soak.threads import repeating
from benchmarks.soak.traffic import Traffic
from tests.support.webhook_server import WebhookServer

DISK_SIZE = "4g"
SAMPLE_S = 3
INSIDE = "SOAK_HAS_NAMESPACE"
TARGET = "nothing stored is lost, no 500, and memory, threads and descriptors stay flat"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if INSIDE not in os.environ:
        if sys.platform != "linux":
            sys.exit("This needs Linux, where it can make a small disk of its own to fill")
        command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __package__, *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {INSIDE: "1"})
    with small_disk() as disk, temporary_installation(disk) as site, WebhookServer() as receiver:
        videos = {"door": scenes.visits().path, "hall": scenes.six_visitors()}
        videos |= dict.fromkeys(("shed", "yard"), scenes.empty_room())
        for name, video in videos.items():
            site.add_camera(name, site.rtsp.publish(name, video))
        site.run("rule", "add", "tell me if there is a person", "--yes")
        site.run("notify", "add", receiver.url, "--no-digests")
        token = json.loads(site.run("token", "create", "soak", "--json"))["token"]
        site.start(min_free="200MB", memory="6GB")
        wait_until(site.is_watching, "every camera to be watched")
        faults = FaultInjector(site, videos, disk, random.Random(options.seed))
        rows, problems = soak(site, faults, Traffic(site.url, token, list(videos)), options.minutes * 60)
        rows["messages"] = f"{len(receiver.messages)} reached the webhook"
        problems += [] if receiver.messages else ["no message was sent"]
    rows = {"run": f"{options.minutes:g} min, with --seed {options.seed}", **rows}
    return report(rows | {"problems": "; ".join(problems[:20]) or "none"}, TARGET, met=not problems)


@contextmanager
def small_disk() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gatepost-soak-") as name:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_SIZE}", "tmpfs", name], check=True)
        try:
            yield Path(name)
        finally:
            subprocess.run(["umount", "--lazy", name], check=True)


def soak(
    site: Installation, faults: FaultInjector, traffic: Traffic, seconds: float
) -> tuple[dict[str, str], list[str]]:
    ledger, gauges, start_s = StoredDataCheck(site, faults.done), ResourceMonitor(site), time.time()
    with (
        repeating(ledger.note, SAMPLE_S),
        repeating(gauges.read, SAMPLE_S),
        repeating(traffic.browse, 0.5),
        repeating(traffic.ask, 10),
    ):
        faults.cause_until(start_s + seconds)
    end_s = time.time()
    wait_until(site.is_watching, "every camera to be watched again", 120)
    problems = _unexpected_restarts(site, faults.done)
    site.stop()
    problems += [f"serve exited with {site.server.returncode}"] * bool(site.server.returncode)
    problems += (
        ledger.losses() + ledger.gaps(list(faults.videos), start_s, end_s) + traffic.problems(faults.done)
    )
    kinds = Counter(fault.kind for fault in faults.done)
    rows = {"faults": ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))}
    return rows | ledger.rows() | traffic.rows() | gauges.rows(), problems + gauges.growth()


def _unexpected_restarts(site: Installation, faults: list[Fault]) -> list[str]:
    expected = {"engine": sum(fault.kind == "engine kill" for fault in faults)}
    return [
        f"the {child.name} was restarted {child.restarts} times; last it {child.last_failure}"
        for child in site.children()
        if child.restarts != expected.get(child.name, 0)
    ]


if __name__ == "__main__":
    sys.exit(main())
