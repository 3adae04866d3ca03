"""Counts each engine's requests and failures by the site's day, for every process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import tzinfo
from pathlib import Path

from agent.clock import Clock
from agent.engines.entries import Use, Uses
from agent.errors import StoreError
from common.json_file import JsonFile
from vlm_engine.errors import ModelError
from vlm_engine.remote import Record

FILE_NAME = "engines-use.json"

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, data: Path, zone: tzinfo, clock: Clock) -> None:
        self._document, self._zone, self._clock = JsonFile(data / FILE_NAME, Uses, StoreError), zone, clock

    def use(self, name: str) -> Use:
        return self._today(self._document.read(), name)

    def spend(self, name: str, cap: int) -> None:
        with self._editing(name) as use:
            if cap and use.requests >= cap:
                raise ModelError(f"Engine {name} has had its {cap:,} requests for today")
            use.requests += 1

    def learn(self, name: str, quirk: str) -> None:
        with self._editing(name) as use:
            use.quirks = sorted({*use.quirks, quirk})

    def note_failure(self, name: str, cause: str, *, fell_back: bool) -> None:
        """It raises nothing, so that a full disk does not stop the fallback too."""
        try:
            with self._editing(name) as use:
                use.failures, use.fallbacks = use.failures + 1, use.fallbacks + fell_back
                use.last_fault, use.failed_at = cause, self._clock().astimezone(self._zone)
        except StoreError as error:
            log.warning("A failure of engine %s goes unrecorded: %s", name, error)

    def start_afresh(self, name: str) -> None:
        """Today's requests still count."""
        with self._document.edit() as uses:
            use = self._today(uses, name)
            uses.engines[name] = Use(day=use.day, requests=use.requests)

    def forget(self, name: str) -> None:
        with self._document.edit() as uses:
            uses.engines.pop(name, None)

    @contextmanager
    def _editing(self, name: str) -> Iterator[Use]:
        with self._document.edit() as uses:
            use = uses.engines[name] = self._today(uses, name)
            yield use

    def _today(self, uses: Uses, name: str) -> Use:
        use, today = uses.engines.get(name, Use()), self._clock().astimezone(self._zone).date()
        if use.day == today:
            return use
        return use.model_copy(update={"day": today, "requests": 0, "failures": 0, "fallbacks": 0})


class StoredRecord(Record):
    """A request that cannot be counted is not sent."""

    def __init__(self, ledger: Ledger, name: str, cap: int) -> None:
        super().__init__()
        self._ledger, self._name, self._cap = ledger, name, cap

    def quirks(self) -> frozenset[str]:
        with _as_model_error():
            return frozenset(self._ledger.use(self._name).quirks)

    def learn(self, quirk: str) -> None:
        with _as_model_error():
            self._ledger.learn(self._name, quirk)

    def spend(self) -> None:
        with _as_model_error():
            self._ledger.spend(self._name, self._cap)


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise ModelError(str(error)) from error
