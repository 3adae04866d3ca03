"""A stand-in for `mx.fast.metal_kernel` on an NVIDIA GPU, over torch's tensors, for benchmarks/gpu.py."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.support.metal_emulation.shim import Kernel, compile_text, launch, parameters

ARRAYS = SimpleNamespace(
    array=lambda array: torch.from_numpy(array).cuda(),
    float16=torch.float16,
    float32=torch.float32,
    uint32=torch.uint32,
)
_LAUNCH = """
extern "C" int launch(void **buffers, uint x, uint y, uint z, uint threads, void *stream) {
    void *arguments[31];
    for (int i = 0; i < 31; i++)
        arguments[i] = buffers + i;
    return cudaLaunchKernel((void *)kernel, dim3(x, y, z), dim3(threads), arguments, 0, (cudaStream_t)stream);
}
"""


@dataclass(frozen=True)
class OnCuda(Kernel):
    folder: str

    def run(self, buffers, body, sizes, inputs, shapes, outputs):
        signature = parameters(buffers, qualifier="__restrict__")
        text = f'#include "on_cuda.h"\n{self.header}\n__global__ void kernel({signature}) {body}{_LAUNCH}'
        command = [
            "nvcc",
            "-std=c++17",
            "-O3",
            "--use_fast_math",
            "-arch=native",
            "-w",
            "-shared",
            "-Xcompiler",
            "-fPIC",
        ]
        made = [torch.empty(shape, dtype=dtype, device="cuda") for shape, dtype in outputs]
        tensors = [*inputs, *map(_on_device, shapes), *made]
        assert all(tensor.is_contiguous() for tensor in tensors)
        library, stream = (
            compile_text(command, text, self.folder, ".cu"),
            torch.cuda.current_stream().cuda_stream,
        )
        launch(library, [tensor.data_ptr() for tensor in tensors], sizes, stream)
        return made


@functools.cache
def _on_device(shape):
    return torch.tensor(shape, dtype=torch.int32, device="cuda")
