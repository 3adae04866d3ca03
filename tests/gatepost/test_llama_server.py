"""Real footage through the real command line, with a real llama-server as the only VLM."""

import socket
import subprocess
import time

import httpx2
import pytest

from tests.gatepost.test_end_to_end import gatepost
from tests.support.gguf_files import gguf_files

KEY = "a-key-for-this-test"
START_S = 300


@pytest.fixture
def llama_url(program, tmp_path):
    command, (model, tower) = program("llama-server"), gguf_files()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = (
        f"--host 127.0.0.1 --port {port} --ctx-size 4096 --parallel 1 --threads 2 --api-key {KEY}".split()
    )
    log, url, deadline = tmp_path / "llama.log", f"http://127.0.0.1:{port}", time.monotonic() + START_S
    with (
        log.open("w") as file,
        subprocess.Popen(
            [command, "-m", model, "--mmproj", tower, *options], stdout=file, stderr=file
        ) as server,
    ):
        try:
            while not is_ready(url):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.25)
            yield url
        finally:
            server.kill()


def is_ready(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


@pytest.mark.real_models
def test_the_whole_pipeline_runs_on_llama_server(llama_url, footage, monkeypatch, tmp_path):
    def num_requests():
        [engine] = gatepost("engine", "list")["engines"]
        assert (engine["failures_today"], engine["quirks"]) == (0, [])
        return engine["requests_today"]

    monkeypatch.setenv("LLAMA_KEY", KEY)
    monkeypatch.setenv("GATEPOST_MODEL", str(tmp_path / "absent"))  # So any use of the built-in VLM fails.
    gatepost("engine", "add", "llama", llama_url, "--model", "smolvlm2", "--key-env", "LLAMA_KEY")
    gatepost("engine", "use", "llama", "--no-fallback")
    assert gatepost("engine", "test", "llama")["ok"]

    clip = footage / "bedroom-squats-no-fall.mp4"
    [event] = gatepost("analyze", clip, "--start", "2026-03-02T08:00")["events"]
    assert event["described_by"] == "model"
    assert gatepost("look", clip, "Is this indoors?", "--at", "2")["answer"] is True

    before = num_requests()
    answer = gatepost("ask", "what was the person wearing today?", "--now", "2026-03-02T20:00")
    assert "seems to be wearing" in answer["answer"] and answer["event_ids"] == [event["id"]]
    assert num_requests() > before
