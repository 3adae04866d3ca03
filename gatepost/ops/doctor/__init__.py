"""`gatepost doctor`: checks an installation. It downloads nothing and creates nothing."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gatepost.errors import explain, opencv_failure
from gatepost.ops.doctor import installation, models
from gatepost.ops.doctor import models as engines
from gatepost.ops.doctor.installation import REINSTALL, CheckResult
from gatepost.settings import Settings

# MERGED
# Examines an installation. It downloads nothing and creates nothing.


log = logging.getLogger(__name__)

__all__ = ["CheckResult", "run_checks"]

RESTORE = "Mend the cause, or put a backup in place with gatepost restore."

# MERGED
# Runs each examination in turn.


@dataclass(frozen=True, slots=True)
class _Check:
    name: str
    run: Callable[[Settings], Iterator[CheckResult]]
    remedy: str
    """For when it raises an error."""
    needs_database: bool = False
    needs_store: bool = False
    """It opens the store, which would migrate an older one."""


# The kernels go before anything that could import MLX, which must load after the fast BLAS.
_CHECKS = (
    _Check("platform", installation.check_platform, REINSTALL),
    _Check("engine", installation.check_kernels, REINSTALL),
    _Check("OpenCV", installation.check_opencv, REINSTALL),
    _Check("time zone", installation.check_time_zone, "Set GATEPOST_TIMEZONE."),
    _Check("data folder", installation.check_data_folder, "Set GATEPOST_DATA to a folder that you own."),
    _Check("clock", installation.check_clock, "Mend the data folder, and run this again."),
    _Check("database", installation.check_postgres, "Mend the cause, or correct GATEPOST_DATABASE_URL."),
    _Check("store", installation.check_store_opens, RESTORE, needs_database=True),
    _Check("storage", installation.check_storage, RESTORE, needs_store=True),
    _Check("health", installation.check_server_health, "Restart gatepost serve."),
    _Check("health", installation.check_stored_health, RESTORE, needs_store=True),
    _Check("cameras", installation.check_cameras, "Mend the cause, or add them again."),
    _Check("alerts", installation.check_alerts, RESTORE, needs_store=True),
    _Check("dashboard", installation.check_admins, RESTORE, needs_store=True),
    _Check(
        "engines", engines.check_remote_engines, "Mend that file, or move it away and add the engines again."
    ),
    _Check("VLM", models.check_vlm, "Run gatepost models use auto, and unset GATEPOST_MODEL."),
    _Check(
        "large VLM",
        models.check_large_vlm,
        "Run gatepost models use none --large, and unset GATEPOST_LARGE_MODEL.",
    ),
    _Check("embeddings", models.check_embedder, REINSTALL),
    _Check("detector", models.check_detector, "Unset GATEPOST_DETECTOR to use the built-in detector."),
    _Check("serve", installation.check_processes, "Restart gatepost serve."),
    _Check("service", installation.check_service, "Mend the cause, and run: gatepost service install"),
)


def run_checks(settings: Settings) -> list[CheckResult]:
    checks: list[CheckResult] = []
    troubled: set[str] = set()
    is_store_usable = False
    for each in _CHECKS:
        is_database_down = any(c.name == "database" and c.status == "fault" for c in checks)
        if (each.needs_database and is_database_down) or (each.needs_store and not is_store_usable):
            checks.append(
                CheckResult(each.name, "note", "not examined", "See the store's check, and run this again.")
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
                checks.append(
                    CheckResult(each.name, "note", "not examined", "Mend OpenCV, and run this again.")
                )
            else:
                checks.append(CheckResult(each.name, "fault", str(explain(error)), each.remedy))
        is_store_usable |= each.name == "store" and checks[-1].status == "ok"
    # A part that the health report has a problem with is not also listed as ok.
    return [check for check in dict.fromkeys(checks) if check.status != "ok" or check.name not in troubled]
