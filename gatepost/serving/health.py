"""What only `serve` knows of Gatepost's health: its processes, its workers, and the wait for the store."""

from collections.abc import Iterator, Sequence

from agent.health.monitor import SEE_THE_LOG
from agent.health.problem import Level, Problem, sentence
from gatepost.requests.processes import ChildStatus
from web.host import Cluster

_WHILE_DOWN: dict[str, tuple[Level, str]] = {
    "recorder": ("error", "Nothing is being recorded."),
    "perception": ("error", "No camera is being analysed."),
    "engine": ("warning", "Events are not being described."),
}


def process_problems(children: Sequence[ChildStatus]) -> Iterator[Problem]:
    for child in children:
        # One failure is mended by a restart within a second.
        if child.down_since and child.failed_at and child.failed_at > child.down_since:
            level, effect = _WHILE_DOWN[child.name]
            yield Problem(
                component="service",
                kind=f"{child.name}_failing",
                level=level,
                summary=f"The {child.name} process keeps stopping",
                detail=f"{effect} It last {child.last_failure}.",
                remedy=SEE_THE_LOG,
            )
    if starved := [child.name for child in children if child.is_starved]:
        yield Problem(
            component="service",
            kind="starved",
            level="warning",
            summary="This machine is too busy to run Gatepost well",
            detail=f"Waiting for the processor or the disk: {', '.join(starved)}.",
            remedy="Stop other busy programs, or use fewer cameras.",
        )


def worker_problems(cluster: Cluster) -> Iterator[Problem]:
    if cluster.fault:
        yield Problem(
            component="models",
            kind="no_workers",
            level="warning",
            summary="No worker can be reached",
            detail=f"Events are not being described. {sentence(cluster.fault)}",
            remedy="Start the broker, and gatepost worker on some machine.",
        )


def store_wait_problem(cause: str) -> Problem:
    return Problem(
        component="store",
        kind="store_not_open",
        level="error",
        summary="The database cannot be opened",
        detail=f"Cameras are recorded but not watched. {sentence(cause)}",
        remedy="Gatepost keeps trying. Run gatepost doctor on its machine.",
    )
