"""One worker against two, each held to one core, on the same backlog. It needs Linux and Redis."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import psutil

from agent.db.tables import JobKind
from agent.ingest.importer import ImportRequest
from benchmarks.hardware import report
from benchmarks.harness import GATEPOST, cpu_s, wait_until
from gatepost.app import App
from gatepost.settings import load_settings
from tests.support.redis_server import RedisServer

MIN_GAIN = 1.7


@dataclass(frozen=True)
class BacklogRun:
    seconds: float
    cpu_s: float
    """Shows whether a low gain comes from idle workers or from cores that slow each other down."""
    said: list[str]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="default: the MP4 files in GATEPOST_FOOTAGE")
    footage, cores = load_settings().footage, sorted(os.sched_getaffinity(0))
    videos = parser.parse_args().videos or (sorted(footage.glob("*.mp4")) if footage else [])
    if not videos or len(cores) < 2:
        sys.exit("This needs two cores, and videos or GATEPOST_FOOTAGE")
    with tempfile.TemporaryDirectory(prefix="gatepost-workers-") as name:
        num_jobs = make_backlog(Path(name) / "backlog", videos)
        one, two = (clear(Path(name), cores[:count]) for count in (1, 2))
    rows = {
        "backlog": f"{num_jobs} jobs, of {len(one.said)} events",
        "one": f"{one.seconds:.1f} s, with {one.cpu_s:.1f} s of the worker's CPU",
        "two": f"{two.seconds:.1f} s, with {two.cpu_s:.1f} s of theirs: {one.seconds / two.seconds:.2f}x",
        "descriptions": f"{sum(map(str.__eq__, one.said, two.said))} of {len(one.said)} are the same",
    }
    met = one.seconds >= MIN_GAIN * two.seconds
    return report(rows, f"two clear it {MIN_GAIN} times as fast as one", met=met)


def make_backlog(data: Path, videos: list[Path]) -> int:
    os.environ["GATEPOST_DATA"] = str(data)
    with closing(App(load_settings(), write=True)) as service:
        for video in videos:
            service.agent._importer.store(ImportRequest(video, None, None, tuple(JobKind), lambda _: None))
        return service.agent.backlog().pending


def clear(folder: Path, cores: list[int]) -> BacklogRun:
    """Times new workers on the backlog, so that nothing is cached. Their loading is not timed."""
    with RedisServer() as broker, ExitStack() as stack:
        data = shutil.copytree(folder / "backlog", folder / str(len(cores)))
        os.environ |= {"GATEPOST_DATA": str(data), "GATEPOST_BROKER_URL": broker.url}
        workers = []
        for core in cores:
            command = ["taskset", "--cpu-list", str(core), *GATEPOST, "worker"]
            worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(worker.terminate)
            workers.append(psutil.Process(worker.pid))
            worker.stdout.readline() or sys.exit("A worker did not start")
        service = stack.enter_context(closing(App(load_settings(), write=True)))
        wait_until(lambda: service.cluster.job_slots() == len(cores), "the workers")
        agent, started, began_cpu_s = service.agent, time.perf_counter(), cpu_s(workers)
        with agent.running_jobs():
            wait_until(lambda: not agent.backlog().pending, "the backlog to clear", 3600, 0.5)
            seconds, used_s = time.perf_counter() - started, cpu_s(workers) - began_cpu_s
        if agent.backlog().failed:
            sys.exit(agent.backlog().last_error)
        return BacklogRun(seconds, used_s, [event.description for event in agent.events()])


if __name__ == "__main__":
    sys.exit(main())
