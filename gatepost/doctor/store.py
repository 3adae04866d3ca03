"""Examines the store, its jobs, and the footage that it keeps."""

from collections.abc import Iterator
from contextlib import closing

from agent.retention.policy import GB
from agent.store.database import DATABASE_NAME
from agent.store.sqlite import SqliteFile
from gatepost.control.address import find_listener
from gatepost.doctor.check import Check
from gatepost.local import LocalService
from gatepost.settings import Settings


def store(settings: Settings) -> Iterator[Check]:
    if not settings.database and (file := settings.data / DATABASE_NAME).exists():
        SqliteFile(file).refuse_damage()
    with closing(LocalService(settings)) as service:
        cameras, backlog = service.agent.cameras(), service.agent.backlog()
    yield Check("store", "ok", f"readable; cameras: {', '.join(cameras) or 'none yet'}")
    detail = f"{backlog.pending} waiting, {backlog.failed} failed"
    if backlog.last_error:
        remedy = "Mend that cause, then analyse the file again."
        yield Check("jobs", "note", f"{detail}; last error: {backlog.last_error}", remedy)
    elif backlog.pending and not find_listener(settings.data):
        yield Check("jobs", "note", detail, "Run gatepost serve, which works through them.")
    else:
        yield Check("jobs", "ok", detail)


def storage(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        storage = service.agent.storage()
    for fault in storage.faults:  # Each ends with its own remedy.
        yield Check("storage", "note", fault)
    if not storage.faults:
        yield Check("storage", "ok", f"{storage.used_bytes / GB:.1f} GB of recordings and events")
