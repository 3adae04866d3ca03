"""The Settings page and its API."""

import pytest

from gatepost.settings import load_settings, save_settings
from gatepost.settings.fields import SPECS

ONLY_ON_THE_MACHINE = {
    "data": "/srv",
    "cache": "/srv",
    "footage": "/srv",
    "detector": "/srv/mine.onnx",
    "model": "acme/any",
    "large_model": "acme/any",
    "draft_model": "acme/any",
    "picture_hosts": "127.0.0.1:9",
    "database_url": "postgresql://127.0.0.1:9/x",
    "broker_url": "redis://127.0.0.1:9",
}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEPOST_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("GATEPOST_MEMORY", "8GB")
    monkeypatch.delenv("GATEPOST_KERNELS", raising=False)
    monkeypatch.setattr("gatepost.settings.store.SETTLE_S", 0)
    return tmp_path / "data"


def by_name(response):
    return {each["name"]: each for each in response.json()["settings"]}


def test_an_admin_sets_and_resets_settings(admin):
    saved = by_name(admin.patch("/api/settings", json={"keep_days": 14, "max_storage": " 1.5 TB"}))
    assert (saved["keep_days"]["value"], saved["keep_days"]["source"]) == ("14", "file")
    assert (load_settings().keep_days, load_settings().max_storage) == (14, 1_500_000_000_000)
    assert admin.patch("/api/settings", json={"keep_days": None, "max_storage": ""}).is_success
    assert (load_settings().keep_days, load_settings().max_storage) == (7, None)


def test_a_browser_cannot_change_a_path_a_model_or_an_address(admin, data):
    assert {name for name, spec in SPECS.items() if not spec.in_dashboard} == set(ONLY_ON_THE_MACHINE)
    for name, value in ONLY_ON_THE_MACHINE.items():
        for change in (value, None):
            refused = admin.patch("/api/settings", json={"keep_days": 3, name: change})
            assert (refused.status_code, "own machine" in refused.json()["error"]) == (400, True)
    assert not (data / "settings.conf").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_storage": 500}, "give a unit"),
        ({"keep_dyas": 3}, "no setting named"),
        ({"min_free": "5\nGB"}, "one line"),
        ({"keep_days": True}, "keep_days"),
        ({"memory": "4GB"}, "fixed by the variable GATEPOST_MEMORY"),
    ],
)
def test_one_bad_value_saves_nothing(admin, data, change, cause):
    refused = admin.patch("/api/settings", json={"log": "info"} | change)
    assert (refused.status_code, cause in refused.json()["error"]) == (400, True)
    assert not (data / "settings.conf").exists()


def test_secrets_are_never_sent_back(admin, data):
    save_settings(data, {"broker_url": "redis://:hunter2@mq", "database_url": "postgresql://u:hunter2@db/x"})
    listed = admin.get("/api/settings")
    assert (by_name(listed)["broker_url"]["source"], by_name(listed)["broker_url"]["value"]) == ("file", None)
    assert "hunter2" not in listed.text + admin.get("/settings").text


def test_a_change_from_the_command_line_makes_an_earlier_version_stale(admin, data):
    version = admin.get("/api/settings").headers["ETag"]
    save_settings(data, {"keep_days": "60"})
    assert (
        admin.patch("/api/settings", json={"keep_days": 2}, headers={"If-Match": version}).status_code == 412
    )
    version = admin.get("/api/settings").headers["ETag"]
    assert admin.patch("/api/settings", json={"keep_days": 2}, headers={"If-Match": version}).is_success


def test_the_page_shows_every_setting_and_what_fixes_or_delays_one(admin, data):
    assert admin.patch("/api/settings", json={"kernels": "off"}).is_success
    page = admin.get("/settings").text
    assert [name for name in SPECS if f'id="setting-{name}"' not in page] == []
    assert "fixed by the variable <code>GATEPOST_MEMORY</code>" in page
    assert page.count("applies once Gatepost is restarted") == 1
    (data / "settings.conf").write_text("keep_days = many")
    assert "line 1: keep_days" in admin.get("/settings").text
