"""What each release stored still opens. `python -m tests.gatepost.ops.new_format` adds the current format."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import av
import pytest

from agent.db import backend
from gatepost.app import App
from gatepost.settings import load_settings
from tests.gatepost.ops.sample_data import PASSWORD, gatepost, read_views

FORMATS = Path(__file__).with_name("formats")
RELEASES = sorted(FORMATS.iterdir())


def without_additions(now, then):
    """A later version may add keys."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], then[key]) for key in now.keys() & then.keys()}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


def assert_intact(release, video):
    then = json.loads((release / "shown.json").read_text())
    assert without_additions(read_views(), then["shown"]) == then["shown"]
    with closing(App(load_settings(), write=True)) as app:
        assert app.agent.users.authenticate("owner", PASSWORD)
        assert app.agent.tokens.authenticate(then["token"]).is_admin
    assert gatepost("ask", "and yesterday?", "--now", "2026-03-03T09:00", "-c", "one")["count"] == 2
    newest = max(event["id"] for event in then["shown"]["events"]["events"])
    assert gatepost("analyze", video)["events"][0]["id"] > newest


def unpack(release, data):
    with zipfile.ZipFile(release / "data.zip") as folder:
        folder.extractall(data)
    data.chmod(0o700)


def test_the_current_format_has_a_sample():
    assert RELEASES[-1].name == backend.known_revisions()[-1]


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_its_data_folder_opens(release, data, video, tmp_path, run):
    unpack(release, data)
    with closing(sqlite3.connect(data / "gatepost.db")) as store:
        assert store.execute("SELECT version_num FROM alembic_version").fetchone() == (release.name,)
    assert_intact(release, video)
    live = gatepost("events", "--camera", "yard")["events"][0]
    with av.open(gatepost("export", tmp_path / "live.mp4", "--event", live["id"])["file"]) as clip:
        assert sum(1 for _ in clip.decode(video=0)) > 10


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_its_backup_restores(release, data, video, tmp_path, run):
    unpack(release, tmp_path / "old")
    shutil.copytree(tmp_path / "old/media/recordings", data / "media/recordings")
    assert run("restore", release / "backup.zip").status == 0
    assert_intact(release, video)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_its_files_alone_give_back_its_events(release, data, run):
    unpack(release, data)
    then = json.loads((release / "shown.json").read_text())["shown"]["events"]["events"]
    for file in data.glob("gatepost.db*"):
        file.unlink()
    assert gatepost("reindex")["warnings"] == []
    now = gatepost("events")["events"]
    assert [(e["start"], e["description"], e["protected"]) for e in now] == [
        (e["start"], e["description"], e["protected"]) for e in then
    ]
