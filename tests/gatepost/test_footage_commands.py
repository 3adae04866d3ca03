"""Exporting, protecting, listing gaps and re-indexing from the command line."""

import pytest

from tests.agent.fakes import Site
from tests.agent.live import PORCH, Rig, visit

SPAN = ("--camera", "porch", "--start", "2026-03-02T02:00:04", "--end", "2026-03-02T02:00:30")


@pytest.fixture(autouse=True)
def recorded(data):
    site = Site(data)
    with site.open() as agent:
        rig = Rig(site, agent, PORCH)
        rig.record(0)
        rig.run(0, 20)
        rig.tell(visit(9, 12))


def test_export_writes_once_unless_told_to_overwrite(run, tmp_path):
    first = run("export", tmp_path / "a.mp4", *SPAN, "--json")
    assert (first.json["start"], "no footage from" in first.err) == ("2026-03-02T02:00:04-06:00", True)
    again = run("export", tmp_path / "a.mp4", "--event", 1)
    assert (again.status, "--overwrite" in again.errors[0]) == (2, True)
    assert "a.mp4.json" in run("export", tmp_path / "a.mp4", "--event", 1, "--overwrite").out


@pytest.mark.parametrize("options", [(), SPAN[:4], ("--event", 1, *SPAN), ("--event", 7)])
def test_a_bad_export_is_one_line(run, tmp_path, options):
    outcome = run("export", tmp_path / "a.mp4", *options)
    assert (outcome.status, len(outcome.errors), (tmp_path / "a.mp4").exists()) == (2, 1, False)


def test_protection_survives_losing_the_database(run, data):
    assert run("protect", 1, "--json").json["protected"]
    for file in data.glob("gatepost.db*"):
        file.unlink()
    assert run("reindex").out.splitlines()[1].startswith("Events: 1 restored")
    assert run("events", "--json").json["events"][0]["protected"]
    assert run("protect", 1, "--off").out == "Event 1 is not protected.\n"


def test_gaps_names_the_time_since_gatepost_stopped(run):
    assert run("gaps", "--end", "2026-03-02T03:00").out == (
        "Porch from 2026-03-02 02:00:20 -0600 to 2026-03-02 03:00:00 -0600: Gatepost not running\n"
    )
    assert run("gaps", "--end", "2026-03-02T02:00:10", "--json").json == {"gaps": []}
