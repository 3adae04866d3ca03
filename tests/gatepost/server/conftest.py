"""The real `serve`, with fake models, and a real RTSP camera that wants a password."""

import json
import os
import subprocess
import sys

import av
import httpx2
import numpy as np
import pytest

from tests.camera import scenes
from tests.gatepost.conftest import ROOT
from tests.support.rtsp_server import RtspServer

PASSWORD = "hunter2@#/%+? xyzzy"
FPS = 10


@pytest.fixture(scope="session")
def passer_by(tmp_path_factory):
    return film_passer_by(tmp_path_factory.mktemp("scene") / "passer-by.mp4")


def film_passer_by(path, crf=15):
    """Eight seconds. A red figure crosses from the first second to the fourth."""
    noise = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "h264", FPS, {"g": str(FPS // 2), "preset": "ultrafast", "crf": str(crf)}
        )
        stream.width, stream.height = scenes.WIDTH, scenes.HEIGHT
        for number in range(8 * FPS):
            canvas = scenes.ground() + noise.normal(0, 2, (scenes.HEIGHT, scenes.WIDTH, 1))
            scenes.draw(canvas, scenes.RED, scenes.at(number / FPS, (1, -20), (4, scenes.WIDTH)), 100)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(canvas.clip(0, 255).astype(np.uint8))))
        container.mux(stream.encode())
    return path


@pytest.fixture
def rtsp(program, tmp_path, passer_by):
    program("mediamtx"), program("ffmpeg")
    with RtspServer(tmp_path / "rtsp", password=PASSWORD) as server:
        server.publish("porch", passer_by)
        yield server


@pytest.fixture
def add_camera(run, rtsp):
    def add_camera():
        done = run("camera", "add", "porch", rtsp.url("porch"), "--user", rtsp.user, "--password", PASSWORD)
        assert done.status == 0, done.err
        return done

    return add_camera


class Serve(subprocess.Popen):
    def __init__(self, log, run):
        self.log, self._run, self.client = log, run, None
        with log.open("a") as stderr:
            super().__init__(
                [sys.executable, "-m", "tests.gatepost.fakes", "serve", "--port", "0", "--json"],
                cwd=ROOT,
                env=os.environ | {"GATEPOST_LOG": "debug"},
                stdout=subprocess.PIPE,
                stderr=stderr,
                process_group=0,
            )

    def ready(self):
        self.url = json.loads(self.stdout.readline() or pytest.fail(self.log.read_text()))["url"]
        token = self._run("token", "create", "tests", "--json").json["token"]
        self.client = httpx2.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60
        )
        return self

    def get(self, path, **query):
        return self.client.get(path, params=query, follow_redirects=True).raise_for_status()

    def __exit__(self, *failure):
        if self.client:
            self.client.close()
        super().__exit__(*failure)


@pytest.fixture
def serve(tmp_path, run):
    started = []

    def serve():
        started.append(Serve(tmp_path / "serve.log", run))
        return started[-1]

    yield serve
    for process in started:
        with process:
            process.kill()
