"""Runs each examination in turn."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gatepost.doctor import (
    access,
    alerts,
    cameras,
    database,
    engines,
    health,
    machine,
    models,
    serving,
    store,
)
from gatepost.doctor.check import Check
from gatepost.doctor.machine import REINSTALL
from gatepost.errors import explain, opencv_failure
from gatepost.settings import Settings

RESTORE = "Mend the cause, or put a backup in place with gatepost restore."

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Examination:
    name: str
    run: Callable[[Settings], Iterator[Check]]
    remedy: str
    """For when it raises an error."""
    needs_database: bool = False
    needs_store: bool = False
    """It opens the store, which would migrate an older one."""


# The kernels go before anything that could import MLX, which must load after the fast BLAS.
EXAMINATIONS = (
    Examination("platform", machine.python, REINSTALL),
    Examination("engine", machine.kernels, REINSTALL),
    Examination("OpenCV", machine.opencv, REINSTALL),
    Examination("time zone", machine.zone, "Set GATEPOST_TIMEZONE."),
    Examination("data folder", machine.data_folder, "Set GATEPOST_DATA to a folder that you own."),
    Examination("clock", machine.clock, "Mend the data folder, and run this again."),
    Examination("database", database.database, "Mend the cause, or correct GATEPOST_DATABASE_URL."),
    Examination("store", store.store, RESTORE, needs_database=True),
    Examination("storage", store.contents, RESTORE, needs_store=True),
    Examination("health", health.from_serve, "Restart gatepost serve."),
    Examination("health", health.from_store, RESTORE, needs_store=True),
    Examination("cameras", cameras.cameras, "Mend the cause, or add them again."),
    Examination("alerts", alerts.alerts, RESTORE, needs_store=True),
    Examination("dashboard", access.admins, RESTORE, needs_store=True),
    Examination("engines", engines.engines, "Mend that file, or move it away and add the engines again."),
    Examination("VLM", models.vlm, "Run gatepost models use auto, and unset GATEPOST_MODEL."),
    Examination(
        "large VLM", models.large_vlm, "Run gatepost models use none --large, and unset GATEPOST_LARGE_MODEL."
    ),
    Examination("embeddings", models.embeddings, REINSTALL),
    Examination("detector", models.detector, "Unset GATEPOST_DETECTOR to use the built-in detector."),
    Examination("serve", serving.serve, "Restart gatepost serve."),
    Examination("service", serving.service, "Mend the cause, and run: gatepost service install"),
)


def examine(settings: Settings) -> list[Check]:
    checks: list[Check] = []
    troubled: set[str] = set()
    is_store_usable = False
    for each in EXAMINATIONS:
        is_database_down = any(c.name == "database" and c.status == "fault" for c in checks)
        if (each.needs_database and is_database_down) or (each.needs_store and not is_store_usable):
            checks.append(
                Check(each.name, "note", "not examined", "See the store's check, and run this again.")
            )
            continue
        try:
            for check in each.run(settings):
                if each.name == "health" and check.name == "disk":  # It says more than the free space does.
                    checks = [other for other in checks if other.name != "disk"]
                checks.append(check)
                if each.name == "health" and check.status != "ok":
                    troubled.add(check.name)
        except Exception as error:  # One broken part must not hide the state of the others.
            log.debug("Examining %s failed", each.name, exc_info=True)
            if opencv_failure(error):
                checks.append(Check(each.name, "note", "not examined", "Mend OpenCV, and run this again."))
            else:
                checks.append(Check(each.name, "fault", str(explain(error)), each.remedy))
        is_store_usable |= each.name == "store" and checks[-1].status == "ok"
    # A part that the health report has a problem with is not also listed as ok.
    return [check for check in dict.fromkeys(checks) if check.status != "ok" or check.name not in troubled]
