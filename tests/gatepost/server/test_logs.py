"""The log files of `serve`."""

import logging

import pytest

from gatepost.server import main

log = logging.getLogger(__name__)


def test_the_files_stay_within_their_bound_and_keep_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(main, "MAX_BYTES", 1000)
    with main.logging_to_files(tmp_path):
        (tmp_path / "logs" / "console.log").write_text("printed\n" * 200)
        for number in range(500):
            log.warning("line %d", number)
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "logs").iterdir()}
    assert (len(sizes), sizes["console.log"], max(sizes.values()) <= 1000) == (6, 0, True)
    assert "line 499" in "".join(file.read_text() for file in (tmp_path / "logs").glob("*.log*"))


def test_text_cannot_forge_a_line_and_a_failure_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # pytest cannot report a lone surrogate.
    with pytest.raises(OSError, match="no port"), main.logging_to_files(tmp_path):
        log.warning("camera %s", "a\n2026-01-01T00:00:00Z info: \x1b[2J\udce9")
        raise OSError("no port")
    text = (tmp_path / "logs" / "gatepost.log").read_text()
    assert (sum(line[0].isdigit() for line in text.splitlines()), "\x1b" in text) == (3, False)
    assert text.endswith("error: Gatepost failed: no port\n")


def test_a_log_that_cannot_be_written_is_one_warning_and_resumes(tmp_path, caplog, capsys):
    (tmp_path / "logs").touch()
    with main.logging_to_files(tmp_path):
        log.warning("lost"), log.warning("lost too")
        (tmp_path / "logs").unlink()
        log.warning("kept")
    assert (caplog.text.count("Lines are missing"), capsys.readouterr().err) == (1, "")
    assert "kept" in (tmp_path / "logs" / "gatepost.log").read_text()
