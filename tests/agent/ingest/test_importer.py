"""Importing one video file."""

import errno
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from agent.errors import BadInput, NotFound, StoreError
from agent.ingest.path_hints import find_hints
from camera.video import ClipCutter, VideoError, VideoFile, clips
from tests.agent.fakes import CAPTION, START, VISITS, add_rule, jpeg, make_event, make_video


def at(seconds):
    return START + timedelta(seconds=seconds)


def spans(events):
    return [((event.start - START).seconds, (event.end - START).seconds) for event in events]


class Cancelled(Exception):
    pass


def cancel_at(seconds):
    def progress(report):
        if report.stage == "watch" and report.done >= seconds:
            raise Cancelled

    return progress


def test_a_file_becomes_described_events(site, agent, video):
    reports = []
    analysis = agent.analyze(video, progress=reports.append)
    assert json.loads(analysis.recording.model_dump_json()) == {
        "file": str(video),
        "camera": "porch",
        "start": "2026-03-02T08:00:00+00:00",
        "seconds": 40.0,
        "width": 64,
        "height": 48,
        "warnings": [],
        "start_source": "name",
        "already_analysed": False,
        "start_note": None,
    }
    assert spans(analysis.events) == [(8, 12), (20, 24), (35, 39)]
    first = analysis.events[0]
    assert (first.description, first.described_by) == (CAPTION, "model")
    assert [(track.label, track.start, track.end) for track in first.tracks] == [("person", at(8), at(11))]
    assert agent.snapshot_path(first.id).read_bytes() == jpeg("grey")
    last_reports = {report.stage: (report.done, report.total) for report in reports}
    assert list(last_reports.items()) == [("watch", (40, 40)), ("embed", (3, 3)), ("describe", (3, 3))]


def test_padding_extends_only_the_clip(agent, video):
    first, _, last = agent.analyze(video).events
    assert (first.clip.start, last.clip.end) == (at(3), at(40))
    assert at(17) <= first.clip.end <= at(18)
    with VideoFile(agent.clip_path(first.id)) as clip:
        assert len(list(clip.frames())) == 2 * (first.clip.end - first.clip.start).total_seconds()


def test_the_same_content_adds_nothing(site, agent, video):
    first = agent.analyze(video, camera="Gate", start=START)
    files, num_calls = sorted(site.data.rglob("*")), len(site.models.calls)
    renamed = video.rename(video.with_name("garden_20250101_000000.mp4"))
    for given in ({}, {"camera": "gate"}, {"start": START.astimezone(ZoneInfo("Asia/Tokyo"))}):
        again = agent.analyze(renamed, **given)
        assert (again.events, again.recording.already_analysed) == (first.events, True)
    assert (sorted(site.data.rglob("*")), len(site.models.calls), site.num_watched) == (files, num_calls, 1)


def test_two_threads_import_one_file_once(agent, video):
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(agent.analyze, [video, video])
    assert one.events == other.events == agent.events()[::-1]


def test_a_given_camera_or_start_replaces_a_guessed_one(site, agent, video):
    site.script = [make_event(8, 12, "person", frames=["grey", "red"])]
    agent.analyze(video)
    moved = agent.analyze(video, camera="gate", start=at(100))
    [event] = agent.events()
    assert (event.id, event.camera, agent.camera_names(), site.num_watched) == (1, "gate", ["gate"], 1)
    assert (event.start, event.tracks[0].end, event.clip.start) == (at(108), at(111), at(103))
    assert agent.search("red").results[0].at == at(109)
    assert agent.ask("what happened").gaps == []
    assert (moved.recording.start, moved.recording.start_source) == (at(100), "given")
    assert "have moved" in moved.recording.warnings[0]


def test_alerts_and_names_move_with_a_corrected_file(site, agent, video):
    site.script = [make_event(8, 12, "person", crop="green")]
    add_rule(agent, "tell me if someone comes")
    agent.analyze(video)
    agent.add_name("Ada", 1)
    [before] = agent.browsing.latest(9)[1]
    agent.analyze(video, camera="gate", start=at(100))
    [alert] = agent.browsing.latest(9)[1]
    assert (alert.camera, alert.at, agent.camera_names()) == ("gate", before.at + (at(100) - START), ["gate"])
    assert alert.title == before.title.replace("porch", "gate")
    assert [each.name for each in agent.names()] == ["Ada"]


