"""The Metal kernels' unchanged bodies as CUDA, against torch's fp16 attention. It needs nvcc and torch.

    python -m benchmarks.gpu
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m benchmarks.gpu --check

This shows that the bodies are sound on a real GPU. It says nothing of their speed on a Mac.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch.nn.functional import scaled_dot_product_attention

from metal.codec import SINK_TOKENS, KVCodec
from metal.gpu.launch import Launcher
from tests.support.metal_emulation.cuda import ARRAYS, OnCuda

TARGET = 1.4
LENGTHS = (32_768, 131_072)
KEY_HEADS, GROUP, SIZE, PLAIN_TOKENS = 8, 4, 128, 64
DISTORTIONS = {2: 0.1175, 3: 0.0345, 4: 0.0095, 8: 0.0001}
CHECKED = [(KVCodec(64, 4, 4), 3), (KVCodec(80, 3, 2), 7), (KVCodec(128, 8, 3), 4), (KVCodec(256, 2, 8), 1)]
LAYERS = 8
"""Each call reads other memory than the last, as a model's layers do, so that no cache serves it."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--check", action="store_true", help="only compare results, on small inputs")
    parser.add_argument("--simdgroups", type=int, default=2048, help="how many attention is spread over")
    options = parser.parse_args()
    torch.manual_seed(0)
    folder = Path(tempfile.gettempdir(), "gatepost-cuda")
    folder.mkdir(exist_ok=True)
    launcher = partial(Launcher, make_kernel=partial(OnCuda, folder=folder), arrays=ARRAYS)
    if options.check:
        return int(not all(is_right(codec, launcher(codec), 2, group, 640) for codec, group in CHECKED))
    source = torch.zeros(2**28, device="cuda")
    bandwidth = (
        2 * source.nbytes / seconds_each([partial(torch.add, source, 0, out=torch.empty_like(source))])
    )
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}; a copy moves {bandwidth / 1e12:.2f} TB/s"
    )
    codec, met = KVCodec(SIZE, 4, 4), True
    ours = launcher(codec, simdgroups=options.simdgroups)
    for tokens in LENGTHS:
        met &= (
            is_right(codec, ours, KEY_HEADS, GROUP, tokens)
            and compare_with_torch(ours, tokens, bandwidth) >= TARGET
        )
    print(f"Target of {TARGET}x: {'met' if met else 'MISSED'}")
    return int(not met)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def is_right(codec: KVCodec, launcher: Launcher, heads: int, group: int, tokens: int) -> bool:
    """Compares with uncompressed attention. The codec's distortion must explain the whole error."""
    keys, values = (noise(heads, tokens + 11, codec.size) for _ in range(2))
    queries = noise(heads, group, codec.size).float() * codec.size**-0.5
    packed = launcher.pack(keys[:, :tokens].contiguous(), values[:, :tokens].contiguous())
    plain = (torch.cat([x[:, :SINK_TOKENS], x[:, tokens:]], 1) for x in (keys, values))
    expected = (queries @ keys.float().mT).softmax(-1) @ values.float()
    error = ((launcher.attend(queries, packed, *plain) - expected).norm() / expected.norm()).item()
    explained = (DISTORTIONS[codec.key_bits] + DISTORTIONS[codec.value_bits]) ** 0.5
    print(f"{codec}, {tokens} tokens: error {error:.3f}, of which the distortion explains {explained:.3f}")
    return error < 1.25 * explained


def compare_with_torch(launcher: Launcher, tokens: int, bandwidth: float) -> float:
    queries, ours, theirs = noise(KEY_HEADS, GROUP, SIZE), [], {"grouped": [], "folded": []}
    for _ in range(LAYERS):
        keys, values = noise(KEY_HEADS, tokens, SIZE), noise(KEY_HEADS, tokens, SIZE)
        packed = launcher.pack(*(x[:, :-PLAIN_TOKENS].contiguous() for x in (keys, values)))
        plain = [x[:, -PLAIN_TOKENS - SINK_TOKENS :].contiguous() for x in (keys, values)]
        ours.append(partial(launcher.attend, queries.float() * SIZE**-0.5, packed, *plain))
        # torch gets the better of two forms: a row for each query head, or a group's queries as rows.
        sdpa = partial(scaled_dot_product_attention, key=keys[None], value=values[None])
        theirs["grouped"].append(partial(sdpa, queries.reshape(1, -1, 1, SIZE), enable_gqa=True))
        theirs["folded"].append(partial(sdpa, queries[None]))
    our_s, their_s = seconds_each(ours), min(map(seconds_each, theirs.values()))
    share = sum(x.nbytes for x in (*packed, *plain)) / our_s / bandwidth
    print(
        f"{tokens} tokens: {our_s * 1e6:.1f} us against {their_s * 1e6:.1f}, {their_s / our_s:.2f}x; "
        f"{share:.0%} of the copy's bandwidth, and torch {2 * keys.nbytes / their_s / bandwidth:.0%}"
    )
    return their_s / our_s


def seconds_each(calls: list[Callable[[], object]]) -> float:
    """Times the calls, replayed as a CUDA graph, so that Python's time is in neither side's."""
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    times_ms = []
    for _ in range(30):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return median(times_ms) / 1000 / len(calls)


if __name__ == "__main__":
    sys.exit(main())
