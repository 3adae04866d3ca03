"""Folders, files and cameras named with spaces, quotes, signs and other scripts, from the command line."""

import json
import unicodedata
from itertools import product
from pathlib import Path

import av
import pytest

from tests.gatepost.fakes import COLOURS, write_video
from tests.gatepost.odd_names import CAMERAS, FOLDER, as_macos_writes

START = "2026-03-02T08:00"


@pytest.fixture(autouse=True)
def data(data, monkeypatch):
    monkeypatch.setenv("GATEPOST_DATA", str(data := data.with_name(f"data {FOLDER}")))
    return data


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / FOLDER).mkdir()
    return folder


@pytest.fixture
def answer(run):
    def answer(*arguments):
        done = run(*arguments, "--json")
        assert done.status == 0, done.err
        return done.json

    return answer


@pytest.fixture
def events(answer, folder):
    """One on each camera, by the camera's name."""
    found = {}
    for number, name in enumerate(CAMERAS):
        video = write_video(folder / f"{number} {FOLDER}.mp4", "red", seconds=1)
        analysis = answer("analyze", video, "--camera", name, "--start", START)
        assert [(each["file"], each["camera"]) for each in analysis["recordings"]] == [(str(video), name)]
        [found[name]] = (each["id"] for each in analysis["events"])
    return found


def typed(name):
    """A keyboard composes its accents."""
    return unicodedata.normalize("NFC", name).upper()


def test_each_camera_is_listed_searched_and_asked_about_by_its_name(run, answer, events):
    for name, key in events.items():
        assert [each["id"] for each in answer("events", "--camera", typed(name))["events"]] == [key]
        found = answer("search", f"red on {typed(name)}")["results"]
        assert [(each["event_id"], each["camera"]) for each in found] == [(key, name)]
        for question in (f"how many people were at {name}?", f'was anyone on the "{typed(name)}" camera'):
            said = answer("ask", question)
            assert (said["count"], said["event_ids"], name in said["answer"]) == (1, [key], True), question
        assert name in run("events", "--camera", name).out


def test_a_rule_or_a_check_that_names_a_camera_is_for_that_one_alone(answer, events):
    for name, key in events.items():
        sentence = f"tell me if someone is at {typed(name)} after 7am"
        added = answer("rule", "add", sentence, "--yes")
        assert (added["rule"]["cameras"], added["rule"]["condition"]) == ([name], "")
        assert answer("rule", "try", sentence)["event_ids"] == [key]
        check = answer("rule", "add", f"tell me if the {name} is open for 10 minutes", "--yes")["schedule"]
        assert (check["cameras"], check["question"]) == ([name], f"Is the {name.lower()} open?")


def test_footage_is_exported_backed_up_and_indexed_again(answer, events, folder, data):
    name, target = CAMERAS[0], folder / f"out {FOLDER}.mp4"
    answer("export", target, "--event", events[name])
    with av.open(str(target)) as video:
        assert next(video.decode(video=0)).width == 160
    assert json.loads(Path(f"{target}.json").read_bytes())["camera"] == name
    [backup] = (
        each for each in answer("schedule", "list")["schedules"] if each["schedule"]["job"] == "backup"
    )
    assert not answer("schedule", "run", backup["id"])["failed"]
    for file in data.glob("gatepost.db*"):
        file.unlink()
    assert answer("reindex")["events_restored"] == len(CAMERAS)
    assert {each["camera"] for each in answer("events")["events"]} == set(CAMERAS)


def test_a_file_gives_its_name_to_its_camera(answer, folder, monkeypatch):
    names = [name for name in CAMERAS if "/" not in name]
    colours = list(product(COLOURS, repeat=2))  # Files with the same content are one recording.
    for number, name in enumerate(names):
        file = folder / as_macos_writes(f"{name} 2026-03-02 at 8.0{number}.00.mp4")
        write_video(file, *colours[number], seconds=1)
    monkeypatch.chdir(folder)
    found = answer("analyze", ".", "--no-describe")["recordings"]
    assert {(each["camera"], each["start"][11:16]) for each in found} == {
        (name, f"08:0{number}") for number, name in enumerate(names)
    }


def test_a_folder_is_set_up_as_a_camera_and_drawn_on(run, answer, folder):
    write_video(folder / f"{FOLDER}.mp4", "red", seconds=1)
    for name in CAMERAS:
        assert "1 video in it" in run("camera", "add", name, folder).err
        assert run("camera", "add", typed(name), folder).status == 2
        assert run("camera", "zone", "add", typed(name), f"{name} 区", "0,0", "1,1").status == 0
        assert answer("camera", "test", name)["url"] == f"folder:{folder}"
    assert [each["name"] for each in answer("camera", "list")["cameras"]] == list(CAMERAS)
    for name in CAMERAS:
        rule = answer("rule", "add", f"tell me if a dog is in {name} 区", "--yes")["rule"]
        assert (rule["cameras"], rule["zones"], rule["condition"]) == ([name], [f"{name} 区"], "")
