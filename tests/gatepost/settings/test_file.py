"""The settings file, as people really save it."""

import io
import os
import re
import tempfile
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gatepost.errors import CommandError
from gatepost.settings import Settings, load_settings
from gatepost.settings.file import SettingsFile
from gatepost.settings.store import from_file, validation_error
from vlm_engine.process_settings import kernels_setting

PLAIN = "# The shed\nmemory = 6GB\n\nkeep_days = 14\ntimezone = Europe/Berlin\n"
NAMES = sorted(set(Settings.model_fields) - {"data"})
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture
def save(data, monkeypatch):
    monkeypatch.delenv("GATEPOST_TIMEZONE")
    data.mkdir(mode=0o700)

    def save(content):
        (data / "settings.conf").write_bytes(content if isinstance(content, bytes) else content.encode())

    return save


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r").rstrip(),
        "MEMORY=6 gb\nKeep-Days=14 days\nTimeZone=europe/berlin",
        "export GATEPOST_MEMORY='6GB'  # half of it\n\tkeep days\t=\t14.0 \ntimezone=\"Europe/Berlin\"",
        ";\nmemory\u00a0=\u00a06\u00a0G\nkeep_days = \u201c14\u201d\ntimezone = Europe/Berlin\nmodel =",
        PLAIN + "memory = 6GB\n",
    ],
)
def test_equivalent_spellings_of_the_file_give_the_same_settings(save, content):
    save(content)
    read = load_settings()
    assert (read.memory, read.keep_days, read.timezone) == (6 * 10**9, 14, ZoneInfo("Europe/Berlin"))
    assert read.model is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("keep_dyas = 3", "did you mean keep_days?"),
        ("GATEPOST_MAXSTORAGE=1TB", "did you mean max_storage?"),
        ("database = postgresql://u:hunter2@db/x", "did you mean database_url?"),
        ("colour = blue", "gatepost settings list"),
        ("port = 80", "give --port"),
        ("data = /srv", "only GATEPOST_DATA"),
        ("min_free: 5GB", "NAME = VALUE"),
        ("[gatepost]", "NAME = VALUE"),
        ("postgresql://u:hunter2@db/x?sslmode=require", "NAME = VALUE"),
        ("broker_url = amqp://:hunter2@mq", "broker_url: give one such as redis://"),
        ("min_free = 1,500GB", "ambiguous"),
        ("min_free = 6GB 500MB", "not a size"),
        ("max_storage = 500", "give a unit"),
        ("keep_event_days = 2 weeks", "not a number of days"),
        ("kernels = fast", "'auto'"),
        ('model = "unclosed', "quote is not closed"),
        ("memory = 8GB", "another value on line 2"),
        ("model = caf\udce9", "UTF-8"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(save, run, line, cause):
    save((PLAIN + line).replace("\n", "\r\n").encode(errors="surrogateescape"))
    done = run("events")
    assert (done.status, done.err.count("\n"), "hunter2" in done.err) == (2, 1, False)
    assert "settings.conf, line 6: " in done.err
    assert cause in done.err


@pytest.mark.parametrize(
    ("name", "typed", "advice"),
    [
        ("max_storage", "1.500 GB", "write 1.5GB or 1500GB"),
        ("max_storage", "2,125TB", "write 2.1250TB or 2125TB"),
        ("memory", "16.384 MiB", "write 16.3840MiB or 16384MiB"),
        ("keep_event_days", "1.000", "write 1 or 1000"),
        ("keep_days", "1,500 days", "write 1.5days or 1500days"),
        ("min_free", "1 500 MB", "write it without them"),
        ("min_free", "1.500.000.000", "write it without them"),
    ],
)
def test_a_number_that_can_be_read_two_ways_is_refused_with_both(name, typed, advice):
    assert validation_error(name, typed).endswith(advice)


@pytest.mark.parametrize("typed", ["1.5", "1,5", "1.50", "1.5000", "01.500"])
def test_a_decimal_that_can_be_read_one_way_is_taken(save, typed):
    save(f"max_storage = {typed} GB\nkeep_days = {typed}\ndecode_share = 0,250")
    read = load_settings()
    assert (read.max_storage, read.keep_days, read.decode_share) == (1_500_000_000, 1.5, 0.25)


def test_utf_16_and_a_video_are_refused(save, run):
    save(PLAIN.encode("utf-16"))
    assert "line 1: this is not UTF-8" in run("events").err
    save(bytes(200_000))
    assert "not a settings file" in run("events").err


def test_a_variable_overrides_the_file_but_hides_no_error_in_it(save, run, monkeypatch):
    monkeypatch.setenv("GATEPOST_MEMORY", "8GB")
    save(PLAIN)
    listed = run("settings", "list", "--json").json["settings"]
    assert listed["memory"] == {"value": 8 * 10**9, "source": "environment", "needs_restart": False}
    assert (listed["keep_days"]["source"], listed["min_free"]["source"]) == ("file", "default")
    save("memory = lots")
    assert run("events").status == 2


def test_a_misnamed_file_or_variable_gets_a_warning(run, data, monkeypatch):
    data.mkdir(mode=0o700)
    (data / "settings.conf.txt").write_text(PLAIN)
    monkeypatch.setenv("GATEPOST_KEEPDAYS", "3")
    done = run("events")
    assert done.status == 0
    assert "settings.conf.txt is not read" in done.err
    assert "Did you mean GATEPOST_KEEP_DAYS?" in done.err


def test_paths_are_from_the_files_folder_and_reach_the_engine(save, run, data, monkeypatch):
    from vlm_engine.hub import cache_folder

    monkeypatch.delenv("GATEPOST_CACHE", raising=False)
    monkeypatch.delenv("GATEPOST_KERNELS", raising=False)
    save("cache = built things\nkernels = Portable\ndecode_share = 50%")
    assert run("events").status == 0
    assert (cache_folder(), kernels_setting()) == (data / "built things", "portable")
    assert not {"GATEPOST_CACHE", "GATEPOST_KERNELS"} & set(os.environ)
    assert load_settings().decode_share == 0.5


def test_set_and_unset_keep_other_lines_and_fix_a_bad_one(save, run, data, monkeypatch):
    save(PLAIN.replace("memory = 6GB", "Memory=lots"))
    assert run("settings", "set", "memory", "8", "gb").status == 0
    assert run("settings", "unset", "keep-days").status == 0
    assert (data / "settings.conf").read_text() == "# The shed\nmemory = 8 gb\n\ntimezone = Europe/Berlin\n"
    for refused in (("memory", "8"), ("memroy", "8GB"), ("model", "a\nlog = debug"), ("model", " ")):
        assert run("settings", "set", *refused).status == 2
    monkeypatch.setattr("sys.stdin", io.StringIO("redis://:hunter2@mq:6379/0\n"))
    assert run("settings", "set", "broker_url", "-").status == 0
    assert load_settings().broker_url.get_secret_value() == "redis://:hunter2@mq:6379/0"
    assert "hunter2" not in run("settings", "list").out + run("settings", "list", "--json").out
    assert re.search(r"memory +file +8.0GB", run("settings", "list").out)
    assert (data / "settings.conf").stat().st_mode & 0o077 == 0


def parsed(content):
    with tempfile.TemporaryDirectory() as folder:
        (file := SettingsFile(Path(folder))).path.write_bytes(content)
        return from_file(file)


@seeded
@given(
    st.integers(200, 999_999),
    st.sampled_from([("MB", 10**6), ("GB", 10**9), ("TB", 10**12), ("GiB", 2**30), ("G", 10**9)]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.lists(st.text(" \t", max_size=2), min_size=4, max_size=4),
    st.sampled_from(["", "'", '"']),
    st.sampled_from(["\n", "\r\n", "\r", ""]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_size_is_the_same_however_it_is_typed(count, unit, case, gaps, quote, end, encoding):
    line = "{}max_storage{}={}".format(*gaps) + f"{quote}{count}{gaps[3]}{unit[0]}{quote}{end}"
    assert Settings(**parsed(case(line).encode(encoding))).max_storage == count * unit[1]


@seeded
@given(st.dictionaries(st.sampled_from(NAMES), st.text(min_size=1).filter(str.isprintable), max_size=4))
def test_what_is_written_is_read_back(values):
    with tempfile.TemporaryDirectory() as folder:
        (file := SettingsFile(Path(folder))).change(values)
        assert {name: entry.value for name, entry in file.entries().items()} == values


@seeded
@given(
    st.lists(
        st.binary(max_size=20)
        | st.builds("{}={}".format, st.sampled_from(NAMES), st.text() | st.floats()).map(str.encode),
        max_size=3,
    )
)
def test_any_bytes_give_settings_or_a_line_number(lines):
    try:
        values = parsed(b"\n".join(lines))
    except CommandError as error:
        assert re.search(r"settings.conf, line \d+: \S", str(error))
    else:
        assert Settings(**values).model_fields_set >= set(values)


@seeded
@given(st.sampled_from([name for name in NAMES if len(name) > 5]), st.integers(0, 99))
def test_a_name_that_lacks_a_letter_suggests_itself(name, place):
    typed = name[: place % len(name)] + name[place % len(name) + 1 :]
    assume(typed not in NAMES)
    with pytest.raises(CommandError, match=f"did you mean {name}\\?"):
        parsed(f"{typed} = 1".encode())


def test_a_misspelt_line_can_be_unset(save, run):
    save("keepdays = 3\nmemory = 6GB\n")
    assert [run("settings", "unset", "keepdays").status for _ in range(2)] == [0, 2]
    assert load_settings().memory == 6 * 10**9


def test_a_models_folder_is_found_from_the_data_folder(save, data):
    save("model = ./mine\nlarge_model = someone/large")
    assert (load_settings().model, load_settings().large_model) == (str(data / "mine"), "someone/large")
