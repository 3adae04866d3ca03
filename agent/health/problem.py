"""One thing that is wrong, as every part reports it. This module imports no other part."""

from typing import Literal

from pydantic import Field

from agent.results import Result

Component = Literal[
    "service", "cameras", "recording", "disk", "store", "clock", "models", "backlog", "destinations"
]
Level = Literal["error", "warning", "notice"]


class Problem(Result):
    component: Component
    kind: str = Field(description="A stable name for the cause, such as `disk_full`.")
    level: Level = Field(
        description="An error stops recording, watching or alerts. A warning needs the owner soon. "
        "Both are sent to the destinations. A notice is only shown."
    )
    summary: str = Field(description="What is wrong, in a few words, with no full stop.")
    detail: str = Field("", description="The cause and the figures, in whole sentences.")
    remedy: str = Field("", description="What to do, in whole sentences.")
    camera: str | None = None
