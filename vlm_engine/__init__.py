"""A vision-language runtime on MLX. Importing it is quick: MLX itself loads with the first model."""

from vlm_engine.answering.stream import Stream
from vlm_engine.diagnosis import Finding, diagnose
from vlm_engine.engine import DEFAULT_MODEL, Engine, Status
from vlm_engine.errors import Cancelled, DoesNotFit, EngineBusy, ModelError, WeightsLost
from vlm_engine.experts.trace import Trace
from vlm_engine.experts.use import ExpertUse
from vlm_engine.generation import Choice, Generation, Question
from vlm_engine.options import Options

__all__ = [
    "DEFAULT_MODEL",
    "Cancelled",
    "Choice",
    "DoesNotFit",
    "Engine",
    "EngineBusy",
    "ExpertUse",
    "Finding",
    "Generation",
    "ModelError",
    "Options",
    "Question",
    "Status",
    "Stream",
    "Trace",
    "WeightsLost",
    "diagnose",
]
