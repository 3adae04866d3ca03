"""Each command, as a person or a script meets it."""

import io
import os
import subprocess
import sys

import pytest
from PIL import Image

from gatepost.models import ModelRegistry
from tests.gatepost.fakes import FakeModels, write_video
from vlm_engine import ModelError

START = ("--start", "2026-03-02T08:00")


def test_analyze_prints_the_documented_keys(run, video):
    done = run("analyze", video, "--camera", "porch", *START, "--json")
    (recording,), (red, blue) = done.json["recordings"], done.json["events"]
    assert (done.status, done.json["errors"]) == (0, [])
    assert recording.keys() >= {"file", "camera", "start", "seconds", "width", "height", "warnings"}
    assert red.keys() >= {"id", "camera", "start", "end", "description", "tracks"}
    assert red["tracks"][0].keys() >= {"label", "start", "end"}
    assert (recording["start"], red["start"]) == ("2026-03-02T08:00:00-06:00", "2026-03-02T08:00:03-06:00")
    assert "blue" in blue["description"]
    assert "porch.mp4: watching" in done.err
    assert run("events", "--json").json == {"events": [red, blue]}


def test_no_describe_leaves_the_model_out(run, video):
    events = run("analyze", video, "--no-describe", "--json").json["events"]
    assert [event["described_by"] for event in events] == ["tracks", "tracks"]


def test_files_follow_on_from_one_start_across_a_clock_change(run, tmp_path):
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in" / "2.mp4", "blue")
    write_video(tmp_path / "in" / "1.mp4", "red")
    done = run("analyze", tmp_path / "in", "--start", "2026-03-08T01:59:55", "--json")
    starts = [recording["start"] for recording in done.json["recordings"]]
    assert starts == ["2026-03-08T01:59:55-06:00", "2026-03-08T03:00:04-05:00"]


def test_a_file_given_twice_is_imported_once(run, video):
    done = run("analyze", video, video.parent, *START, "--json")
    assert (len(done.json["recordings"]), len(run("events", "--json").json["events"])) == (1, 2)


def test_a_folder_that_holds_the_data_folder_does_not_import_its_clips(run, video, data):
    assert data.parent == video.parent
    first, second = (run("analyze", video.parent, "--json") for _ in range(2))
    assert list(data.rglob("clip.mp4"))
    assert (second.status, len(second.json["recordings"])) == (0, 1)
    assert second.json["events"] == first.json["events"]


def test_each_bad_file_gets_a_line_and_the_others_go_on(run, video, tmp_path):
    bad = {"empty.mp4": b"", "words.mp4": b"no video here", "cut.mp4": video.read_bytes()[:900]}
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "bare").mkdir()
    names = [*bad, "absent.mp4", "bare"]
    done = run("analyze", *(tmp_path / name for name in names), video, "--json")
    assert (done.status, len(done.json["events"])) == (2, 2)
    for name, line, error in zip(names, done.errors, done.json["errors"], strict=True):
        assert name in line
        assert error["file"].endswith(name)


