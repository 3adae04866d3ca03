"""Keeps a rule that fails from stopping the others, and reports it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from sqlalchemy.exc import DBAPIError

from agent.errors import StoreError
from agent.health.report import Problem
from agent.times import Clock

log = logging.getLogger(__name__)

REPORT_FOR = timedelta(minutes=10)
"""How long after its last failure a rule is still reported."""


class RuleFailures:
    """The rules that have lately raised an error."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._latest: dict[int, tuple[datetime, str]] = {}

    @contextmanager
    def catching(self, rule_id: int) -> Iterator[None]:
        """Records an error of one rule. An error of the database is raised, so that the work is retried."""
        try:
            yield
        except (DBAPIError, StoreError):
            raise
        except Exception as error:
            recent = self._recent()
            if rule_id not in recent:
                log.exception("Rule %d failed", rule_id)
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._latest = recent | {rule_id: (self._clock(), cause)}

    def problems(self) -> Iterator[Problem]:
        if recent := self._recent():
            rule_id, (_, cause) = min(recent.items())
            yield Problem(
                component="destinations",
                kind="rule_failed",
                level="warning",
                summary=f"Rule {rule_id} failed, so it may have missed an alert",
                detail=f"The error was: {cause}",
                remedy="The other rules still work. Change or remove it on the Rules page.",
            )

    def _recent(self) -> dict[int, tuple[datetime, str]]:
        now = self._clock()
        return {key: each for key, each in self._latest.items() if abs(now - each[0]) < REPORT_FOR}
