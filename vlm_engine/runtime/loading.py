"""Loads a checkpoint through mlx-vlm, and picks the path that runs it."""

import logging
from pathlib import Path
from typing import Any

from mlx_vlm.utils import load, load_config

from metal.cpu.kernels import Kernels
from vlm_engine.errors import ModelError
from vlm_engine.runtime import smolvlm
from vlm_engine.runtime.backend import Backend
from vlm_engine.runtime.cpu_path import CpuPath
from vlm_engine.runtime.mlx_path import MlxPath
from vlm_engine.runtime.model import Model
from vlm_engine.runtime.prompts import Prompter

log = logging.getLogger(__name__)


def load_model(name: str, folder: Path, kernels: Kernels | None) -> Model:
    network, processor = load(str(folder), lazy=True, trust_remote_code=False)
    backend = _choose_backend(name, folder, network, kernels)
    if isinstance(backend, CpuPath):
        smolvlm.resize_once(processor)
    return Model(name, Prompter(processor, network.config), backend, _context_tokens(folder))


def _choose_backend(name: str, folder: Path, network: Any, kernels: Kernels | None) -> Backend:
    if kernels is None:
        return MlxPath(network)
    obstacle = smolvlm.find_obstacle(network)
    if obstacle is None:
        try:
            return smolvlm.accelerate(name, folder, network, kernels)
        except ModelError as error:  # The cache is full or read-only.
            obstacle = str(error)
    log.warning("%s is on the slow path, plain MLX on the CPU: %s", name, obstacle)
    return MlxPath(network)


def _context_tokens(folder: Path) -> int | None:
    config = load_config(folder)
    text_config = config.get("text_config") or config.get("llm_config") or {}
    tokens = text_config.get("max_position_embeddings") or config.get("max_position_embeddings")
    return int(tokens) if tokens else None
