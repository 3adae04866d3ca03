"""Examines whether anyone can log in to the dashboard."""

from collections.abc import Iterator
from contextlib import closing

from gatepost.doctor.check import Check
from gatepost.local import LocalService
from gatepost.settings import Settings


def admins(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        names = [user.name for user in service.agent.users.all() if user.role == "admin"]
    if names:
        yield Check("dashboard", "ok", f"admins: {', '.join(names)}")
    else:
        remedy = "Open the set-up link that gatepost serve prints, or run: gatepost user add NAME"
        yield Check("dashboard", "note", "it has no admin yet, so nobody can log in", remedy)
