"""Wraps a Metal kernel's unchanged body as `mx.fast.metal_kernel` would, but for another compiler."""

import ctypes
import hashlib
import math
import subprocess
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TYPES = {"float32": "float", "float16": "half", "uint32": "uint"}


@dataclass(frozen=True)
class Buffer:
    name: str
    type: str
    space: str
    is_output: bool = False

    def declared(self, spaces=None):
        return f"{'' if self.is_output else 'const '}{spaces[self.space] if spaces else ''} {self.type} *"


@dataclass(frozen=True)
class Kernel:
    """Subclasses say how to `run` it."""

    name: str
    input_names: list
    output_names: list
    source: str
    header: str

    def __call__(self, *, inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        assert threadgroup[0] <= 256 and threadgroup[1:] == (1, 1) and grid[0] % threadgroup[0] == 0
        named = list(zip(self.input_names, inputs, strict=True))
        shapes = {f"{name}_shape": array.shape for name, array in named if f"{name}_shape" in self.source}
        buffers = [
            *(
                Buffer(n, type_of(a.dtype), "constant" if math.prod(a.shape) < 8 else "device")
                for n, a in named
            ),
            *(Buffer(name, "int", "constant") for name in shapes),
            *(
                Buffer(n, type_of(t), "device", True)
                for n, t in zip(self.output_names, output_dtypes, strict=True)
            ),
        ]
        assert len(buffers) <= 31
        constants = "".join(f"constexpr int {name} = {value};" for name, value in template)
        body = f'{{{constants}\n#line 1 "{self.name}"\n{self.source}\n}}\n'
        sizes = (grid[0] // threadgroup[0], *grid[1:], threadgroup[0])
        return self.run(
            buffers, body, sizes, inputs, shapes.values(), zip(output_shapes, output_dtypes, strict=True)
        )


def type_of(dtype):
    return TYPES[str(dtype).rpartition(".")[2]]


def parameters(buffers, spaces=None, qualifier=""):
    return ", ".join(f"{each.declared(spaces)}{qualifier} {each.name}" for each in buffers)


def compile_text(command, text, folder, suffix):
    """Raises RuntimeError, as MLX does. Returns where the library is, if the command makes one."""
    source = Path(folder, hashlib.sha256(text.encode()).hexdigest()[:16] + suffix)
    library = source.with_suffix(".so")
    if not library.exists():
        source.write_text(text)
        done = subprocess.run([*command, f"-I{HERE}", source, "-o", library], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
    return library


def launch(library, addresses, sizes, stream=None):
    pointers = (ctypes.c_void_p * len(addresses))(*addresses)
    if status := ctypes.CDLL(str(library)).launch(pointers, *sizes, ctypes.c_void_p(stream)):
        raise RuntimeError(f"The kernel failed, or its threads waited for each other in vain ({status})")
