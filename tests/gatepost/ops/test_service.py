"""`service`, against fakes of launchd and systemd. The real systemd checks the unit's text."""

import os
import plistlib
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from gatepost.instance import find_server
from gatepost.ops import service
from gatepost.ops.service import Launchd, ServiceSpec, Systemd
from tests.support.rtsp_server import free_port

AWKWARD = 'it\'s "100%" $HOME & <\u5bb6>'


@pytest.fixture
def data(data, monkeypatch):
    monkeypatch.setenv("GATEPOST_DATA", str(data / AWKWARD))
    return data / AWKWARD


@pytest.fixture(params=[Launchd, Systemd])
def manager(request, tmp_path, monkeypatch):
    (tools := tmp_path / "bin").mkdir()
    for name in ("launchctl", "pmset", "systemctl", "loginctl"):
        words = (sys.executable, Path(__file__).with_name("fake_service_managers.py"), tools, name)
        (tools / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home" / ".config"))
    monkeypatch.setattr(os, "geteuid", lambda: 501)
    monkeypatch.setattr("gatepost.ops.service.service_manager", request.param)
    monkeypatch.setattr(service, "PROGRAM", (sys.executable, "-m", "tests.gatepost.fakes"))
    yield (manager := request.param())
    manager.stop()


def doctor_statuses(run):
    return [each["status"] for each in run("doctor", "--json").json["checks"] if each["name"] == "service"]


@pytest.mark.slow
def test_from_install_to_uninstall(manager, run, data, monkeypatch):
    monkeypatch.setenv("GATEPOST_KEEP_DAYS", "3")
    monkeypatch.setattr("vlm_engine.diagnose", list)
    monkeypatch.setattr("vlm_engine.hub.is_cached", lambda _: False)  # Or doctor would read every model.
    assert "service install" in run("service", "start").err
    done = run("service", "install", "--port", port := free_port(), "--json")
    assert done.json["url"] == f"http://127.0.0.1:{port}"
    assert httpx2.get(f"{done.json['url']}/health", trust_env=False, timeout=60).status_code == 200
    notes = " ".join(done.json["notes"])
    assert ("user add" in notes, "autorestart 1" in notes or "enable-linger" in notes) == (True, True)
    assert "keep_days = 3" in (data / "settings.conf").read_text()
    assert doctor_statuses(run) == ["ok"]

    written = manager.file.read_text()
    assert run("service", "install", "--host", "nowhere").status == 2
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run("service", "install", "--port", taken.getsockname()[1]).status == 2
    with monkeypatch.context() as patch:
        patch.setenv("GATEPOST_DATA", str(data.parent / "other"))
        assert "another data folder" in run("service", "install").err
    assert (manager.file.read_text(), manager.is_running()) == (written, True)

    assert run("service", "install", "--port", port).status == 0
    assert run("service", "stop", "--json").json["running"] is False
    assert doctor_statuses(run) == ["fault"]
    assert run("service", "restart", "--json").json["running"] is True
    assert run("service", "uninstall", "--json").json["installed"] is False
    assert (manager.file.exists(), find_server(data)) == (False, None)
    log = (data / "logs" / "gatepost.log").read_text()
    assert (log.count("is starting"), log.count("has stopped")) == (3, 3)


@pytest.mark.slow
def test_it_is_not_installed_beside_a_serve_that_was_started_by_hand(manager, run, spawn):
    spawn("serve", "--port", 0, "--json").stdout.readline()
    assert "already running" in run("service", "install", "--port", free_port()).err
    assert not manager.file.exists()


def test_printing_changes_nothing_and_shows_no_secret(manager, run, data, monkeypatch):
    monkeypatch.setenv("GATEPOST_BROKER_URL", "redis://:hunter2@127.0.0.1:9/0")
    text = run("service", "install", "--print", "--tls", "--name", "gate.lan").out
    assert ("--name=gate.lan" in text, "--tls" in text, "hunter2" in text) == (True, True, False)
    assert (manager.file.exists(), data.exists()) == (False, False)
    assert run("service", "install", "--port", 0).status == 2


def test_the_agent_runs_the_command_and_is_kept_alive(data):
    agent = plistlib.loads(Launchd().render(ServiceSpec(("python", AWKWARD), data, {})).encode())
    assert agent["ProgramArguments"] == ["python", AWKWARD]
    assert (agent["KeepAlive"], agent["EnvironmentVariables"]) == (True, {"GATEPOST_DATA": str(data)})


def test_systemd_reads_the_unit_as_it_was_meant(program, data, tmp_path):
    unit = tmp_path / "gatepost.service"
    unit.write_text(
        Systemd().render(ServiceSpec((sys.executable, "two words", "50%"), data, {"HF_HOME": "/a\\b"}))
    )
    verify = [program("systemd-analyze"), "verify", "--man=no", unit]
    quietly = subprocess.run(verify, capture_output=True, text=True)
    assert (quietly.returncode, "gatepost" in quietly.stderr) == (0, False), quietly.stderr
    env = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    parsed = subprocess.run(verify, capture_output=True, text=True, env=env).stdout
    for line in (
        f"Environment: GATEPOST_DATA={data}",
        "Environment: HF_HOME=/a\\b",
        f"RequiresMountsFor: {data} ",
        f'Command Line: /usr/bin/env {sys.executable} "two words" 50%',
        "Command Line: /usr/bin/env test -e ",
        "Restart: always",
        "OOMPolicy: continue",
    ):
        assert line in parsed
