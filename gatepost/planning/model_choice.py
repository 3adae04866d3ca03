"""The model, and the options for it, that a command or the owner asks for."""

from pydantic import BaseModel, ConfigDict


class ModelChoice(BaseModel):
    """A field that is None is left to the planner."""

    model_config = ConfigDict(frozen=True)

    model: str | None = None
    bits: int | None = None
    draft: str | None = None
    kv: str | None = None
    expert_cache_mb: int | None = None
