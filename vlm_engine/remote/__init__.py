"""Runs a model on any OpenAI-compatible server. Nothing here imports MLX."""

from vlm_engine.remote.endpoint import Endpoint, RequestLimits, Unavailable
from vlm_engine.remote.engine import RemoteChoice, RemoteEngine, ServerState

__all__ = ["Endpoint", "RemoteChoice", "RemoteEngine", "RequestLimits", "ServerState", "Unavailable"]
