"""What TurboQuant saves and costs on a long prompt, counting every byte against an fp16 cache.

Each setting reads the whole prompt through its own compressed cache. The prompt is this project's manual, and
the tokens that are scored are the text that follows.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.hardware import report
from vlm_engine import DEFAULT_MODEL, Engine, Options, hub, scheduler
from vlm_engine.planning.spec import read_spec

SCORED_TOKENS = 128
CHUNK_TOKENS = 128
TIMED_TOKENS = 16
ROUNDS = 7
SETTINGS = ("k4v4", "k3v3", "auto")
TARGETS = ((3.5, 0.022), (4.3, 0.08))
"""Some setting must be this many times smaller, at no more than this divergence."""


@dataclass
class Trial:
    context: object
    logits: np.ndarray
    nbytes: int
    prefill_tps: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=7872, help="before those that are scored")
    parser.add_argument("--kv", action="append", help=f"default: {', '.join(SETTINGS)}")
    parser.add_argument("--no-peers", action="store_true", help="they take most of the time")
    options = parser.parse_args()
    settings = ("off", *(options.kv or SETTINGS))
    models = {kv: Engine(options.model, Options(kv=kv))._get_runner().model for kv in settings}
    from benchmarks import kv_peers
    from vlm_engine.backends.calibration import kl_divergence

    tokenizer, folder = models["off"].prompt_encoder.tokenizer, hub.fetch(options.model)
    tokens = [
        tokenizer.bos_token_id,
        *tokenizer.encode(f"User: {manual()}")[: options.tokens + SCORED_TOKENS],
    ]
    trials = {kv: scheduler.call(partial(read, model, tokens), 0) for kv, model in models.items()}
    speeds = scheduler.call(lambda: decode_speeds(models["off"].backend, trials), 0)
    fp16_bytes = read_spec(folder).context_bytes(len(tokens))
    scores = {
        kv: (fp16_bytes / t.nbytes, kl_divergence(trials["off"].logits, t.logits)) for kv, t in trials.items()
    }
    rows = {"model": f"{options.model} on {models['off'].backend.name}, {len(tokens)} tokens"}
    if "auto" in models:
        rows["auto chose"] = str(models["auto"].kv or "off")
    for kv, (smaller, kl) in scores.items():
        rows[kv] = (
            f"{trials[kv].nbytes / 1e6:.1f} MB, {smaller:.2f}x smaller, KL {kl:.4f}; "
            f"prefill {trials[kv].prefill_tps:.1f} and decode {speeds[kv]:.1f} tokens/s"
        )
    if not options.no_peers:
        prompt = trials["off"].context.fork(len(tokens) - SCORED_TOKENS)
        for name, peer in kv_peers.measure(folder, prompt, tokens[-SCORED_TOKENS:]).items():
            size = peer.bytes_a_token * len(tokens)
            rows[name] = (
                f"{size / 1e6:.1f} MB, {fp16_bytes / size:.2f}x smaller, KL {peer.divergence:.4f}; "
                f"decode at {peer.decode_share:.2f} of mlx-vlm's plain speed"
            )
    met = all(
        any(smaller >= least and kl <= most for smaller, kl in scores.values()) for least, most in TARGETS
    )
    met &= speeds.get("k4v4", 0) >= speeds["off"]
    return report(rows, f"(times smaller, KL) of {TARGETS}, and k4v4 decoding no slower than off", met=met)


def manual() -> str:
    pages = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
    return "\n".join(page.read_text() for page in pages)[:60_000]


def read(model, tokens: list[int]) -> Trial:
    batch, prompt = model.backend.batch([model.new_cache()]), tokens[:-SCORED_TOKENS]
    started = time.perf_counter()
    for start in range(0, len(prompt), CHUNK_TOKENS):
        batch.advance([prompt[start : start + CHUNK_TOKENS]])
    prefill_tps = len(prompt) / (time.perf_counter() - started)
    logits = np.concatenate([batch.advance([[token]]) for token in tokens[-SCORED_TOKENS:]])
    [context] = batch.close()
    return Trial(context, logits, context.nbytes, prefill_tps)


def decode_speeds(backend, trials: dict[str, Trial]) -> dict[str, float]:
    """Times decoding. The settings alternate, so that changes in the machine's speed affect all alike."""
    speeds = {kv: [] for kv in trials}
    for _ in range(ROUNDS):
        for kv, trial in trials.items():
            token, started = 0, time.perf_counter()
            for left in reversed(range(TIMED_TOKENS)):
                token = backend.decode_greedy(trial.context, token, look_ahead=left > 0)
            speeds[kv].append(TIMED_TOKENS / (time.perf_counter() - started))
    return {kv: median(each) for kv, each in speeds.items()}


if __name__ == "__main__":
    sys.exit(main())
