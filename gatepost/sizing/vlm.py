"""Holds the VLM that the plan calls for, and lends others to commands that name their own."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gatepost.service import ModelChoice
from gatepost.settings import Settings
from gatepost.sizing.plan import Site, make_plan, owners_model, read_site
from vlm_engine import DoesNotFit, Engine, Options
from vlm_engine.options import Candidate
from vlm_engine.planning.fitting import Wishes
from vlm_engine.planning.lookup import full_name, look_up
from vlm_engine.planning.shape import UnknownShape
from vlm_engine.upkeep.selection import first_sound

log = logging.getLogger(__name__)


class PlannedVlm:
    def __init__(self, settings: Settings) -> None:
        self.current: Engine | None = None
        self._settings = settings
        self._wanted: str | None = None
        self._current_bytes = 0
        self._choosing = threading.Lock()
        self._one_guest = threading.Lock()

    def engine(self) -> Engine:
        """It follows `gatepost models use` at once."""
        with self._choosing:
            wanted = owners_model(self._settings)
            if self.current and wanted != self._wanted:
                self.current.unload()
                self.current = None
            if self.current is None:
                choice = ModelChoice(model=wanted, draft=self._settings.draft_model)
                sizes = size_up(read_site(self._settings), choice)
                engine = first_sound(list(sizes))
                self._current_bytes = sizes[Candidate(engine.model, engine.options)]
                self.current, self._wanted = engine, wanted
            return self.current

    @contextmanager
    def lend(self, choice: ModelChoice, *, is_alone: bool) -> Iterator[Engine]:
        """A model that a command names is run as it is, with no self-test and no stand-in."""
        if own := self._own_if_asked_for(choice, is_alone=is_alone):
            yield own
            return
        with self._one_guest:
            site = replace(read_site(self._settings), taken_bytes=self._current_bytes, is_alone=is_alone)
            model = choice.model or self._usual_model()
            candidate = next(iter(size_up(site, choice.model_copy(update={"model": model}))))
            # MLX's limits bind the whole process, and are the resident model's to set.
            options = replace(candidate.options, mlx_limits=None) if self.current else candidate.options
            guest = Engine(candidate.model, options)
            try:
                yield guest
            finally:
                if not is_alone:  # A command's own process is about to end anyway.
                    guest.unload()

    def _own_if_asked_for(self, choice: ModelChoice, *, is_alone: bool) -> Engine | None:
        if choice != ModelChoice():
            return self.current if self.current and choice == ModelChoice(model=self.current.model) else None
        try:
            return self.engine()
        except DoesNotFit as error:
            if not is_alone:
                raise
            log.warning("%s There may be room for it alone.", error)
            return None

    def _usual_model(self) -> str | None:
        planned = (fit.entry.model for fit in read_site(self._settings).rank(Wishes()).fits)
        return owners_model(self._settings) or next(planned, None)


def size_up(site: Site, choice: ModelChoice) -> dict[Candidate, int]:
    """The model and its stand-ins, in order, with the bytes that each would add to the process."""
    try:
        wishes = Wishes(choice.bits, look_up(choice.draft) if choice.draft else None)
        plan = make_plan(site, look_up(choice.model) if choice.model else None, wishes)
    except UnknownShape as error:
        log.warning("%s. It will run without a memory plan.", error)
        model = full_name(choice.model) if choice.model else make_plan(site, None, Wishes()).fit.entry.model
        return {Candidate(model, Options(weight_bits=choice.bits, draft_model=choice.draft)): 0}
    return {fit.candidate: fit.footprint.in_mlx for fit in (plan.fit, *plan.fallbacks)}
