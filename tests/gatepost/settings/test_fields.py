"""Settings, and the manual's account of them and of the commands."""

import re
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import typer
import tzlocal

from gatepost.cli.app import app
from gatepost.settings import ENV_PREFIX, Settings, load_settings

ROOT = Path(__file__).parents[3]
MANUAL = ROOT / "docs/reference/settings.md"
PACKAGES = ("gatepost", "web", "agent", "camera", "vlm_engine", "metal", "common")


def test_the_zone_defaults_to_the_hosts_named_zone(monkeypatch):
    monkeypatch.setenv("GATEPOST_TIMEZONE", "")
    monkeypatch.setattr(tzlocal, "get_localzone_name", lambda: "Europe/Lisbon")
    assert load_settings().timezone == ZoneInfo("Europe/Lisbon")


def test_a_host_with_no_zone_gets_utc_and_a_warning(monkeypatch, caplog):
    monkeypatch.delenv("GATEPOST_TIMEZONE")
    monkeypatch.setattr(tzlocal, "get_localzone_name", lambda: None)
    assert load_settings().timezone == ZoneInfo("UTC")
    assert "settings set timezone" in caplog.text


def test_values_are_read_as_people_type_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GATEPOST_DATA", "~/footage")
    monkeypatch.setenv("GATEPOST_TIMEZONE", "europe/berlin ")
    settings = load_settings()
    assert (settings.data, settings.timezone) == (tmp_path / "footage", ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TIMEZONE", "Mars/Olympus"),
        ("TIMEZONE", "Europe"),
        ("LOG", "loud"),
        ("DATA", "~no-such-user/data"),
        ("MAX_STORAGE", "500"),
        ("MEMORY", "6"),
        ("MIN_FREE", "lots"),
        ("KEEP_DAYS", "0"),
        ("KEEP_EVENT_DAYS", "nan"),
        ("DECODE_SHARE", "25"),
    ],
)
def test_a_bad_value_is_named(run, monkeypatch, name, value):
    monkeypatch.setenv(ENV_PREFIX + name, value)
    done = run("events")
    assert (done.status, done.err.count("\n"), ENV_PREFIX + name in done.err) == (2, 1, True)


def test_the_manual_lists_exactly_the_settings():
    source = "".join(path.read_text() for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    source += "".join(path.read_text() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))
    assert {name.lower() for name in re.findall(r"GATEPOST_(?!FUZZ)([A-Z_]+)", source)} <= set(documented())
    assert set(documented()) == set(Settings.model_fields)


def documented():
    return dict(re.findall(r"^\| `(\w+)` \| ([^|]+) \|", MANUAL.read_text(), re.MULTILINE))


@pytest.mark.parametrize(("name", "field"), Settings.model_fields.items())
def test_the_manual_gives_each_default(name, field):
    if literal := re.fullmatch(r"`([^`]+)`", documented()[name]):
        assert getattr(Settings(**{name: literal[1]}), name) == field.default
    else:
        assert field.default_factory or not field.default


def test_the_manuals_file_is_read(data, monkeypatch):
    monkeypatch.delenv("GATEPOST_TIMEZONE")
    data.mkdir()
    (data / "settings.conf").write_text(re.search(r"```ini\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    assert load_settings().model_fields_set >= {"memory", "keep_days", "timezone"}


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values(), ids=lambda c: c.name)
def test_the_manual_covers_each_command_and_option(command):
    _, found, rest = (ROOT / "docs/reference/commands.md").read_text().partition(f"\n## {command.name}\n")
    section = rest.partition("\n## ")[0]
    options = {name for parameter in command.params for name in parameter.opts if name.startswith("--")}
    assert found
    assert [option for option in options - {"--json"} if option not in section] == []
