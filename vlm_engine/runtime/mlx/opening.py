"""Makes a network ready to run on MLX."""

import logging
from typing import Any

from vlm_engine.experts.cache import ExpertCache
from vlm_engine.families import find_family
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.options import Options
from vlm_engine.runtime.mixtures.on_mlx import StreamedExperts
from vlm_engine.runtime.mixtures.wiring import find_mixture
from vlm_engine.runtime.mlx import weights
from vlm_engine.runtime.mlx.context import Forward
from vlm_engine.runtime.mlx.drafting import Drafter, load_draft
from vlm_engine.runtime.mlx.limits import set_limits
from vlm_engine.runtime.mlx.plain import PlainPath
from vlm_engine.runtime.mlx.resuming import ResumingPath
from vlm_engine.runtime.mlx.turns import Turns

log = logging.getLogger(__name__)


def open_path(
    checkpoint: Checkpoint, network: Any, options: Options
) -> tuple[ResumingPath | PlainPath, Drafter | None, ExpertCache | None]:
    """`network` is lazily loaded. Dropping it and what this returns frees everything."""
    name, streamed = checkpoint.name, None
    set_limits(options.mlx_limits)
    if options.expert_cache_bytes:
        bits = options.weight_bits if weights.has_fast_narrow_weights() else None
        streamed = StreamedExperts(checkpoint, find_mixture(network), bits, options.expert_cache_bytes)
    if options.weight_bits is not None:
        weights.narrow(network, checkpoint, options.weight_bits, "dense" if streamed else "weights")
    drafter = _open_drafter(name, network, options)
    weights.bring_in(network)
    if streamed:
        streamed.look_ahead()
    if family := find_family(network):
        path = ResumingPath(Forward(network, family), streams=bool(streamed))
        return path, drafter, streamed.cache if streamed else None
    log.warning("%s reads every prompt afresh: reuse is not proved for its architecture", name)
    return PlainPath(drafter.turns if drafter else Turns(network)), drafter, None


def _open_drafter(name: str, network: Any, options: Options) -> Drafter | None:
    if options.draft_model is None:  # The one switch for speculation.
        return None
    draft, kind = load_draft(options.draft_model, name, network)
    weights.bring_in(draft)
    return Drafter(Turns(network, draft), draft, kind)
