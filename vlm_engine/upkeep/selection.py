"""Goes down a list of models until one loads and passes its self-test."""

import logging
from collections.abc import Sequence

from vlm_engine import hub
from vlm_engine.engine import Engine
from vlm_engine.errors import Cancelled, DownloadFailed, EngineBusy, ModelError
from vlm_engine.options import Candidate
from vlm_engine.upkeep import selftest

log = logging.getLogger(__name__)


def first_sound(candidates: Sequence[Candidate], priority: int = 0) -> Engine:
    """Logs a warning for each model that it passes over. If none will do, it raises the first one's fault."""
    faults: list[ModelError] = []
    remaining = list(candidates)
    while remaining:
        candidate = remaining.pop(0)
        engine = Engine(candidate.model, candidate.options)
        try:
            _load_and_test(engine, priority)
        except (Cancelled, EngineBusy):
            raise
        except DownloadFailed as error:
            faults.append(error)
            remaining = _left_after_failed_download(candidate.model, remaining)
        except ModelError as error:
            faults.append(error)
            selftest.note_fault(engine.model, str(error))
        else:
            selftest.note_fault(engine.model, None)
            for fault in faults:
                log.warning("%s. Using %s instead.", fault, engine.model)
            return engine
        engine.unload()
    raise faults[0] if faults else ModelError("There is no model to choose from")


def _left_after_failed_download(model: str, remaining: list[Candidate]) -> list[Candidate]:
    """A network or disk fault brings in no stand-in, and takes away none that an earlier fault brought in.

    The same model may be listed again without its drafter, whose download may be the one that failed.
    """
    had_failed = selftest.last_fault(model) is not None
    return [each for each in remaining if (had_failed or each.model == model) and hub.is_cached(each.model)]


def _load_and_test(engine: Engine, priority: int) -> None:
    if (found := selftest.verdict(engine, priority)) != selftest.PASSED:
        raise ModelError(f"Model {engine.model} failed its self-test: {found}")
    engine.load(priority)
