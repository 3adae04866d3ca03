"""Fixtures for what a machine may lack, the rule that CI lacks nothing, and which tests are slow."""

import os
import shutil
import signal
from pathlib import Path

import pytest

IN_CI = os.environ.get("CI", "").lower() not in ("", "0", "false")
FOOTAGE = Path(os.environ.get("GATEPOST_FOOTAGE") or Path(__file__).parents[2] / "shared" / "footage")

# Tests must never write to a real store that the shell happens to name.
os.environ.pop("GATEPOST_DATABASE_URL", None)

# A shell has a background job ignore Ctrl-C, and the commands that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def footage():
    """The folder of real, labelled clips."""
    if not (FOOTAGE / "truth.json").is_file():
        pytest.skip(f"no labelled footage in {FOOTAGE}; set GATEPOST_FOOTAGE")
    return FOOTAGE


@pytest.fixture(scope="session")
def program():
    """Finds a program on PATH."""

    def find(name):
        return shutil.which(name) or pytest.skip(f"{name} is not installed")

    return find


@pytest.fixture(scope="session")
def postgres():
    """A real server, with pgvector."""
    from tests.support.postgres_server import PostgresServer, find_programs

    with PostgresServer(find_programs() or pytest.skip("no PostgreSQL with pgvector is on PATH")) as server:
        yield server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow the tests that need a downloaded model, PostgreSQL or another program."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if (
            item.get_closest_marker("real_models")
            or {"postgres", "program"} & set(item.fixturenames)
            or parameters.get("backend") == "postgresql"
        ):
            item.add_marker(pytest.mark.slow)


def fail_if_skipped_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip fails in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))
