"""The commands and a real `serve`, with the store on PostgreSQL."""

from datetime import UTC, datetime, timedelta

import pytest

from camera.recording.segments import segment_paths
from tests.gatepost.server.waiting import until
from tests.support.postgres_server import query

SCENE = timedelta(seconds=8)
"""Somebody passes the camera this often."""


@pytest.fixture
def url(postgres):
    yield (url := postgres.create())
    postgres.drop(url)


def database_checks(run):
    done = run("doctor", "--json")
    assert "xyzzy" not in done.out + done.err
    return [check for check in done.json["checks"] if check["name"] == "database"]


def test_a_store_is_copied_across_and_answers_as_before(run, video, url, monkeypatch):
    assert "GATEPOST_DATABASE_URL" in run("copy-store").errors[0]
    run("analyze", video)
    before = run("events", "--json").json, run("search", "blue", "--json").json
    monkeypatch.setenv("GATEPOST_DATABASE_URL", url)
    assert "no store to copy" in run("copy-store", "--from", video.with_suffix(".db")).errors[0]
    server, advice = database_checks(run)
    assert ("pgvector" in server["detail"], "copy-store" in advice["remedy"]) == (True, True)
    assert run("copy-store", "--json").json["rows"]["events"] == 2
    assert (run("events", "--json").json, run("search", "blue", "--json").json) == before
    again = run("copy-store")
    assert (again.status, "not empty" in again.errors[0]) == (2, True)


def test_serve_records_through_an_outage_and_stores_its_events_afterwards(
    run, serve, add_camera, data, postgres, url, monkeypatch
):
    def recorded_bytes():
        return sum(path.stat().st_size for path in segment_paths(data))

    monkeypatch.setenv("GATEPOST_DATABASE_URL", url)
    running = serve().ready()
    add_camera()
    until(lambda: query(url, "SELECT 1 FROM embeddings"))
    assert running.get("/api/search", q="person").json()["results"]
    postgres.stop()
    try:
        stopped, size = datetime.now(UTC), recorded_bytes()
        checks = {check["name"]: check["status"] for check in run("doctor", "--json").json["checks"]}
        assert (checks["database"], checks["store"]) == ("fault", "note")
        until(lambda: "Storing events is held up" in running.log.read_text())
        until(lambda: datetime.now(UTC) - stopped > SCENE and recorded_bytes() > size)
        assert running.get("/health").status_code == 200
        refused = running.client.get("/api/events")
        assert (refused.status_code, "the database cannot be read" in refused.text) == (503, True)
        assert "PostgreSQL" not in refused.text  # No login can be checked, so this may be a stranger.
        restarted = datetime.now(UTC)
    finally:
        postgres.start()

    def spans():
        events = running.get("/api/events").json()["events"]
        return [[datetime.fromisoformat(event[key]) for key in ("start", "end")] for event in events]

    until(lambda: any(start < restarted and end > stopped for start, end in spans()))
    assert running.get("/").status_code == 200
    running.terminate()
    assert running.wait(60) == 0
    assert "xyzzy" not in running.log.read_text()
    assert not (data / "gatepost.db").exists()
