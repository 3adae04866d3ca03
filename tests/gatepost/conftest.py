"""Runs the command line against a data folder of the test's own."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from gatepost.cli import main
from tests.gatepost.fakes import FakeModels, write_video
from vlm_engine import process_settings

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def errors(self):
        return [line for line in self.err.splitlines() if line.startswith("error: ")]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    for name in ("MODEL", "DRAFT_MODEL", "LARGE_MODEL", "KV", "MEMORY", "DETECTOR", "LOG"):
        monkeypatch.delenv(f"GATEPOST_{name}", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("GATEPOST_TIMEZONE", "America/Chicago")
    yield tmp_path / "data"
    process_settings.configure()  # A command sets these from its settings file.


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command in this process, with fake models."""
    monkeypatch.setattr("gatepost.models.ModelRegistry", FakeModels)
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    yield run
    root.handlers[:] = handlers
    root.setLevel(level)


@pytest.fixture
def spawn(tmp_path):
    """Starts a command in a process of its own, with fake models."""
    processes = []

    def spawn(*arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.gatepost.fakes", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"FAKE_SLOW": str(tmp_path / "slow")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield spawn
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def video(tmp_path):
    """Fifteen seconds, with a red event at 3 s and a blue one at 9 s."""
    return write_video(tmp_path / "porch.mp4", "red", "blue")
