"""A vision-language runtime on MLX. Importing it is quick: MLX itself loads with the first model."""

from vlm_engine.answering.stream import Stream
from vlm_engine.chat import Chat, Sampling, Tool, Turn
from vlm_engine.diagnosis import Finding, diagnose
from vlm_engine.engine import DEFAULT_MODEL, Engine, Status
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
from vlm_engine.experts.trace import Trace
from vlm_engine.experts.use import ExpertUse
from vlm_engine.generation import Choice, Generation, Question, TokenScore, ToolCall
from vlm_engine.options import Options
from vlm_engine.responder import Responder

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
