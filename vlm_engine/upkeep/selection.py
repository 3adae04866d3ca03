"""Goes down a list of models until one loads and passes its self-test."""

import logging
from collections.abc import Sequence

from vlm_engine.engine import Engine
from vlm_engine.errors import Cancelled, EngineBusy, ModelError
from vlm_engine.options import Candidate
from vlm_engine.upkeep import selftest

log = logging.getLogger(__name__)


def first_sound(candidates: Sequence[Candidate], priority: int = 0) -> Engine:
    """Logs a warning for each model that it passes over. If none will do, it raises the first one's fault."""
    faults: list[str] = []
    for candidate in candidates:
        engine = Engine(candidate.model, candidate.options)
        fault = _try(engine, priority)
        selftest.note_fault(engine.model, fault)
        if fault is None:
            for each in faults:
                log.warning("%s. Using %s instead.", each, engine.model)
            return engine
        engine.unload()
        faults.append(fault)
    raise ModelError(faults[0] if faults else "There is no model to choose from")


def _try(engine: Engine, priority: int) -> str | None:
    try:
        if (found := selftest.verdict(engine, priority)) != selftest.PASSED:
            return f"Model {engine.model} failed its self-test: {found}"
        engine.load(priority)
    except (Cancelled, EngineBusy):
        raise
    except ModelError as error:
        return str(error)
    return None
