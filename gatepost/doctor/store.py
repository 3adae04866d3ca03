"""Examines the store, its jobs, and the footage that it keeps."""

from collections.abc import Iterator
from contextlib import closing

from agent.store.database import OlderFormat, check_store
from gatepost.control.address import find_listener
from gatepost.doctor.check import Check
from gatepost.local import LocalService
from gatepost.settings import Settings

GB = 10**9


def store(settings: Settings) -> Iterator[Check]:
    """Opening an older store would migrate it, so that is only named."""
    try:
        check_store(settings.data, settings.database)
    except OlderFormat as error:
        yield Check("store", "note", str(error), "Start gatepost serve, and run this again.")
        return
    with closing(LocalService(settings)) as service:
        cameras = service.agent.cameras()
    yield Check("store", "ok", f"readable; cameras: {', '.join(cameras) or 'none yet'}")


def contents(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        backlog, storage = service.agent.backlog(), service.agent.storage()
    detail = f"{backlog.pending} waiting, {backlog.failed} failed"
    if backlog.pending and not backlog.last_error and not find_listener(settings.data):
        yield Check("jobs", "note", detail, "Run gatepost serve, which works through them.")
    else:
        yield Check("jobs", "ok", detail)
    yield Check("storage", "ok", f"{storage.used_bytes / GB:.1f} GB of recordings and events")
