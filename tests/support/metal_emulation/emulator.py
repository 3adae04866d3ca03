"""Stand-ins for `mx.fast.metal_kernel` that need no GPU: one runs a kernel, and one checks its types."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from tests.support.metal_emulation.shim import Kernel, compile_text, launch, parameters

GUARD = 256


@dataclass(frozen=True)
class OnCpu(Kernel):
    compiler: str
    folder: str

    def run(self, buffers, body, sizes, inputs, shapes, outputs):
        arguments = ", ".join(f"({each.declared()})buffers[{n}]" for n, each in enumerate(buffers))
        text = (
            f'#include "on_cpu.h"\n{self.header}\nstatic void kernel({parameters(buffers)}) {body}'
            f"static void body() {{ kernel({arguments}); }}"
        )
        command = [
            self.compiler,
            "-std=c++17",
            "-O0",
            "-w",
            "-shared",
            "-fPIC",
            "-fsingle-precision-constant",
        ]
        library = compile_text(command, text, self.folder, ".cc")
        given = [*map(np.array, inputs), *(np.array(shape, np.int32) for shape in shapes)]
        made = [np.array(mx.zeros(shape, dtype)) for shape, dtype in outputs]
        # All ones is NaN: reading past an input, or leaving an output unwritten, spoils the result.
        memory = [np.full(array.nbytes + 2 * GUARD, 255, np.uint8) for array in given + made]
        for block, array in zip(memory, given, strict=False):
            block[GUARD:-GUARD] = array.ravel().view(np.uint8)
        launch(library, [block.ctypes.data + GUARD for block in memory], sizes)
        assert all((block[:GUARD] == 255).all() and (block[-GUARD:] == 255).all() for block in memory)
        filled = zip(memory[len(given) :], made, strict=True)
        return [mx.array(block[GUARD:-GUARD].view(like.dtype).reshape(like.shape)) for block, like in filled]


@dataclass(frozen=True)
class TypeChecked(Kernel):
    compiler: str
    folder: str

    def run(self, buffers, body, sizes, inputs, shapes, outputs):
        signature = parameters(buffers, {"device": "__global", "constant": "__constant"})
        text = f'#include "on_opencl.h"\n{self.header}\n__kernel void check({signature}) {body}'
        language = [
            "-target",
            "spir64",
            "-cl-std=clc++2021",
            "-cl-no-stdinc",
            "-Xclang",
            "-cl-ext=-all,+cl_khr_fp16",
        ]
        compile_text([self.compiler, *language, "-fsyntax-only"], text, self.folder, ".clcpp")
        return [mx.zeros(shape, dtype) for shape, dtype in outputs]
