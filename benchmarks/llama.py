"""The engine beside a natively built llama.cpp: the same model, width of weights, picture and threads.

The two take turns, round by round, so that a machine's changing speed falls on both alike.
"""

import argparse
import ctypes
import io
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import TypeVar

import numpy as np

from benchmarks.engine_worker import measure_round, prepare
from benchmarks.frame import open_frame
from benchmarks.hardware import report
from benchmarks.llama_peer import FORMATS, Peer
from vlm_engine import DEFAULT_MODEL
from vlm_engine.diagnosis import kernels_in_use
from vlm_engine.planning import catalog
from vlm_engine.planning.spec import quantized_bytes

T = TypeVar("T")

MAX_FRAME_SHARE = 0.8
MAX_RSS_MB = 1200
MAX_TEN_TO_ONE_RATIO = 1.6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=os.environ.get("LLAMA_CPP"), help="default: $LLAMA_CPP")
    parser.add_argument("--bits", type=int, choices=FORMATS, action="append", help="default: both")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--image", help="default: a photograph from scikit-image")
    options = parser.parse_args()
    if not options.peer:
        sys.exit("Set LLAMA_CPP to a llama.cpp folder, prepared as in docs/developers/benchmarks.md")
    open_frame(options.image).save(image := io.BytesIO(), "JPEG", quality=95)
    threads, rows, met = kernels_in_use()[1], {"model": DEFAULT_MODEL}, True
    for bits in options.bits or FORMATS:
        found, is_met = compare(Peer(options.peer, bits, threads), image.getvalue(), options.rounds)
        rows |= {f"{bits}-bit {name}": text for name, text in found.items()}
        met &= is_met
    target = (
        f"a frame in {MAX_FRAME_SHARE} of llama.cpp's time, pp256 and tg64 level with it, "
        f"{MAX_RSS_MB} MB, and ten questions in {MAX_TEN_TO_ONE_RATIO} times one"
    )
    return report(rows, target, met=met)


def compare(peer: Peer, image: bytes, rounds: int) -> tuple[dict[str, str], bool]:
    peer.check()
    in_subprocess(prepare, peer.bits)  # Downloading and converting happen once, and are not measured.
    ours, frames, speeds, bandwidths = [], [], [], []
    for _ in range(rounds):
        ours.append(in_subprocess(measure_round, image, peer.bits))
        speeds.append(peer.text_speeds())
        frames.append(peer.frame(image))
        bandwidths.append(read_bandwidth(peer.threads))
    if abs(frames[0].prompt_tokens - ours[0].frame.prompt_tokens) > 8:
        sys.exit(f"llama.cpp read {frames[0].prompt_tokens} tokens for the frame: turn its tiling off")
    frame_s, their_frame_s = median(r.frame.total_s for r in ours), median(f.total_s for f in frames)
    prefill, decode = median(r.prefill_tps for r in ours), median(r.decode_tps for r in ours)
    their_prefill, their_decode = (median(each) for each in zip(*speeds, strict=True))
    one_s, ten_s = median(r.one_question_s for r in ours), median(r.ten_questions_s for r in ours)
    rss_mb, bandwidth = max(r.peak_rss_mb for r in ours), median(bandwidths)
    token_bytes = quantized_bytes(catalog.find_entry(DEFAULT_MODEL).spec.active_parameters, peer.bits)
    rows = {
        "contenders": f"{ours[0].backend} kernels against {FORMATS[peer.bits]}, on {peer.threads} threads",
        "frame": f"{frame_s:.2f} s against {their_frame_s:.2f}: {frame_s / their_frame_s:.2f} of its time",
        "pp256": f"{prefill:.0f} tokens/s against {their_prefill:.0f}: {prefill / their_prefill:.2f}x",
        "tg64": f"{decode:.1f} tokens/s against {their_decode:.1f}: {decode / their_decode:.2f}x",
        "memory read": f"{decode * token_bytes / bandwidth:.0%} of a measured {bandwidth / 1e9:.1f} GB/s",
        "questions": f"one in {one_s:.2f} s, ten in {ten_s:.2f}: {ten_s / one_s:.2f}x",
        "peak RSS": f"{rss_mb:.0f} MB",
        "we said": repr(ours[0].frame.text),
        "it said": repr(frames[0].text),
    }
    is_quick = (
        frame_s <= MAX_FRAME_SHARE * their_frame_s and prefill >= their_prefill and decode >= their_decode
    )
    return rows, is_quick and rss_mb <= MAX_RSS_MB and ten_s <= MAX_TEN_TO_ONE_RATIO * one_s


def in_subprocess(work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def read_bandwidth(threads: int) -> float:
    """Bytes a second, as the C library scans far more memory than any cache holds. The best of five."""
    scan = ctypes.CDLL(None).memchr
    scan.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)
    blocks, times_s = [np.ones(2**28 // threads, np.uint8) for _ in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(lambda block: scan(block.ctypes.data, 0, block.size), blocks))
            times_s.append(time.perf_counter() - started)
    return sum(block.size for block in blocks) / min(times_s)


if __name__ == "__main__":
    sys.exit(main())
