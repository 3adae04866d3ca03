"""The NEON kernels on any machine: cross-compiled, and run under qemu-user.

Each call's arguments are copied into a file, with their pointers changed to where the driver maps it.
"""

import ctypes
import subprocess
from functools import partial
from pathlib import Path

from metal.codec import SINK_TOKENS, KVCodec
from metal.cpu import abi
from metal.cpu.kernels import Kernels
from metal.cpu.transformer import PAGE_TOKENS
from metal.cpu.weights import SCALE_TYPES

BASE = 0x20_0000_0000
SOURCES = Path(abi.__file__).parent


class EmulatedKernels(Kernels):
    def __init__(self, folder, compiler, qemu):
        flags = ["-std=gnu11", "-O3", "-ffp-contract=fast", "-Wall", "-Wextra", "-Werror", "-static"]
        sources = [Path(__file__).with_name("driver.c"), *SOURCES.glob("*.c")]
        build = [compiler, *flags, f"-DBASE={BASE}", f"-I{SOURCES}", *sources, "-lm", "-o", folder / "driver"]
        subprocess.run(build, check=True)
        # A Cortex-A53 has nothing past the first Armv8, so what runs here runs on any.
        self._library = _Library([qemu, "-cpu", "cortex-a53", folder / "driver"], folder / "call")
        self.variant, self.threads = "neon", 2


class _Library:
    def __init__(self, command, file):
        self._command, self._file = command, file

    def gp_linear(self, matrix, norm, x, rows, y):
        call, matrix = _Call(), matrix._obj
        norm = call.put(call.norm(norm._obj, matrix.inputs)) if norm else 0
        x, y = call.lend(x.value, 4 * rows * matrix.inputs), call.lend(y.value, 4 * rows * matrix.outputs)
        return self._run(call, 0, call.put(call.matrix(matrix)), norm, x, rows, y)

    def gp_encode(self, stack, x, rows):
        call, width = _Call(), stack._obj.layers[0].query.inputs
        return self._run(call, 1, call.stack(stack._obj), call.lend(x.value, 4 * rows * width), rows)

    def gp_decode(self, stack, codecs, sequences, count, x):
        call, stack = _Call(), stack._obj
        token_bytes = 4 * stack.depth * stack.layers[0].key.outputs
        heads, codecs = stack.layers[0].key.outputs // stack.head_size, [c.contents for c in codecs or ()]
        packed_bytes = heads * sum(map(_block_bytes, codecs))
        moved = (abi.CSequence * count)()
        for new, old in zip(moved, sequences, strict=True):
            pages = [
                call.lend(page, packed_bytes if index < old.packed else token_bytes * PAGE_TOKENS)
                for index, page in enumerate(old.pages[: -(-(old.past + old.rows) // PAGE_TOKENS)])
            ]
            new.pages = ctypes.cast(call.put((ctypes.c_void_p * len(pages))(*pages)), type(old.pages))
            new.past, new.rows, new.packed = old.past, old.rows, old.packed
            new.sinks = call.copy(old.sinks, token_bytes * SINK_TOKENS)
        x = call.lend(x.value, 4 * sum(each.rows for each in sequences) * stack.layers[0].query.inputs)
        addresses = call.put((ctypes.c_void_p * len(codecs))(*map(call.codec, codecs))) if codecs else 0
        return self._run(call, 2, call.stack(stack), addresses, call.put(moved), count, x)

    def gp_pack(self, codec, plain, packed, heads, tokens, kind=3):
        call, codec = _Call(), codec._obj
        plain = call.lend(plain.value, 4 * heads * PAGE_TOKENS * codec.size)
        self._run(
            call,
            kind,
            call.codec(codec),
            plain,
            call.lend(packed.value, heads * _block_bytes(codec)),
            heads,
            tokens,
        )

    def gp_unpack(self, *arguments):
        self.gp_pack(*arguments, kind=4)

    def _run(self, call, *arguments):
        call.image[: 8 * len(arguments)] = bytes((ctypes.c_int64 * len(arguments))(*arguments))
        self._file.write_bytes(call.image)
        subprocess.run([*self._command, self._file], check=True)
        after = self._file.read_bytes()
        for address, (place, size) in call.lent.items():
            ctypes.memmove(address, after[place - BASE : place - BASE + size], size)
        return 0


def _block_bytes(codec):
    return KVCodec(codec.size, codec.keys.bits, codec.values.bits).block_bytes


class _Call:
    def __init__(self):
        self.image = bytearray(64)
        self.lent = {}

    def put(self, data):
        self.image += bytes(-len(self.image) % 64)
        place = BASE + len(self.image)
        self.image += bytes(data)
        return place

    def copy(self, address, size):
        return address and self.put(ctypes.string_at(address, size))

    def lend(self, address, size):
        """What the kernels write there is copied back."""
        if address not in self.lent:
            self.lent[address] = self.copy(address, size), size
        return self.lent[address][0]

    def matrix(self, m, slots=1):
        count = slots * m.outputs * m.inputs
        scale_bytes = SCALE_TYPES[m.scale_type]().itemsize
        sizes = count * m.bits // 8, *[scale_bytes * count // (m.group or 1)] * 2, 4 * m.outputs
        addresses = map(self.copy, (m.codes, m.scales, m.offsets, m.bias), sizes)
        return abi.CMatrix(*addresses, m.outputs, m.inputs, m.bits, m.group, m.scale_type, m.gain)

    def mlp(self, mlp, slots=1):
        return abi.CMlp(*(self.matrix(each, slots) for each in (mlp.gate, mlp.up, mlp.down)), mlp.uses_gelu)

    def norm(self, norm, width):
        return abi.CNorm(self.copy(norm.weight, 4 * width), self.copy(norm.bias, 4 * width), norm.epsilon)

    def codec(self, old):
        turns = (
            ctypes.cast(self.copy(each, 4 * old.size**2), type(each)) for each in (old.rotation, old.inverse)
        )
        return self.put(abi.CCodec(old.size, *turns, old.keys, old.values))

    def stack(self, stack):
        layers = (abi.CLayer * stack.depth)()
        for new, old in zip(layers, stack.layers[: stack.depth], strict=True):
            norm = partial(self.norm, width=old.query.inputs)
            for name, kind in abi.CLayer._fields_:
                setattr(
                    new,
                    name,
                    {abi.CMatrix: self.matrix, abi.CMlp: self.mlp}.get(kind, norm)(getattr(old, name)),
                )
        moved = abi.CStack(
            ctypes.cast(self.put(layers), type(stack.layers)), stack.depth, stack.head_size, stack.rope_base
        )
        if stack.experts:  # They are resident, since no callback could cross to the emulator.
            old = stack.experts.contents
            experts = abi.CExperts(self.mlp(old.first, stack.depth * old.count), old.count, old.active)
            moved.experts = ctypes.cast(self.put(experts), type(stack.experts))
        return self.put(moved)
