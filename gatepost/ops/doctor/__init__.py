"""`gatepost doctor`: checks an installation. It downloads nothing and creates nothing."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gatepost.errors import explain, opencv_failure
from gatepost.ops.doctor import installation, models
from gatepost.ops.doctor.installation import REINSTALL, SET_TIME_ZONE, CheckResult
from gatepost.settings import Settings

log = logging.getLogger(__name__)

__all__ = ["CheckResult", "run_checks"]

_FIX_OR_RESTORE = "Fix the cause, or restore a backup with gatepost restore."


@dataclass(frozen=True, slots=True)
class _Check:
    name: str
    run: Callable[[Settings], Iterator[CheckResult]]
    remedy: str
    """Shown if the check raises an error."""
    needs_database: bool = False
    needs_store: bool = False
    """Whether it opens the store. It is skipped for an older store, which opening would migrate."""


# The kernels go before anything that could import MLX, which must load after the fast BLAS.
_CHECKS = (
    _Check("platform", installation.check_platform, REINSTALL),
    _Check("engine", installation.check_kernels, REINSTALL),
    _Check("OpenCV", installation.check_opencv, REINSTALL),
    _Check("time zone", installation.check_time_zone, SET_TIME_ZONE),
    _Check("data folder", installation.check_data_folder, "Set GATEPOST_DATA to a folder that you own."),
    _Check("clock", installation.check_clock, "Fix the data folder, and run this again."),
    _Check("database", installation.check_postgres, "Fix the cause, or correct the database_url setting."),
    _Check("store", installation.check_store_opens, _FIX_OR_RESTORE, needs_database=True),
    _Check("storage", installation.check_storage, _FIX_OR_RESTORE, needs_store=True),
    _Check("health", installation.check_server_health, "Restart gatepost serve."),
    _Check("health", installation.check_stored_health, _FIX_OR_RESTORE, needs_store=True),
    _Check("cameras", installation.check_cameras, "Fix the cause, or add them again."),
    _Check("alerts", installation.check_alerts, _FIX_OR_RESTORE, needs_store=True),
    _Check("dashboard", installation.check_admins, _FIX_OR_RESTORE, needs_store=True),
    _Check(
        "engines", models.check_remote_engines, "Fix that file, or move it away and add the engines again."
    ),
    _Check("VLM", models.check_vlm, models.USE_AUTO),
    _Check(
        "large VLM",
        models.check_large_vlm,
        "Run gatepost models use none --large, and unset GATEPOST_LARGE_MODEL if it is set.",
    ),
    _Check("embeddings", models.check_embedder, REINSTALL),
    _Check(
        "detector",
        models.check_detector,
        "To use the built-in detector, run: gatepost settings unset detector",
    ),
    _Check("serve", installation.check_processes, "Restart gatepost serve."),
    _Check("service", installation.check_service, "Fix the cause, and run: gatepost service install"),
)


def run_checks(settings: Settings) -> list[CheckResult]:
    """Runs every check. One that raises an error is reported as a fault."""
    results: list[CheckResult] = []
    unhealthy: set[str] = set()
    is_store_usable = False
    for check in _CHECKS:
        is_database_down = any(each.name == "database" and each.status == "fault" for each in results)
        if (check.needs_database and is_database_down) or (check.needs_store and not is_store_usable):
            results.append(
                CheckResult(check.name, "note", "not checked", "Fix the store first, and run this again.")
            )
            continue
        try:
            for result in check.run(settings):
                if check.name == "health" and result.name == "disk":  # It replaces the plain free space.
                    results = [other for other in results if other.name != "disk"]
                results.append(result)
                if check.name == "health" and result.status != "ok":
                    unhealthy.add(result.name)
        except Exception as error:  # One broken part must not hide the state of the others.
            log.debug("Checking %s failed", check.name, exc_info=True)
            if opencv_failure(error):
                results.append(
                    CheckResult(check.name, "note", "not checked", "Fix OpenCV, and run this again.")
                )
            else:
                results.append(CheckResult(check.name, "fault", str(explain(error)), check.remedy))
        is_store_usable |= check.name == "store" and results[-1].status == "ok"
    # A part with a problem in the health report is not also listed as ok.
    return [
        result for result in dict.fromkeys(results) if result.status != "ok" or result.name not in unhealthy
    ]
