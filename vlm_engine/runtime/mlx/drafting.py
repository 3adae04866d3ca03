"""Speculative decoding: a small model drafts tokens, and the large one checks several in one pass."""

from dataclasses import dataclass
from typing import Any

from mlx_vlm.speculative.drafters import load_drafter, validate_drafter_compatibility

from vlm_engine import hub
from vlm_engine.errors import ModelError
from vlm_engine.runtime.mlx.caches import Cache, make_caches
from vlm_engine.runtime.mlx.turns import Run, Turns
from vlm_engine.runtime.prompts import Prompt


@dataclass(frozen=True)
class Drafter:
    turns: Turns
    draft: Any
    kind: str

    def speculate(self, prompt: Prompt, max_tokens: int) -> tuple[Run, list[Cache]]:
        """The greedy answer from its first token, and the caches that it fills.

        It reads the whole prompt afresh, without a pause. Other requests may run between its tokens.
        """
        caches = make_caches(self.turns.network)
        run = self.turns.start(
            prompt, max_tokens=max_tokens, prompt_cache=caches, draft_model=self.draft, draft_kind=self.kind
        )
        return run, caches


def load_draft(draft_name: str, name: str, network: Any) -> tuple[Any, str]:
    """A drafter that suits the network, and which of mlx-vlm's methods it uses."""
    folder = hub.fetch(draft_name)
    try:
        draft, kind = load_drafter(str(folder), lazy=True)
        validate_drafter_compatibility(network, draft, kind)
    except Exception as error:  # mlx-vlm raises every kind.
        raise ModelError(f"Model {draft_name} cannot draft for {name}: {str(error)[:300]}") from error
    if not type(draft).__module__.startswith("mlx_vlm.speculative."):
        raise ModelError(
            f"Model {draft_name} cannot draft for {name}: it is a model in its own right, and mlx-vlm takes "
            "only a drafter trained for this one (MTP, DFlash or EAGLE-3)"
        )
    return draft, kind
