"""Shows the health report as checks, so that `doctor` agrees with the System page and the alerts."""

from collections.abc import Iterator
from contextlib import closing

from agent.health.problem import Health, Problem
from gatepost.control.address import find_listener
from gatepost.doctor.check import Check
from gatepost.local import LocalService
from gatepost.requests.health import HealthRequest
from gatepost.settings import Settings

_NAME_OF_COMPONENT = {"service": "serve", "disk": "storage", "backlog": "jobs", "destinations": "alerts"}
_NAME_OF_KIND = {"disk_full": "disk", "disk_missing": "disk", "mqtt_failing": "MQTT"}


def from_serve(settings: Settings) -> Iterator[Check]:
    """It needs no database, so it also answers while that is down."""
    from gatepost.control.client import RemoteService

    if socket := find_listener(settings.data):
        report: Health = RemoteService(socket).call(HealthRequest())
        yield from map(as_check, report.problems)
        yield from (Check(f"camera {camera.name}", "ok", "watching") for camera in report.cameras)
        if report.status == "ok":
            yield Check("health", "ok", report.summary)


def from_store(settings: Settings) -> Iterator[Check]:
    """With no `serve`, no camera is watched, and `doctor` tries each one itself."""
    if not find_listener(settings.data):
        with closing(LocalService(settings)) as service:
            problems = service.agent.health.report().problems
        yield from (as_check(each) for each in problems if each.camera is None)


def as_check(problem: Problem) -> Check:
    name = _NAME_OF_KIND.get(problem.kind) or _NAME_OF_COMPONENT.get(problem.component, problem.component)
    return Check(
        f"camera {problem.camera}" if problem.camera else name,
        "fault" if problem.level == "error" else "note",
        f"{problem.summary}. {problem.detail}".strip(),
        problem.remedy or None,
    )
