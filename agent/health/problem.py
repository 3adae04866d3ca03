"""What is wrong, as every part reports it, and the report that gathers it. This imports no other part."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from agent.results import CameraStatus, Moment, Result

Component = Literal[
    "service", "cameras", "recording", "disk", "store", "clock", "models", "backlog", "destinations"
]
Level = Literal["error", "warning", "notice"]
Status = Literal["ok", "warning", "error"]

STARTING = "starting"
"""The kind of a camera that has not had time to connect and be analysed."""


class Problem(Result):
    component: Component
    kind: str = Field(description="A stable name for the cause, such as `disk_full`.")
    level: Level = Field(
        description="An error stops recording, watching or alerts. A warning needs the owner soon. "
        "Both are sent to the destinations. A notice is only shown."
    )
    summary: str = Field(description="What is wrong, in a few words, with no full stop.")
    detail: str = Field(default="", description="The cause and the figures, in whole sentences.")
    remedy: str = Field(default="", description="What to do, in whole sentences.")
    camera: str | None = None


class Health(Result):
    status: Status = Field(description="The level of the worst problem. Notices leave it `ok`.")
    summary: str = Field(description="One line: that all is well, or what is wrong and what to do.")
    problems: list[Problem] = Field(description="The worst first.")
    cameras: list[CameraStatus]
    checked_at: Moment


def make_report(problems: Iterable[Problem], cameras: Sequence[CameraStatus], now: datetime) -> Health:
    levels, components = get_args(Level), get_args(Component)
    # Two checks can find the same thing, and the first stands.
    distinct: dict[object, Problem] = {}
    for problem in problems:
        distinct.setdefault((problem.kind, problem.summary), problem)
    # A fault of the whole system goes before the faults of single cameras, which it may have caused.
    ordered = sorted(
        distinct.values(),
        key=lambda each: (
            levels.index(each.level),
            each.camera is not None,
            components.index(each.component),
        ),
    )
    worst = ordered[0].level if ordered else "notice"
    return Health(
        status="ok" if worst == "notice" else worst,
        summary=_summary(ordered, len(cameras)),
        problems=ordered,
        cameras=list(cameras),
        checked_at=now,
    )


def sentence(text: str) -> str:
    """Makes a sentence of an error's message."""
    return text and text[0].upper() + text[1:] + ("" if text[-1] in ".?!" else ".")


def _summary(ordered: Sequence[Problem], num_cameras: int) -> str:
    serious = [each for each in ordered if each.level != "notice"]
    if not serious:
        starting = [each.camera for each in ordered if each.kind == STARTING]
        if starting:
            return f"{starting[0]} is starting." if len(starting) == 1 else "The cameras are starting."
        return "All is well."
    first = serious[0]
    headline, remedy, num_others = first.summary, first.remedy, len(serious) - 1
    offline = [each for each in serious if each.camera and each.kind == "offline"]
    if first in offline and len(offline) == num_cameras > 1:
        headline, num_others = f"All {num_cameras} cameras are offline", len(serious) - num_cameras
        remedy = "Check this machine's network, and the switch or router that the cameras use."
    others = {0: "", 1: "There is 1 more problem."}.get(num_others, f"There are {num_others} more problems.")
    return " ".join(filter(None, (f"{headline}.", remedy, others)))
