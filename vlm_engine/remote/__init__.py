"""A model behind any OpenAI-compatible endpoint. Nothing here imports MLX."""

from vlm_engine.remote.choosing import RemoteChoice
from vlm_engine.remote.endpoint import Endpoint, Limits
from vlm_engine.remote.engine import Record, RemoteEngine
from vlm_engine.remote.failures import Unavailable

__all__ = ["Endpoint", "Limits", "Record", "RemoteChoice", "RemoteEngine", "Unavailable"]
