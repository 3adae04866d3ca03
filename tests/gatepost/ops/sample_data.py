"""Fills a data folder with a little of everything through the command line, and reads it back."""

import hashlib
import io
import json
import sys
from contextlib import closing, redirect_stdout
from unittest import mock

from gatepost.app import App
from gatepost.cli import main
from gatepost.settings import load_settings
from tests.gatepost.fakes import FakeModels, write_video

PASSWORD = "correct horse"
VIEWS = (
    "events",
    "search red",
    "rule list",
    "alert list",
    "notify list",
    "name list",
    "user list",
    "token list",
    "mode",
    "gaps --end 2026-12-01T00:00",
)


def gatepost(*arguments, stdin_text=""):
    with (
        mock.patch("gatepost.models.ModelRegistry", FakeModels),
        mock.patch("gatepost.cli.terminal.start_logging"),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin_text.encode()))),
        redirect_stdout(io.StringIO()) as printed,
    ):
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(printed.getvalue())


def populate(scratch):
    """Fills the data folder, and returns an API token."""
    video = write_video(scratch / "porch.mp4", "red", "blue", seconds=2)
    gatepost("settings", "set", "keep_event_days", "36500")
    gatepost("rule", "add", "tell me if there is a person", "--yes")
    gatepost("schedule", "add", "every day at 7 send me what happened overnight", "--yes")
    gatepost("analyze", video, "--camera", "Caf\u00e9 door", "--start", "2026-03-02T08:00")
    gatepost("protect", 1)
    gatepost("name", "add", "the courier", "--event", 2)
    gatepost("ask", "how many people came today", "--now", "2026-03-02T20:00", "-c", "one")
    gatepost("user", "add", "owner", stdin_text=PASSWORD)
    gatepost("notify", "add", "json://127.0.0.1:9/hook")
    gatepost("notify", "quiet", "23:00-06:00")
    gatepost("mode", "away")
    gatepost("engine", "add", "near", "http://127.0.0.1:9/v1", "--model", "small")
    gatepost("camera", "add", "gate", "rtsp://127.0.0.1:9/gate", "--user", "admin", "--password", "not real")
    return gatepost("token", "create", "script")["token"]


def read_views():
    """Returns what the commands show. Nothing in it depends on the current time or on the folder's path."""
    views = {view: gatepost(*view.split()) for view in VIEWS}
    views["schedules"] = [
        [each["text"], each["schedule"]] for each in gatepost("schedule", "list")["schedules"]
    ]
    views["engines"] = [[each["name"], each["url"]] for each in gatepost("engine", "list")["engines"]]
    views["keep_event_days"] = gatepost("settings", "list")["settings"]["keep_event_days"]
    views["count"] = gatepost("ask", "how many people came today", "--now", "2026-03-02T20:00")["count"]
    with closing(App(load_settings())) as app:
        agent = app.agent
        views["cameras"] = [camera.name for camera in agent.camera_status()]
        views["snapshots"] = [_digest(agent.snapshot_path(event.id)) for event in agent.events()]
        views["clips"] = [_digest(agent.clip_path(e.id)) for e in agent.events(camera="Caf\u00e9 door")]
    return views


def _digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
