"""Checks the machine, and on Linux builds the C in metal/. Everything else is declared in pyproject.toml."""

import platform
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Python's own flags come first, and include -fwrapv, which slows the indexing in every inner loop.
SPEED = ["-O3", "-fno-wrapv", "-ffp-contract=fast"]
FLAGS = ["-std=gnu11", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden", *SPEED]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vnni"]


def library(name, sources, flags=()):
    return Extension(
        f"metal._{name}",
        sources,
        depends=files("metal/cpu/*.h"),
        extra_compile_args=[*FLAGS, *flags],
        libraries=["m", "pthread"],
        optional=True,  # Without a compiler the install goes on, and the engine says what it lacks.
    )


def files(pattern):
    return sorted(map(str, Path().glob(pattern)))


def libraries():
    """The same kernels, once for each instruction set. The best that the CPU has is picked at run time."""
    variants = {"portable": ["-DPORTABLE"]}
    if platform.machine() == "x86_64":
        variants |= {"avx2": AVX2, "avx512": AVX512}
    elif platform.machine() == "aarch64":
        variants["neon"] = []
    kernels = [library(name, files("metal/cpu/*.c"), flags) for name, flags in variants.items()]
    return [library("blas", ["metal/blas.c"]), *kernels]


class BuildInTurn(build_ext):
    """The variants share sources, and so the paths of their object files."""

    def build_extensions(self):
        self.parallel = None
        super().build_extensions()


# pip runs this file before it fetches any dependency, whose own errors would name no cause.
runpy.run_path("gatepost/supported.py", run_name="__main__")
setup(ext_modules=libraries() if sys.platform == "linux" else [], cmdclass={"build_ext": BuildInTurn})
