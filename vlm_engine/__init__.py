"""A vision-language runtime on MLX. Importing it is quick: MLX itself loads with the first model."""

from vlm_engine.diagnosis import Finding, diagnose
from vlm_engine.engine import DEFAULT_MODEL, Engine
from vlm_engine.errors import ModelError
from vlm_engine.generation import Generation

__all__ = ["DEFAULT_MODEL", "Engine", "Finding", "Generation", "ModelError", "diagnose"]
