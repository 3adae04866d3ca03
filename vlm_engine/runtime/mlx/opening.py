"""Makes a network ready to run on MLX."""

import logging
from typing import Any

from vlm_engine.families import find_family
from vlm_engine.hub.checkpoint import Checkpoint
from vlm_engine.options import Options
from vlm_engine.runtime.mlx import weights
from vlm_engine.runtime.mlx.context import Reader
from vlm_engine.runtime.mlx.drafting import Drafter, load_draft
from vlm_engine.runtime.mlx.limits import set_limits
from vlm_engine.runtime.mlx.mending import mend
from vlm_engine.runtime.mlx.plain import PlainPath
from vlm_engine.runtime.mlx.resuming import ResumingPath
from vlm_engine.runtime.mlx.turns import Turns

log = logging.getLogger(__name__)


def open_path(
    checkpoint: Checkpoint, network: Any, options: Options
) -> tuple[ResumingPath | PlainPath, Drafter | None]:
    """`network` is lazily loaded. Dropping it and what this returns frees everything."""
    name = checkpoint.name
    set_limits(options.mlx_limits)
    mend(network)
    if options.weight_bits is not None:
        weights.narrow(network, checkpoint, options.weight_bits)
    drafter = _open_drafter(name, network, options)
    weights.bring_in(network)
    if family := find_family(network):
        return ResumingPath(Reader(network, family)), drafter
    log.warning("%s reads every prompt afresh: reuse is not proved for its architecture", name)
    return PlainPath(drafter.turns if drafter else Turns(network)), drafter


def _open_drafter(name: str, network: Any, options: Options) -> Drafter | None:
    if options.draft_model is None:  # The one switch for speculation.
        return None
    draft, kind = load_draft(options.draft_model, name, network)
    weights.bring_in(draft)
    return Drafter(Turns(network, draft), draft, kind)
