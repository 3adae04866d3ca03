"""A throwaway installation for the live benchmarks: MediaMTX, a data folder and the real `gatepost serve`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from gatepost.app import App
from gatepost.instance import ChildStatus, find_server
from gatepost.rpc.client import SocketClient
from gatepost.rpc.messages import ChildrenRequest
from gatepost.settings import load_settings
from tests.support.rtsp_server import RtspServer

GATEPOST = (sys.executable, "-m", "gatepost")


class Installation:
    def __init__(self, reader: App, rtsp: RtspServer) -> None:
        self.data, self.agent, self.rtsp = reader.settings.data, reader.agent, rtsp
        self.server: subprocess.Popen[str] | None = None
        self.url = ""
        self._environment = os.environ | {"GATEPOST_DATA": str(self.data)}

    def add_camera(self, name: str, url: str) -> None:
        self.run("camera", "add", name, url)

    def run(self, *arguments: str) -> str:
        command = [*GATEPOST, *arguments]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def start(self, **settings: object) -> None:
        """Starts `serve` in a process group of its own. Returns once the dashboard is up."""
        self.server = subprocess.Popen(
            [*GATEPOST, "serve", "--port", "0", "--json"],
            env=self._environment | {f"GATEPOST_{name.upper()}": str(to) for name, to in settings.items()},
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        with self.server.stdout as output:
            self.url = json.loads(output.readline() or sys.exit("gatepost serve did not start"))["url"]

    def stop(self) -> None:
        if self.server and self.server.poll() is None:
            self.server.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.server.wait(30)
            if self.server.poll() is None:
                os.killpg(self.server.pid, signal.SIGKILL)
                sys.exit("gatepost serve did not stop")

    def control(self) -> SocketClient:
        return SocketClient(find_server(self.data) or sys.exit("gatepost serve is not running"))

    def children(self) -> list[ChildStatus]:
        return self.control().call(ChildrenRequest()).children

    def processes(self) -> dict[str, psutil.Process]:
        wait_until(lambda: all(child.pid for child in self.children()), "every child to be running")
        pids = {"server": self.server.pid} | {child.name: child.pid for child in self.children()}
        return {name: psutil.Process(pid) for name, pid in pids.items()}

    def is_watching(self, decoding: str | None = None) -> bool:
        """Every camera is recorded and analysed, with no fallback except to keyframes."""
        return all(
            camera.state == "watching"
            and camera.recording
            and decoding in (None, camera.decoding)
            and not any("loading" in fault for fault in camera.faults)
            for camera in self.agent.camera_status()
        )


@contextmanager
def temporary_installation(within: Path | None = None) -> Iterator[Installation]:
    # serve has a process group of its own, and would outlive a benchmark that was simply ended.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped"))
    with tempfile.TemporaryDirectory(prefix="gatepost-bench-") as folder:
        os.environ["GATEPOST_DATA"] = str((within or Path(folder)) / "data")
        with RtspServer(Path(folder) / "rtsp") as rtsp, closing(App(load_settings())) as reader:
            site = Installation(reader, rtsp)
            try:
                yield site
            finally:
                site.stop()


def wait_until(condition: Callable[[], object], what: str, seconds: float = 300, step_s: float = 0.2) -> None:
    """Polls `condition`, and exits on a timeout. The default allows for downloading the models."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {seconds:.0f} s without success for {what}")
        time.sleep(step_s)


def memory_mb(process: psutil.Process) -> float:
    """Returns PSS on Linux, and RSS elsewhere."""
    return (process.memory_full_info().pss if sys.platform == "linux" else process.memory_info().rss) / 1e6


def cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
