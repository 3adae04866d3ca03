"""A real `serve` follows changes to the settings, in the server and in the engine's process."""

import json

import httpx2
import pytest

from gatepost.settings import load_settings
from tests.support.waiting import wait_until
from vlm_engine import DEFAULT_MODEL


@pytest.mark.slow
def test_changes_reach_a_running_serve(run, spawn, data, monkeypatch):
    monkeypatch.delenv("GATEPOST_TIMEZONE")
    monkeypatch.setenv("GATEPOST_LARGE_MODEL", "acme/fixed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    headers = {"Authorization": f"Bearer {run('token', 'create', 'test').out.strip()}"}
    assert run("settings", "set", "max_storage", "20GB").status == 0
    (data / "model.txt").write_text("acme/old\n")
    url = json.loads(spawn("serve", "--port", 0, "--json").stdout.readline())["url"]
    with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:

        def get(path):
            return client.get(f"/api/{path}").json()

        assert (load_settings().model, (data / "model.txt").exists()) == ("acme/old", False)

        assert "with no restart" in run("settings", "set", "timezone", "Asia/Tokyo").err
        wait_until(lambda: get("health")["checked_at"].endswith("+09:00"))

        assert client.patch("/api/settings", json={"max_storage": "50GB"}).is_success
        wait_until(lambda: run("storage", "status", "--json").json["max_storage"] == 50 * 10**9)

        assert run("settings", "set", "model", DEFAULT_MODEL).status == 0
        wait_until(lambda: get("models").get("chosen") == DEFAULT_MODEL)
        assert client.put("/api/models/choice", json={"model": None}).is_success
        assert (get("models")["chosen"], load_settings().model) == (None, None)
        refused = client.put("/api/models/choice", json={"model": None, "large": True})
        assert (refused.status_code, "GATEPOST_LARGE_MODEL" in refused.json()["error"]) == (400, True)

        assert "after a restart" in run("settings", "set", "detector", "/mine.onnx").err
        with (data / "settings.conf").open("a") as file:
            file.write("keep_days = many\n")
        wait_until(lambda: "settings_invalid" in [each["kind"] for each in get("health")["problems"]])
        assert get("health")["checked_at"].endswith("+09:00")
