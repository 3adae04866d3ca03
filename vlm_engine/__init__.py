"""A vision-language model runtime on MLX. Importing it is quick: MLX itself loads with the first model."""

from vlm_engine.config import Options
from vlm_engine.diagnosis import Finding, diagnose
from vlm_engine.engine import DEFAULT_MODEL, Engine, Status, Stream
from vlm_engine.errors import (
    BadRequest,
    Cancelled,
    DoesNotFit,
    DownloadFailed,
    EngineBusy,
    ModelError,
    NoDiskSpace,
    PromptTooLong,
    WeightsLost,
)
from vlm_engine.moe.stats import ExpertUse, Trace
from vlm_engine.types import (
    Chat,
    Choice,
    Generation,
    Question,
    Responder,
    Sampling,
    TokenScore,
    Tool,
    ToolCall,
    Turn,
)

__all__ = [
    "DEFAULT_MODEL",
    "BadRequest",
    "Cancelled",
    "Chat",
    "Choice",
    "DoesNotFit",
    "DownloadFailed",
    "Engine",
    "EngineBusy",
    "ExpertUse",
    "Finding",
    "Generation",
    "ModelError",
    "NoDiskSpace",
    "Options",
    "PromptTooLong",
    "Question",
    "Responder",
    "Sampling",
    "Status",
    "Stream",
    "TokenScore",
    "Tool",
    "ToolCall",
    "Trace",
    "Turn",
    "WeightsLost",
    "diagnose",
]