def test_an_event_that_a_newer_detector_sees_for_longer_is_not_stored_twice(site, agent, video):
    with pytest.raises(Cancelled):
        agent.analyze(video, progress=cancel_at(18))
    site.script = [make_event(5, 15, "person"), *VISITS[1:]]
    assert spans(agent.analyze(video).events) == [(8, 12), (20, 24), (35, 39)]


def test_a_sidecar_lists_its_recordings_fields_in_a_fixed_order(site, agent, video):
    agent.analyze(video, describe=False)
    recording = json.loads(agent.snapshot_path(1).with_name("event.json").read_bytes())["recording"]
    assert list(recording) == sorted(recording)


@pytest.mark.parametrize("other", [{"camera": "yard", "start": START}, {"camera": "gate", "start": at(3600)}])
def test_a_contradiction_is_a_second_recording_with_a_warning(agent, video, other):
    first = agent.analyze(video, camera="gate", start=START)
    second = agent.analyze(video, **other)
    assert "both copies" in second.recording.warnings[0]
    assert agent.analyze(video, **other).events == second.events
    assert sorted(agent.events(), key=lambda event: event.id) == first.events + second.events


def test_imports_use_the_new_name_of_a_renamed_camera(agent, video, tmp_path):
    agent.analyze(video, camera="porch")
    agent.cameras.rename("porch", "Front door")
    assert agent.analyze(video, camera="porch").recording.already_analysed
    agent.analyze(make_video(tmp_path / "porch_20260303_080000.mp4", shade=99))
    assert (agent.camera_names(), len(agent.events())) == (["Front door"], 6)


def test_descriptions_are_filled_in_later(site, agent, video):
    plain = agent.analyze(video, describe=False)
    assert {event.described_by for event in plain.events} == {"tracks"}
    assert "person" in plain.events[0].description
    assert (site.models.count("generate"), agent.backlog().pending, plain.recording.warnings) == (0, 0, [])
    assert [(event.id, CAPTION in event.description) for event in agent.analyze(video).events] == [
        (event.id, True) for event in plain.events
    ]


@pytest.mark.only_on("sqlite")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "occurrence"),
    [
        ("CREATE TABLE pictures", 1),
        ("INSERT INTO recordings", 1),
        ("/crop-", 1),
        ("os.rename", 2),
        ("INSERT INTO jobs", 3),
        ("finished_at=", 1),
        ("INSERT INTO embeddings", 3),
        ("UPDATE events SET description", 2),
    ],
)
def test_a_killed_import_can_be_run_again(site, video, step, occurrence):
    assert_survives_a_kill(site, video, step, occurrence)


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize(("step", "occurrence"), [("CREATE TABLE pictures", 1), ("INSERT INTO jobs", 3)])
def test_a_killed_import_leaves_the_server_whole_and_unlocked(site, video, step, occurrence):
    assert_survives_a_kill(site, video, step, occurrence)


def assert_survives_a_kill(site, video, step, occurrence):
    command = [
        sys.executable,
        "-B",
        "-m",
        "tests.agent.killed_import",
        site.data,
        site.url or "",
        video,
        step,
        str(occurrence),
    ]
    assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == -signal.SIGKILL
    with site.open(write=False) as reader:
        kept = reader.events()
        assert all(reader.clip_path(event.id) and reader.snapshot_path(event.id) for event in kept)
    with site.open() as agent:
        agent.analyze(video)
        events = agent.events()[::-1]
        assert spans(events) == [(8, 12), (20, 24), (35, 39)]
        assert [(len(event.tracks), CAPTION in event.description) for event in events] == [
            (n, True) for n in (1, 2, 1)
        ]
        assert {event.id for event in kept} <= {event.id for event in events}
        assert (agent.backlog().pending, agent.ask("what happened").gaps) == (0, [])
        assert len(agent.search("grey").results) == 3
    assert len(list(site.data.glob("media/events/*/*"))) == 3


