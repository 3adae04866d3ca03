"""What Gatepost does for a Mac. No Mac runs these: its programs and its messages are simulated."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from gatepost import process
from gatepost.supported import MAX_PYTHON, MIN_PYTHON, why_unsupported

ROOT = Path(__file__).parents[2]
WARNING = (
    "objc[31417]: Class {} is implemented in both /av/.dylibs/libavdevice.62.dylib (0x10be583a8) and "
    "/cv2/.dylibs/libavdevice.61.dylib (0x13a11c3a8). This may cause spurious casting failures.\n"
)


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (("Darwin", "arm64", "14.0", (3, 11)), None),
        (("Darwin", "arm64", "26.1", (3, 14)), None),
        (("Darwin", "arm64", "10.16", (3, 12)), None),
        (("Linux", "aarch64", "", (3, 13)), None),
        (("Darwin", "arm64", "13.7.1", (3, 13)), "macOS 14 or later, and this Mac has 13.7.1"),
        (("Darwin", "x86_64", "15.1", (3, 13)), "Apple Silicon"),
        (("Darwin", "arm64", "15.1", (3, 9)), "Python 3.11 to 3.14, and this is 3.9"),
        (("Linux", "x86_64", "", (3, 15)), "Python 3.11 to 3.14, and this is 3.15"),
        (("Windows", "AMD64", "", (3, 13)), "macOS and Linux"),
    ],
)
def test_a_machine_that_the_wheels_do_not_suit_is_told_why(machine, expected):
    reason = why_unsupported(*machine)
    assert expected in reason if expected else reason is None


def test_pip_is_given_the_same_range_of_pythons():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    assert declared == f">=3.{MIN_PYTHON[1]},<3.{MAX_PYTHON[1] + 1}"


def test_make_and_pip_stop_before_installing_anything(tmp_path, program):
    pretend = (
        "import platform as p; p.system, p.machine = lambda: 'Darwin', lambda: 'x86_64'; import runpy, sys"
    )
    intel = tmp_path / "python"
    intel.write_text(f"#!{sys.executable}\n{pretend}\nrunpy.run_path(sys.argv[-1], run_name='__main__')\n")
    intel.chmod(0o755)
    make = [program("make"), "setup", f"PYTHON={intel}", f"VENV={tmp_path / 'venv'}"]
    for command in (make, [intel, "setup.py"]):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode and done.stderr.startswith("Gatepost needs a Mac with Apple Silicon")
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize(("limits", "raised"), [((256, 1000), 1000), ((900, 900), 900)])
def test_the_open_file_limit_is_raised_as_far_as_it_may_be(limits, raised):
    done = python(
        "import resource as r; from gatepost.process import raise_open_file_limit\n"
        f"r.setrlimit(r.RLIMIT_NOFILE, {limits}); raise_open_file_limit()\n"
        "print(r.getrlimit(r.RLIMIT_NOFILE)[0])"
    )
    assert done.stdout == f"{raised}\n"


def test_a_mac_is_kept_awake_for_as_long_as_serve_runs(run, monkeypatch):
    def caffeinates():
        return [each.cmdline()[-2:] for each in psutil.Process().children() if "caffeinate" in each.cmdline()]

    def open_listener(*_):
        seen.extend(caffeinates())
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(process, "sys", type("sys", (), {"platform": "darwin"}))
    monkeypatch.setattr(
        process, "KEEP_AWAKE", (sys.executable, "-c", "import signal; signal.pause()", "caffeinate")
    )
    monkeypatch.setattr("gatepost.server.main.limit_malloc_arenas", lambda: None)
    monkeypatch.setattr("gatepost.server.main.raise_open_file_limit", lambda: seen.append("limit"))
    monkeypatch.setattr("gatepost.server.main.open_listener", open_listener)
    assert run("serve").status == 0
    assert (seen, caffeinates()) == (["limit", ["-w", str(os.getpid())]], [])


@pytest.mark.parametrize(("first", "second"), [("av", "cv2"), ("cv2", "av")])
@pytest.mark.parametrize(
    ("ending", "expected"),
    [("", "after"), ("import absent", "No module named 'absent'"), ("os._exit(3)", "")],
)
def test_only_the_duplicate_class_warnings_are_hidden(tmp_path, first, second, ending, expected):
    real = WARNING.format("SDLApplication") + "dyld: Symbol not found\n"
    noise = WARNING.format("AVFFrameReceiver") + WARNING.format("AVFAudioReceiver") + real
    (tmp_path / f"{first}.py").touch()
    (tmp_path / f"{second}.py").write_text(f"import os\nos.write(2, {noise.encode()!r})\n{ending}")
    as_mac = "import subprocess, sys; sys.platform = 'darwin'"
    code = f"{as_mac}; import gatepost, {first}, {second}; sys.exit('after')"
    shown = python(code, cwd=tmp_path).stderr
    assert shown.startswith(real) and expected in shown and "AVF" not in shown
