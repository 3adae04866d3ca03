"""The C kernels under AddressSanitizer and UBSan, on the shapes that odd_shapes.c sweeps."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.metal.conftest import NATIVE
from tests.metal.emulated import SOURCES

DRIVER = Path(__file__).with_name("odd_shapes.c")
FLAGS = ["-std=gnu11", "-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS += ["-DINLINE=static inline"]  # Inlined or optimized, instrumented code takes minutes to compile.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
VARIANTS = {
    "portable": (4, ["-DPORTABLE"]),
    "neon": (4, []),
    "avx2": (8, AVX2),
    "avx512": (16, [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vnni"]),
}
# New memory reads as NaN. The leak checker needs ptrace, which containers often forbid.
OPTIONS = {"ASAN_OPTIONS": "malloc_fill_byte=255:max_malloc_fill_size=100000000:detect_leaks=0"}


@pytest.fixture(scope="module", params=NATIVE)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def drive(variant, program, tmp_path_factory):
    driver, sources = tmp_path_factory.mktemp(variant) / "odd_shapes", [DRIVER, *SOURCES.glob("*.c")]
    build = [program("cc"), *FLAGS, *VARIANTS[variant][1], f"-I{SOURCES}", *sources, "-lm", "-pthread"]
    subprocess.run([*build, "-o", driver], check=True)
    return lambda *words: subprocess.run(
        [driver, *map(str, words)], env=OPTIONS, capture_output=True, text=True, timeout=300, check=False
    )


# The threads' scratch is one allocation, so only with one thread does a thread's part end at a red zone.
@pytest.mark.parametrize("threads", [1, 3])
def test_odd_shapes_run_clean(drive, variant, threads):
    done = drive(threads)
    assert done.returncode == 0, done.stderr
    assert (done.stdout, done.stderr) == (f"{VARIANTS[variant][0]} lanes\n", "")


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("short-input", r"AddressSanitizer.*READ.*round_row"),
        ("short-output", r"heap-buffer-overflow.*store_outputs"),
        ("past-a-piece", r"heap-buffer-overflow.*make_mistake"),
        ("before-a-piece", r"use-after-poison.*make_mistake"),
        ("misaligned", r"linear\.h.*runtime error: load of misaligned address"),
        ("unwritten", r"requires is_broken \|\| isfinite"),
    ],
)
def test_a_mistake_would_be_caught(drive, mistake, report):
    assert drive(1, "none").returncode == 0
    done = drive(1, mistake)
    assert done.returncode != 0
    assert re.search(report, done.stderr, re.DOTALL), done.stderr


def test_every_exported_kernel_is_driven():
    exported = set(re.findall(r"EXPORT \w+ (\w+)\(", (SOURCES / "kernels.h").read_text()))
    assert exported == set(re.findall(r"\b(gp_\w+)\(", DRIVER.read_text()))
