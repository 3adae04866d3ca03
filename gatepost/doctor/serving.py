"""Examines `serve`'s processes, and whether anything would start it again."""

from collections.abc import Iterator

from camera.live.roster import Roster
from gatepost import autostart
from gatepost.control.address import find_listener
from gatepost.doctor.check import Check
from gatepost.requests.processes import ChildrenRequest, ChildStatus
from gatepost.settings import Settings


def service(settings: Settings) -> Iterator[Check]:
    starter = autostart.this_machines()
    if not starter.serves(settings.data):
        if Roster(settings.data).cameras():
            detail = "none is installed, so watching would not resume after a power cut"
            yield Check("service", "note", detail, "Run: gatepost service install")
    elif starter.is_running():
        yield Check("service", "ok", str(starter.file))
    else:
        remedy = f"Run gatepost service start. If it stops again, see: {starter.console(settings.data)}"
        yield Check("service", "fault", "it is installed, but not running", remedy)


def serve(settings: Settings) -> Iterator[Check]:
    from gatepost.control.client import RemoteService

    socket = find_listener(settings.data)
    yield Check("serve", "ok", "running" if socket else "not running")
    if socket:
        for child in RemoteService(socket).call(ChildrenRequest()).children:
            yield _child(child, settings)


def _child(child: ChildStatus, settings: Settings) -> Check:
    name = f"{child.name} process"
    if child.failed_at is None:
        return Check(name, "ok", f"pid {child.pid}" if child.pid else "starting")
    times = "once" if child.restarts == 1 else f"{child.restarts} times"
    when = f"{child.failed_at.astimezone(settings.timezone):%a %Y-%m-%d %H:%M:%S}"
    detail = f"restarted {times}; on {when} it {child.last_failure}"
    remedy = "If it keeps happening, run gatepost serve with GATEPOST_LOG=debug."
    return Check(name, "note" if child.pid else "fault", detail, remedy)
