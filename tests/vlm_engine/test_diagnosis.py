import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from metal.cpu.kernels import supported_variants
from vlm_engine import diagnose

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux has native code to fall back from"
)

ROOT = Path(__file__).parents[2]
REPORT = (
    "import json, vlm_engine; print(json.dumps({f.name: [f.ok, f.detail] for f in vlm_engine.diagnose()}))"
)


def run(*arguments, cwd=ROOT, **variables):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def test_mlx_s_matrix_products_reach_openblas():
    result = run(
        "-c",
        f"{REPORT}; import mlx.core as mx; mx.eval(mx.ones((9, 9)) @ mx.ones((9, 9)))",
        LD_DEBUG="bindings",
    )
    ok, detail = json.loads(result.stdout)["BLAS"]
    assert ok and "OpenBLAS" in detail
    [binding] = [line for line in result.stderr.splitlines() if "libmlx" in line and "`cblas_sgemm'" in line]
    assert "metal/_blas" in binding


def test_says_when_mlx_was_imported_too_early():
    ok, detail = json.loads(run("-c", f"import mlx.core; {REPORT}").stdout)["BLAS"]
    assert not ok
    assert "imported before" in detail


@pytest.mark.parametrize(
    ("setting", "detail"),
    [("off", "slow path"), ("portable", "slower than AVX2"), ("avx9", "GATEPOST_KERNELS=avx9 is ignored")],
)
def test_a_kernel_fallback_is_a_finding(monkeypatch, setting, detail):
    monkeypatch.setenv("GATEPOST_KERNELS", setting)
    [finding] = [finding for finding in diagnose() if finding.name == "kernels"]
    assert not finding.ok
    assert detail in finding.detail


def test_the_widest_variant_is_the_default(monkeypatch):
    monkeypatch.delenv("GATEPOST_KERNELS", raising=False)
    assert diagnose()[-1].detail.startswith(supported_variants()[-1])
    assert ("avx2" in supported_variants()) == (" avx2 " in Path("/proc/cpuinfo").read_text())


@pytest.mark.slow
def test_without_a_compiler_it_installs_runs_and_says_so(tmp_path, checkpoint):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for package in ("common", "metal", "vlm_engine"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("*.so"))
    (source / "gatepost").mkdir()
    for file in ("setup.py", "gatepost/supported.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source / file)
    run("-c", "import setuptools.build_meta as build; build.build_wheel('.')", cwd=source, CC="/no/compiler")
    zipfile.ZipFile(next(source.glob("*.whl"))).extractall(installed)

    # Without the hook of an editable install, which would find the checkout's libraries.
    isolate = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]"
    generate = "assert vlm_engine.Engine(sys.argv[1]).generate('Hello', (), 2).tokens"
    bare = {"PATH": "/no/programs", "TMPDIR": str(tmp_path)}  # MLX compiles too, if it can, and caches that.
    result = run("-c", f"{isolate}; {REPORT}; {generate}", checkpoint("smolvlm"), cwd=installed, **bare)
    for name in ("BLAS", "kernels"):
        ok, detail = json.loads(result.stdout)[name]
        assert not ok
        assert "install a C compiler" in detail
        assert detail in result.stderr
