"""mlx-vlm's own expert offload. It gets OpenBLAS, a warm page cache and fp32 scales, which suit it best."""

import sys
import tempfile
import time
from contextlib import redirect_stdout

from vlm_engine import hub
from vlm_engine.diagnosis import prepare_host

WARM_TOKENS, TIMED_TOKENS = 4, 12


def decode_tps(model: str, bits: int, cache_bytes: int, prompt: str) -> float:
    prepare_host()  # Before MLX is imported.
    import mlx.core as mx
    from mlx_vlm import convert, load
    from mlx_vlm.models.cache import make_prompt_cache
    from mlx_vlm.moe_offload import repack

    from vlm_engine.backends.mlx.network import apply_patches

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        convert(str(hub.fetch(model)), f"{folder}/quantized", quantize=True, q_bits=bits, dtype="float32")
        repack(f"{folder}/quantized", f"{folder}/repacked")
        network, processor = load(f"{folder}/repacked", expert_cache_gb=cache_bytes / 1e9)
        apply_patches(network)
        cache, times_s = make_prompt_cache(network.language_model), []
        tokens = getattr(processor, "tokenizer", processor).encode(prompt)
        for _ in range(WARM_TOKENS + TIMED_TOKENS):
            started = time.perf_counter()
            tokens = [network.language_model(mx.array([tokens]), cache=cache).logits[0, -1].argmax().item()]
            times_s.append(time.perf_counter() - started)
    return TIMED_TOKENS / sum(times_s[WARM_TOKENS:])
