"""One frame to 32 tokens: the engine against mlx-vlm with OpenBLAS, each in a process of its own.

    python -m benchmarks.frame [--image FILE] [--runs N]

Exits 1 if the engine is less than 2.2 times as fast, with the kernels that it picks or with AVX2.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from PIL import Image

from gatepost.ops.bench.results import describe_hardware
from metal import libraries
from metal.cpu.kernels import supported_variants
from vlm_engine import DEFAULT_MODEL, Engine, Options, hub

PROMPT = "Describe this picture in detail."
TOKENS = 32
TARGET = 2.2
PEER = "mlx-vlm"


@dataclass(frozen=True)
class Run:
    text: str
    tokens: int
    first_token_s: float
    decode_tps: float


@dataclass(frozen=True)
class Result:
    name: str
    load_s: float
    first_token_s: float
    decode_tps: float
    total_s: float
    peak_rss_mb: float
    text: str


Runner = Callable[[Image.Image], Run]


def load_engine() -> tuple[str, Runner]:
    engine = Engine(options=Options(prefix_cache_bytes=0))  # Or it would see the frame only once.

    def run(frame: Image.Image) -> Run:
        result = engine.generate(PROMPT, [frame], TOKENS)
        return Run(
            result.text, len(result.tokens), result.prompt_tokens / result.prefill_tps, result.decode_tps
        )

    return f"engine, {engine.backend}", run


def load_peer() -> tuple[str, Runner]:
    name = f"{PEER}, {libraries.install_blas()}" if sys.platform == "linux" else PEER
    import mlx_vlm

    model, processor = mlx_vlm.load(str(hub.fetch(DEFAULT_MODEL)))
    processor.image_processor.do_image_splitting = False
    prompt = mlx_vlm.apply_chat_template(processor, model.config, PROMPT, num_images=1)

    def run(frame: Image.Image) -> Run:
        result = mlx_vlm.generate(model, processor, prompt, [frame], max_tokens=TOKENS, temperature=0)
        first_token_s = result.prompt_tokens / result.prompt_tps
        return Run(result.text.strip(), result.generation_tokens, first_token_s, result.generation_tps)

    return name, run


def measure(contender: str, frame: Image.Image, count: int) -> Result:
    start = time.perf_counter()
    name, run = load_peer() if contender == PEER else load_engine()
    load_s = time.perf_counter() - start
    run(frame)  # Warm-up.
    runs, totals = [], []
    for _ in range(count):
        start = time.perf_counter()
        runs.append(run(frame))
        totals.append(time.perf_counter() - start)
    if any(each.tokens != TOKENS for each in runs):
        sys.exit(f"{name} stopped before {TOKENS} tokens, so its time is not comparable; try another picture")
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(
        name,
        load_s,
        statistics.median(each.first_token_s for each in runs),
        statistics.median(each.decode_tps for each in runs),
        statistics.median(totals),
        peak_rss / 1e6,
        runs[-1].text,
    )


def in_own_process(*arguments: str, kernels: str = "auto") -> str:
    # Left set, these would hold the peer's OpenBLAS to an older CPU's code.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    environment["GATEPOST_KERNELS"] = kernels
    child = subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True)
    if child.returncode:
        sys.exit(child.returncode)
    return child.stdout


def compare() -> int:
    # Downloading and converting happen once, so they belong in neither load time nor peak memory.
    in_own_process("-c", "import vlm_engine; vlm_engine.Engine().load()")
    wider_than_avx2 = sys.platform == "linux" and "avx2" in supported_variants()[:-1]
    contenders = [(PEER, "off"), ("engine", "auto"), *([("engine", "avx2")] if wider_than_avx2 else [])]
    command = ("-m", "benchmarks.frame", *sys.argv[1:], "--only")
    peer, *engines = (
        Result(**json.loads(in_own_process(*command, contender, kernels=kernels)))
        for contender, kernels in contenders
    )
    print(f"{describe_hardware()}\n{DEFAULT_MODEL}: one frame to {TOKENS} tokens, medians\n")
    for result in (peer, *engines):
        print(
            f"{result.name}\n  {result.total_s:.2f} s, {peer.total_s / result.total_s:.1f}x; "
            f"first token {result.first_token_s:.2f} s, then {result.decode_tps:.1f} tokens/s; "
            f"load {result.load_s:.1f} s; peak RSS {result.peak_rss_mb:.0f} MB\n  {result.text!r}"
        )
    if sys.platform != "linux":
        print("\nThe target is for Linux: here both run on the same MLX.")
        return 0
    met = all(peer.total_s / result.total_s >= TARGET for result in engines)
    print(f"\nTarget of {TARGET}x: {'met' if met else 'MISSED'}")
    return 0 if met else 1


def open_frame(path: str | None) -> Image.Image:
    if path:
        return Image.open(path).convert("RGB")
    from skimage import data

    return Image.fromarray(data.stereo_motorcycle()[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--image", help="default: a photograph from scikit-image")
    parser.add_argument("--runs", type=int, default=3, help="timed runs, after one to warm up")
    parser.add_argument("--only", choices=[PEER, "engine"], help="measure one, in this process, as JSON")
    arguments = parser.parse_args()
    if not arguments.only:
        return compare()
    print(json.dumps(asdict(measure(arguments.only, open_frame(arguments.image), arguments.runs))))
    return 0


if __name__ == "__main__":
    sys.exit(main())
