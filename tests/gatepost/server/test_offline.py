"""With its models cached, Gatepost talks to its cameras and to nobody else.

strace sees each system call, so this covers what libraries do in C, and lookups of names too.
"""

import json
import os
import re
import socket
import subprocess
import sys

import httpx2
import psutil
import pytest

from tests.gatepost.server.waiting import until
from tests.support.rtsp_server import RtspServer

PAGES = (
    "/",
    "/live",
    "/timeline",
    "/system",
    "/engines",
    "/cameras",
    "/digests",
    "/metrics",
    "/openapi.json",
)
GATEPOST = (sys.executable, "-m", "gatepost")


@pytest.fixture
def traced(program, tmp_path, monkeypatch):
    """Gives the prefix that traces a command, and a function that lists every address contacted."""
    strace = program("strace")
    for name in list(os.environ):
        if re.fullmatch(r"HF_HUB_OFFLINE|DO_NOT_TRACK|.*_TELEMETRY", name):
            monkeypatch.delenv(name)  # Or these would do Gatepost's work for it.

    def prefix(name):
        calls = "trace=connect,sendto,sendmsg,sendmmsg"
        return [strace, "-f", "--seccomp-bpf", "-s0", "-e", calls, "-A", "-o", tmp_path / f"{name}.trace"]

    def reached():
        text = "".join(file.read_text() for file in tmp_path.glob("*.trace"))
        inet = re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', text)
        resolvers = re.findall(r'sun_path="([^"]*(?:resolve|avahi)[^"]*)"', text)
        return {f"{host}:{port}" for port, host in inet} | set(resolvers)

    return prefix, reached


def test_the_trace_sees_a_datagram_from_a_child(traced):
    prefix, reached = traced
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        host, port = listener.getsockname()
        sender = f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {host, port})"
        subprocess.run(
            [*prefix("child"), "sh", "-c", '"$0" -c "$1"; true', sys.executable, sender], check=True
        )
    assert reached() == {f"{host}:{port}"}


@pytest.mark.real_models
def test_a_whole_run_reaches_only_its_camera(traced, program, footage, tmp_path):
    prefix, reached = traced
    program("mediamtx"), program("ffmpeg")
    clip = footage / "bedroom-squats-no-fall.mp4"
    subprocess.run([*GATEPOST, "models", "pull"], check=True)

    def gatepost(*arguments):
        done = subprocess.run([*prefix("commands"), *GATEPOST, *arguments, "--json"], capture_output=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    with RtspServer(tmp_path / "rtsp") as rtsp:
        gatepost("camera", "add", "room", rtsp.publish("room", clip))
        gatepost("plan"), gatepost("models", "list"), gatepost("doctor")
        login = {"Authorization": f"Bearer {gatepost('token', 'create', 'tests')['token']}"}
        command = [*prefix("serve"), *GATEPOST, "serve", "--port", "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as tracer:
            url = json.loads(tracer.stdout.readline())["url"]
            [server] = psutil.Process(tracer.pid).children()
            try:
                with httpx2.Client(base_url=url, headers=login, trust_env=False, timeout=300) as client:
                    until(lambda: client.get("/api/events").json()["events"], seconds=600)
                    rtsp.unpublish("room")  # The event ends, and the model has the CPU.
                    until(lambda: '"described_by":"model"' in client.get("/api/events").text, seconds=600)
                    assert [page for page in PAGES if client.get(page).status_code != 200] == []
                    assert gatepost("search", "a person exercising")["results"]
                    assert gatepost("ask", "how many people came in the last hour")["count"]
                    assert gatepost("look", clip, "Is there a person?", "--at", "3")["answer"]
            finally:
                server.terminate()
    assert reached() == {f"127.0.0.1:{rtsp.port}"}
