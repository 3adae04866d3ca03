"""Granite at 4 bits, with its experts streamed from a cold disk, beside mlx-vlm's offload and llama.cpp."""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import eviction, offload_peer
from benchmarks.hardware import peak_rss_mb, report
from benchmarks.llama import in_subprocess
from benchmarks.llama_peer import FORMATS, Peer
from vlm_engine import Engine, ExpertUse, Options
from vlm_engine.diagnosis import kernels_in_use
from vlm_engine.moe.cache import READER_THREADS
from vlm_engine.moe.reader import ALIGNMENT, ExpertLayout, aligned_bytes, open_descriptor
from vlm_engine.planning import catalog
from vlm_engine.planning.spec import quantized_bytes

BITS = 4
ANSWER_TOKENS = 64
PROMPTS = (
    "How does a security camera tell a person from a passing shadow?",
    "Write a polite note to a neighbour whose dog keeps getting into my garden.",
    "Give me a recipe for lentil soup.",
)
SHARES = (1 / 24, 0.125, 0.25, 0.5, 0.75, 1.0)
ROUNDS = 3
MAX_OTHER_MB = 300
MIN_SHARE_OF_BOUND, MIN_RATIO_TO_OFFLOAD, MIN_RATIO_TO_LLAMA = 0.7, 5, 0.9


@dataclass(frozen=True)
class Run:
    tokens: list[list[int]]
    decode_tps: float
    use: ExpertUse
    peak_rss_mb: float
    pinned_rate: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=os.environ.get("LLAMA_CPP"), help="default: $LLAMA_CPP")
    parser.add_argument("--plot", type=Path, help="a picture to write, of speed and hit rate by cache size")
    options = parser.parse_args()
    if not options.peer:
        sys.exit("Set LLAMA_CPP to a llama.cpp folder, prepared as in docs/developers/benchmarks.md")
    layout = in_subprocess(prepare)
    rows, met = {"model": eviction.MODEL}, True
    for found, is_met in (against_llama(options.peer), at_a_quarter(layout), sweep(layout, options.plot)):
        rows, met = rows | found, met and is_met
    target = (
        f"dense weights + cache + {MAX_OTHER_MB} MB, {MIN_SHARE_OF_BOUND:.0%} of the disk's bound, a pinned "
        f"quarter's hits, {MIN_RATIO_TO_OFFLOAD}x the offload, {MIN_RATIO_TO_LLAMA}x llama.cpp, "
        "and the same tokens"
    )
    return report(rows, target, met=met)


def against_llama(folder: Path) -> tuple[dict[str, str], bool]:
    rows, met = {}, True
    for bits, name in FORMATS.items():
        peer = Peer(folder, bits, kernels_in_use()[1], "granite")
        rounds = [
            (in_subprocess(answer, None, bits).decode_tps, peer.text_speeds()[1]) for _ in range(ROUNDS)
        ]
        own, theirs = (median(each) for each in zip(*rounds, strict=True))
        rows[f"resident, {bits}-bit"] = (
            f"{own:.1f} tokens/s against {name}'s {theirs:.1f}: {own / theirs:.2f}x"
        )
        met &= own >= MIN_RATIO_TO_LLAMA * theirs
    return rows, met


def at_a_quarter(layout: ExpertLayout) -> tuple[dict[str, str], bool]:
    size, shape = cache_bytes(layout, 0.25), catalog.find_entry(eviction.MODEL).spec
    rounds = [(cold(layout, size), disk_rate(layout)) for _ in range(ROUNDS)]
    run, rate = rounds[0][0], median(rate for _, rate in rounds)
    tps, rss_mb = median(r.decode_tps for r, _ in rounds), max(r.peak_rss_mb for r, _ in rounds)
    use, offload = run.use, in_subprocess(offload_peer.decode_tps, eviction.MODEL, BITS, size, PROMPTS[0])
    missed = (use.read_bytes - use.wasted_bytes) / use.tokens
    dense_mb = quantized_bytes(shape.parameters - shape.experts.parameters, BITS) / 1e6
    other_mb, bound = rss_mb - dense_mb - size / 1e6, rate / missed
    rows = {
        "peak RSS": f"{rss_mb:.0f} MB: {dense_mb:.0f} dense, {size / 1e6:.0f} cached, {other_mb:.0f} more",
        "disk": f"{rate / 1e9:.2f} GB/s; a token misses {missed / 1e6:.1f} MB: at most {bound:.1f} tokens/s",
        "decoding": f"{tps:.1f} tokens/s: {tps / bound:.0%} of that",
        "hits": f"{use.hit_rate:.1%}, against {run.pinned_rate:.1%} for a quarter pinned with hindsight",
        "prefetch": f"{use.prefetched / (use.prefetched + use.misses):.0%} of misses were read ahead; "
        f"{use.wasted_bytes / use.read_bytes:.1%} of the bytes read were wasted",
        "mlx-vlm offload": f"{offload:.2f} tokens/s from a warm page cache: ours is {tps / offload:.1f}x",
    }
    is_quick = tps >= MIN_SHARE_OF_BOUND * bound and tps >= MIN_RATIO_TO_OFFLOAD * offload
    return rows, is_quick and other_mb <= MAX_OTHER_MB and use.hit_rate >= run.pinned_rate