def test_a_cancelled_import_is_a_gap_until_it_is_run_again(site, agent, video):
    with pytest.raises(Cancelled):
        agent.analyze(video, progress=cancel_at(18))
    answer = agent.ask("how many people")
    assert [(gap.start, gap.end, gap.reason) for gap in answer.gaps] == [(at(12), at(40), "not_analysed")]
    assert "Not analysed: porch" in answer.answer
    site.script = [make_event(2, 5, "cat"), make_event(7.5, 12, "person"), *VISITS[1:]]
    assert spans(agent.analyze(video).events) == [(2, 5), (8, 12), (20, 24), (35, 39)]


def test_a_clip_that_cannot_be_cut_loses_no_event(agent, video, monkeypatch):
    def refuse(*_):
        raise VideoError("it is damaged")

    monkeypatch.setattr(ClipCutter, "cut", refuse)
    analysis = agent.analyze(video)
    assert [event.clip for event in analysis.events] == [None] * 3
    assert analysis.recording.warnings == ["no clip could be cut for 3 of 3 events"]
    with pytest.raises(NotFound, match="no clip"):
        agent.clip_path(analysis.events[0].id)


def test_a_full_disk_stops_the_import_cleanly(agent, video, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for owner, name in ((Path, "write_bytes"), (clips, "_copy_span")):
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
            patch.setattr(owner, name, full)
            agent.analyze(video)
        assert agent.events() == []
    assert all(event.clip for event in agent.analyze(video).events)


@pytest.mark.parametrize("content", [None, b"", b"not a video\n" * 99])
def test_a_bad_file_is_named_and_leaves_nothing(site, agent, tmp_path, content):
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(BadInput, match=r"bad\.mp4"):
        agent.analyze(tmp_path / "bad.mp4")
    assert (agent.camera_names(), site.num_watched) == ([], 0)


@pytest.mark.parametrize(
    "given",
    [
        {"camera": " "},
        {"camera": "a\nb"},
        {"camera": "\udcff"},
        {"camera": "x" * 101},
        {"start": START.replace(year=9999)},
    ],
)
def test_a_bad_camera_or_start_is_refused(agent, video, given):
    with pytest.raises(BadInput):
        agent.analyze(video, **given)


def test_a_camera_name_is_not_a_path(site, agent, video):
    name = "../../玄関'; --"
    event = agent.analyze(video, camera=name).events[0]
    assert event.camera == name
    folder = agent.clip_path(event.id).parent.relative_to(site.data)
    assert folder.match("media/events/2026-03-02/20260302T080008Z-*-1")


def test_events_keep_their_order_while_the_clocks_go_back(site, video):
    site.zone = ZoneInfo("America/Chicago")
    with site.open() as agent:
        events = agent.analyze(video, start=datetime.fromisoformat("2026-11-01T01:59:45")).events
        assert agent.clip_path(events[1].id).parent.name.startswith("20261101T070005Z")
    assert [event.start.isoformat()[11:] for event in events] == [
        "01:59:53-05:00",
        "01:00:05-06:00",
        "01:00:20-06:00",
    ]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/home/al/driveway.mp4", "driveway"),
        ("/home/al/Front Door 2026-03-02 at 8.00.00 AM.mp4", "Front Door"),
        ("/nvr/cam2_20260302T080000Z.mkv", "cam2"),
        ("/nvr/03-02-2026_0800_back-yard (1).mp4", "back-yard"),
        ("/nvr/shed-1080p.mp4", "shed-1080p"),
        ("/nvr/Garage/2026-03-02/08/15.30.mp4", "Garage"),
        ("/Shop/DCIM/IMG_0042.MOV", "Shop"),
        ("/0001.mp4", "imported"),
    ],
)
def test_default_camera_names(path, name):
    assert find_hints([Path(path)])[Path(path)].camera == name
