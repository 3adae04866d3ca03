"""The commands that run, size and keep models."""

from gatepost.cli.models.keeping import app
from gatepost.cli.models.planning import plan
from gatepost.cli.models.running import choose, generate

__all__ = ["app", "choose", "generate", "plan"]