def sweep(layout: ExpertLayout, picture: Path | None) -> tuple[dict[str, str], bool]:
    resident, runs = (
        in_subprocess(answer, None),
        {share: cold(layout, cache_bytes(layout, share)) for share in SHARES},
    )
    rows = {
        f"{share:.0%} cached": f"{run.decode_tps:.1f} tokens/s, {run.use.hit_rate:.0%} hits, "
        f"{run.peak_rss_mb:.0f} MB, {'the same' if run.tokens == resident.tokens else 'OTHER'} tokens"
        for share, run in runs.items()
    }
    if picture:
        plot({cache_bytes(layout, share) / 1e6: run for share, run in runs.items()}, resident, picture)
    return rows, all(run.tokens == resident.tokens for run in runs.values())


def cache_bytes(layout: ExpertLayout, share: float) -> int:
    return round(share * layout.layers * layout.count) * layout.expert_bytes


def prepare() -> ExpertLayout:
    """Downloading and converting happen once, and are not measured."""
    for bits in FORMATS:
        Engine(eviction.MODEL, Options(bits)).load()
    return (
        Engine(eviction.MODEL, Options(BITS, expert_cache_bytes=10**12))
        ._get_runner()
        .model.experts.reader.layout
    )


def cold(layout: ExpertLayout, size: int) -> Run:
    if sys.platform == "linux":
        with layout.shards[0].path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return in_subprocess(answer, size)


def answer(size: int | None, bits: int = BITS) -> Run:
    engine = Engine(eviction.MODEL, Options(bits, prefix_cache_bytes=0, expert_cache_bytes=size))
    with eviction.recording() if size else nullcontext() as steps:
        replies = [engine.generate(prompt, (), ANSWER_TOKENS) for prompt in PROMPTS]
    if size and not engine.status.bypasses_page_cache:
        sys.exit("This file system refuses direct reads, so the disk would not be cold")
    seconds = sum((len(each.tokens) - 1) / each.decode_tps for each in replies)
    tps, tokens = sum(len(each.tokens) - 1 for each in replies) / seconds, [each.tokens for each in replies]
    if not size:
        return Run(tokens, tps, ExpertUse(), peak_rss_mb(), 1)
    slots = size // engine._get_runner().model.experts.reader.layout.expert_bytes
    use = sum((each.experts for each in replies), ExpertUse())
    return Run(tokens, tps, use, peak_rss_mb(), eviction.pinned(steps, slots))


def disk_rate(layout: ExpertLayout) -> float:
    """Bytes a second, in bare direct reads of every expert in a random order, with the CPU otherwise idle."""
    size = layout.expert_bytes // ALIGNMENT * ALIGNMENT
    offsets = np.random.default_rng().permutation(layout.places[:, :, 0, 1].ravel()).tolist()

    def read(share: list[int]) -> None:
        block = aligned_bytes(size)
        with open_descriptor(layout.shards[0].path, is_direct=True) as descriptor:
            for offset in share:
                os.preadv(descriptor, [block.data], offset)

    with ThreadPoolExecutor(READER_THREADS) as pool:
        started = time.perf_counter()
        list(pool.map(read, [offsets[start::READER_THREADS] * 2 for start in range(READER_THREADS)]))
        return 2 * len(offsets) * size / (time.perf_counter() - started)


def plot(runs: dict[float, Run], resident: Run, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 2.8), layout="constrained")
    speed, hits = figure.subplots(1, 2)
    speed.plot(list(runs), [run.decode_tps for run in runs.values()], "o-", label="streamed")
    speed.axhline(resident.decode_tps, linestyle="--", color="grey", label="resident")
    hits.plot(list(runs), [100 * run.use.hit_rate for run in runs.values()], "o-", label="ours")
    hits.plot(list(runs), [100 * r.pinned_rate for r in runs.values()], "--", color="grey", label="pinned")
    for axes, name in ((speed, "Decoding, tokens/s"), (hits, "Hits, %")):
        axes.set(xlabel="Expert cache, MB", ylabel=name, xlim=(0, None), ylim=(0, None))
        axes.legend(loc="lower right")
    figure.savefig(picture)


if __name__ == "__main__":
    sys.exit(main())
