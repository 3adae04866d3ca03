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
        try:
            if (found := selftest.verdict(engine, priority)) != selftest.PASSED:
                raise ModelError(f"Model {engine.model} failed its self-test: {found}")
            engine.load()
        except (Cancelled, EngineBusy):
            raise
        except ModelError as error:
            engine.unload()
            faults.append(str(error))
            continue
        for fault in faults:
            log.warning("%s. Using %s instead.", fault, engine.model)
        return engine
    raise ModelError(faults[0] if faults else "There is no model to choose from")
