"""Loads a checkpoint through mlx-vlm, and picks the path that runs it."""

from pathlib import Path

from mlx_vlm.utils import load, load_config

from vlm_engine.runtime.mlx_path import MlxPath
from vlm_engine.runtime.model import Model
from vlm_engine.runtime.prompts import Prompter


def load_model(name: str, folder: Path) -> Model:
    network, processor = load(str(folder), lazy=True, trust_remote_code=False)
    return Model(name, Prompter(processor, network.config), MlxPath(network), _context_tokens(folder))


def _context_tokens(folder: Path) -> int | None:
    config = load_config(folder)
    text_config = config.get("text_config") or config.get("llm_config") or {}
    tokens = text_config.get("max_position_embeddings") or config.get("max_position_embeddings")
    return int(tokens) if tokens else None