def test_a_missing_model_fails_only_the_file_that_needs_it(run, video, tmp_path, monkeypatch):
    new_pipeline, failures = FakeModels.new_pipeline, [ModelError("The hub cannot be reached")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return new_pipeline(*arguments)

    monkeypatch.setattr(FakeModels, "new_pipeline", fail_once)
    done = run("analyze", video, write_video(tmp_path / "next.mp4", "green"), *START, "--json")
    assert (done.status, done.errors) == (1, [f"error: {video}: The hub cannot be reached"])
    assert [recording["start"] for recording in done.json["recordings"]] == ["2026-03-02T08:00:15-06:00"]


def test_a_guessed_or_ambiguous_start_time_gets_a_warning(run, video, tmp_path):
    unclear = write_video(tmp_path / "shed 06-07-2025 08.15.30.mp4", "green")
    done = run("analyze", video, unclear, "--json")
    assert (done.status, "7 June 2025 or 6 July 2025" in done.json["errors"][0]["error"]) == (2, True)
    assert "porch.mp4: the time is a guess from the file's modification time" in done.err
    [recording] = run("analyze", unclear, "--date-order", "dmy", "--json").json["recordings"]
    assert (recording["camera"], recording["start"]) == ("shed", "2025-07-06T08:15:30-05:00")


def test_a_file_that_is_not_a_detector_is_bad_input(run, video, monkeypatch):
    monkeypatch.setattr("gatepost.models.ModelRegistry", ModelRegistry)
    done = run("analyze", video, video, "--detector", video)
    assert (done.status, done.err.count("\n"), "Unexpected" in done.err) == (2, 1, False)


def test_the_flag_overrides_the_detector_setting(run, tmp_path, monkeypatch):
    chosen, watcher = [], FakeModels.new_pipeline
    monkeypatch.setattr(
        FakeModels, "new_pipeline", lambda _, path, layout: chosen.append(path) or watcher(_, path, layout)
    )
    monkeypatch.setenv("GATEPOST_DETECTOR", "set.onnx")
    monkeypatch.chdir(tmp_path)
    run("analyze", write_video(tmp_path / "a.mp4", "red"))
    run("analyze", write_video(tmp_path / "b.mp4", "blue"), "--detector", "flag.onnx")
    assert chosen == [tmp_path / "set.onnx", tmp_path / "flag.onnx"]


def test_search_and_ask_use_what_was_stored(run, video):
    red, blue = run("analyze", video, "--camera", "porch", *START, "--json").json["events"]
    (best,) = run("search", "blue", "--limit", 1, "--json").json["results"]
    assert (best["event_id"], best["camera"]) == (blue["id"], "porch")
    assert blue["start"] <= best["at"] <= blue["end"]
    answer = run("ask", "how many people came yesterday?", "--now", "2026-03-03T09:00", "--json").json
    assert (answer["count"], answer["event_ids"]) == (2, [red["id"], blue["id"]])
    assert answer["window"]["start"] == "2026-03-02T00:00:00-06:00"
    assert "gaps" in answer


def test_text_output_shows_times_in_the_site_zone(run, video):
    assert "08:00:03" in run("analyze", video, "--camera", "porch", "--start", "2026-03-02T14:00Z").out
    assert "Monday 2 March 2026" in run("events").out
    assert "2 Mar 2026 08:00:" in run("search", "red").out
    assert "There are: porch" in run("events", "--camera", "shed").out


def test_reading_a_fresh_folder_creates_nothing(run, data):
    assert run("events", "--json").json == {"events": []}
    assert run("search", "cat", "--json").json["results"] == []
    assert "gatepost analyze" in run("events").out
    assert not data.exists()


def test_names_and_model_text_are_never_markup_or_escapes(run, video):
    hostile = "[red]x[bold]\x1b]0;title\x07\x9b2J:smile:"
    analysed = run("analyze", video.rename(video.with_name(f"{hostile}.mp4")), "--camera", "[/b]")
    missing, generated = run("analyze", f"gone\n{hostile}"), run("generate", hostile)
    for shown in (analysed.out, analysed.err, missing.err, generated.out):
        assert "[red]x[bold]" in shown
        assert ":smile:" in shown
        assert not set(shown) & set("\x1b\x07\x9b")
    assert missing.err.count("\n") == 1
    assert "[/b]" in run("events").out


def test_generate_takes_stdin_and_a_picture(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("caf\u00e9".encode())))
    reply = run("generate", "-", "--json").json
    assert reply["text"] == "caf\u00e9"
    assert reply["peak_rss_mb"] > 10
    assert reply.keys() >= {"tokens", "prompt_tokens", "prefill_tps", "decode_tps", "total_s", "kv_bytes"}
    Image.new("RGB", (8192, 2), "lime").save(tmp_path / "widest.png")
    assert "green" in run("generate", "what?", "--image", tmp_path / "widest.png").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["analyse"], "analyse"),
        (["analyze"], "PATH"),
        (["events", "--colour"], "--colour"),
        (["analyze", "a.mp4", "--start", "teatime"], "teatime"),
        (["analyze", "a.mp4", "--start", "0001-01-01"], "year"),
        (["analyze", "a.mp4", "--start", "2026-03-08T02:30"], "skip"),
        (["analyze", "a.mp4", "b.mp4", "--camera", " "], "camera"),
        (["search", " "], "empty"),
        (["search", "cat", "--limit", "0"], "--limit"),
        (["search", "caf\udce9"], "UTF-8"),
        (["ask", "x" * 2001], "2,000"),
        (["ask", "what happened", "--now", "soon"], "--now"),
        (["generate", "hi", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "hi", "--model", "/no/such/model"], "/no/such/model"),
        (["generate", "hi", "--kv", "k5v4"], "--kv"),
        (["generate", "hi", "--bits", "3"], "--bits"),
        (["generate", "hi", "--schema", "words.png"], "not JSON"),
        (["generate", "hi", "--schema", "absent.json"], "absent.json"),
        (["choose", "who?", "--option", " "], "--option"),
        (["plan", "--memory", "6"], "--memory"),
        (["plan", "--memory", "lots"], "--memory"),
        (["plan", "--model", "/no/such/model"], "/no/such/model"),
        (["models", "remove", "acme/absent"], "acme/absent"),
        (["generate", "hi", "--image", "absent.png"], "absent.png"),
        (["generate", "hi", "--image", "words.png"], "not a picture"),
        (["generate", "hi", "--image", "cut.png"], "truncated"),
        (["generate", "hi", "--image", "wide.png"], "8192"),
        (["serve", "--port", "70000"], "--port"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (8193, 1)).save("wide.png")
    Image.effect_noise((64, 64), 50).save("cut.png")
    os.truncate("cut.png", 500)
    (tmp_path / "words.png").write_text("words")
    done = run(*arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


def test_a_closed_pipe_is_quiet(spawn):
    process = spawn("generate", "hello")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 1)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_nothing_slow(flag):
    command = [sys.executable, "-X", "importtime", "-m", "gatepost", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gatepost" in done.stdout
    assert "typer" in imported
    assert not imported & {"av", "cv2", "fastapi", "mlx", "numpy", "onnxruntime", "sqlalchemy"}
