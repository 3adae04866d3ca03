"""A built wheel is whole, and runs away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("gatepost", "web", "agent", "camera", "vlm_engine", "metal", "common")
BUILT = shutil.ignore_patterns("__pycache__", "*.so", ".*")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A clean copy of the source, and the unpacked wheel made from it."""
    source, installed = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=BUILT)
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, source)
    shipped = {path.relative_to(source) for name in PACKAGES for path in (source / name).rglob("*.*")}
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    (wheel,) = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
    return shipped, installed


def test_the_wheel_holds_every_file_of_every_package(built):
    shipped, installed = built
    assert {".html", ".css", ".js", ".c"} <= {path.suffix for path in shipped}
    assert any("migrations" in path.parts for path in shipped)
    assert [path for path in shipped if not (installed / path).exists()] == []


def test_the_wheel_migrates_a_store_and_loads_its_kernels(built, tmp_path, program):
    program("cc")
    _, installed = built
    # -S skips the .pth files, and with them the editable install of the checkout.
    libraries = os.pathsep.join([str(installed), sysconfig.get_path("platlib")])

    def gatepost(*arguments):
        command = [sys.executable, "-S", "-m", "gatepost", *arguments, "--json"]
        environment = os.environ | {"PYTHONPATH": libraries}
        return json.loads(
            subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE).stdout
        )

    assert "absent.mp4" in gatepost("analyze", "absent.mp4")["errors"][0]["error"]
    checks = {check["name"]: check["status"] for check in gatepost("doctor")["checks"]}
    assert checks["store"] == checks["backend"] == "ok"
    if sys.platform == "linux":
        assert checks["BLAS"] == checks["kernels"] == "ok"
