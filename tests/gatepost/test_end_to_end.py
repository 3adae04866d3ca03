"""Real footage through the real command line and the real models."""

import json
import subprocess
import sys
from datetime import datetime

import pytest


def gatepost(*arguments):
    command = [sys.executable, "-m", "gatepost", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.real_models
def test_a_clip_becomes_a_described_searchable_event(footage):
    analyze = ("analyze", footage / "bedroom-squats-no-fall.mp4", "--start", "2026-03-02T08:00")
    (event,) = gatepost(*analyze)["events"]
    assert [track["label"] for track in event["tracks"]] == ["person"]
    assert event["described_by"] == "model"

    # No word of this is in the description, so only the pictures can match.
    found = gatepost("search", "calisthenics")
    assert (found["results"][0]["event_id"], found["warnings"]) == (event["id"], [])
    moment, start, end = map(
        datetime.fromisoformat, (found["results"][0]["at"], event["start"], event["end"])
    )
    assert start <= moment <= end
    assert gatepost("ask", "how many people today?", "--now", "2026-03-02T20:00")["count"] == 1
    assert gatepost(*analyze)["events"] == gatepost("events")["events"] == [event]
