"""Holds the VLM that the plan calls for, and lends others to commands that name their own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from agent.jobs.executor import Priority
from gatepost.service import ModelChoice
from gatepost.settings import Settings
from gatepost.sizing.choice import chosen_at
from gatepost.sizing.plan import Site, make_plan, owners_choice, owners_model, read_site, wishes_for
from vlm_engine import DoesNotFit, Engine, ModelError, Options
from vlm_engine.options import Candidate
from vlm_engine.planning.costs import Path
from vlm_engine.planning.fitting import Wishes
from vlm_engine.planning.lookup import full_name, look_up
from vlm_engine.planning.shape import UnknownShape
from vlm_engine.upkeep.selection import first_sound

log = logging.getLogger(__name__)


class PlannedVlm:
    def __init__(self, settings: Settings) -> None:
        self.current: Engine | None = None
        self._settings = settings
        self._chosen_at: int | None = None
        self._current_bytes = 0
        self._choosing = threading.Lock()
        self._one_guest = threading.Lock()

    def engine(self, priority: int = 0) -> Engine:
        """It follows `gatepost models use` at once. `priority` is for a self-test, if one is due."""
        with self._choosing:
            stamp = chosen_at(self._settings.data)
            if self.current and stamp != self._chosen_at:
                while self.current.idle_s == 0:  # There may be no room for both.
                    time.sleep(0.05)
                self.current.unload()
                self.current = None
            if self.current is None:
                sizes = planned_sizes(self._settings)
                engine = first_sound(list(sizes), priority)
                self._current_bytes = sizes[Candidate(engine.model, engine.options)]
                self.current, self._chosen_at = engine, stamp
            return self.current

    def model_in_use(self) -> str | None:
        """None if the next request will choose afresh."""
        return (
            self.current.model if self.current and self._chosen_at == chosen_at(self._settings.data) else None
        )

    @contextmanager
    def lend(self, choice: ModelChoice, *, is_alone: bool) -> Iterator[Engine]:
        """A model that a command names is run as it is, with no self-test and no stand-in."""
        if own := self._own_if_asked_for(choice, is_alone=is_alone):
            yield own
            return
        with self._one_guest:
            site = replace(
                read_site(self._settings), taken_bytes=0 if is_alone else self._reserved(), is_alone=is_alone
            )
            model = choice.model or self._usual_model()
            candidate = next(iter(size_up(site, choice.model_copy(update={"model": model}))))
            # MLX's limits bind the whole process, and are the resident model's to set.
            options = replace(candidate.options, mlx_limits=None) if not is_alone else candidate.options
            guest = Engine(candidate.model, options)
            try:
                yield guest
            finally:
                if not is_alone:  # A command's own process is about to end anyway.
                    guest.unload()

    def _own_if_asked_for(self, choice: ModelChoice, *, is_alone: bool) -> Engine | None:
        if choice.kv == self._settings.kv:
            choice = choice.model_copy(update={"kv": None})
        if choice != ModelChoice():
            return self.current if self.current and choice == ModelChoice(model=self.current.model) else None
        try:
            return self.engine(Priority.PERSON_WAITING)
        except DoesNotFit as error:
            if not is_alone:
                raise
            log.warning("%s There may be room for it alone.", error)
            return None

    def _reserved(self) -> int:
        """The planned model may load at any moment."""
        try:
            return self._current_bytes or next(iter(planned_sizes(self._settings).values()))
        except ModelError as error:
            log.debug("No model is planned, so none needs room: %s", error)
            return 0

    def _usual_model(self) -> str | None:
        planned = (fit.entry.model for fit in read_site(self._settings).rank(Wishes()).fits)
        return owners_model(self._settings) or next(planned, None)


def planned_sizes(settings: Settings) -> dict[Candidate, int]:
    """As `size_up`. A drafter that cannot be used costs only itself."""
    site, choice = read_site(settings), owners_choice(settings)
    sizes = size_up(site, choice.model_copy(update={"draft": None}))
    try:
        if choice.draft:
            return dict([next(iter(size_up(site, choice).items()))]) | sizes
    except ModelError as error:
        log.warning("Going on without the drafter: %s", error)
    return sizes


def size_up(site: Site, choice: ModelChoice) -> dict[Candidate, int]:
    """The model and its stand-ins, in order, with the bytes that each would add to the process."""
    try:
        wishes = wishes_for(choice)
        plan = make_plan(site, look_up(choice.model) if choice.model else None, wishes)
    except UnknownShape as error:
        log.warning("%s. It will run without a memory plan.", error)
        model = full_name(choice.model or "")
        options = Options(weight_bits=choice.bits, draft_model=choice.draft, kv=choice.kv or "off")
        return {Candidate(model, options): 0}
    return {fit.candidate: fit.footprint.in_mlx for fit in (plan.fit, *plan.fallbacks)}


def is_slow(site: Site, model: str) -> bool:
    try:
        return site.fit(look_up(model), Wishes()).setup.path is Path.SLOW
    except UnknownShape:
        return not site.host.gpu_bytes
