"""Loads and holds the planned VLMs, and reports their failures."""

from __future__ import annotations

import logging
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from agent.health.report import Problem
from agent.inference.requests import Priority
from gatepost.planning.model_choice import ModelChoice
from gatepost.planning.plan import (
    ModelSelection,
    read_plan_inputs,
    select_configured_models,
    select_models,
)
from gatepost.settings import Settings, SettingsStore
from gatepost.settings.store import SettingsState
from vlm_engine import (
    Cancelled,
    DoesNotFit,
    DownloadFailed,
    Engine,
    EngineBusy,
    ModelError,
    NoDiskSpace,
    hub,
    selftest,
)
from vlm_engine.config import ModelCandidate
from vlm_engine.planning.catalog import full_name, look_up
from vlm_engine.planning.planner import Constraints
from vlm_engine.planning.spec import UnknownModelSpec
from vlm_engine.selftest import load_first_working

log = logging.getLogger(__name__)

MAX_IDLE_S = 600.0
RETRY_AFTER_S = 600.0

LARGE_MODEL_PRIORITIES = (Priority.INTERACTIVE, Priority.SCHEDULED)
MIN_CAPABLE_PARAMETERS = 10**9

# MERGED
# Words a model's failure for the health report.


def model_problem(role: str, error: ModelError, consequence: str) -> Problem:
    """`role` names the model by its job, as in "search model". `consequence` is a whole sentence."""
    if isinstance(error, NoDiskSpace):
        kind, summary = "model_no_disk_space", f"There is no disk space for the {role}"
        remedy = "Free some disk space. Gatepost tries again when it next needs the model."
    elif isinstance(error, DownloadFailed):
        kind, summary = "model_download_failed", f"The {role} could not be downloaded"
        remedy = "Check the internet connection. Gatepost tries again when it next needs the model."
    elif isinstance(error, DoesNotFit):
        kind, summary = "model_does_not_fit", f"The {role} does not fit in memory"
        remedy = "Choose a smaller model on the System page, or run: gatepost plan"
    else:
        kind, summary = "model_failed", f"The {role} does not work"
        remedy = "Run gatepost doctor, which checks the model's files."
    detail = f"{str(error).rstrip('.')}. {consequence}"
    return Problem(
        component="models", kind=kind, level="warning", summary=summary, detail=detail, remedy=remedy
    )


def _fallback_problem(planned: str, in_use: str, cause: str | None) -> Problem:
    return Problem(
        component="models",
        kind="model_stand_in",
        level="warning",
        summary="A smaller model is describing events",
        detail=f"{(cause or f'Model {planned} could not be used').rstrip('.')}. {in_use} is used instead.",
        remedy="Choose a model on the System page. To test this one again, run: "
        f"gatepost models use {shlex.quote(planned)}",
    )


# MERGED
# The owner's second, larger model. It is loaded when it is asked for, and let go when it is not.


class LargeModelLoader:
    def __init__(self, candidate: ModelCandidate, clock: Callable[[], float] = time.monotonic) -> None:
        self.candidate = candidate
        self.current: Engine | None = None
        self.failure: ModelError | None = None
        """Why it could not be used at the last try."""
        self._clock = clock
        self._failed_s: float | None = None
        self._loading = threading.Lock()  # Its own, so that nobody who wants the usual model waits.

    def engine(self, priority: int) -> Engine | None:
        """None while it cannot be used, as when its disk is unplugged."""
        with self._loading:
            if self._failed_s is not None and self._clock() - self._failed_s < RETRY_AFTER_S:
                return None
            try:
                self.current = self.current or load_first_working([self.candidate], priority)
                self.current.load(priority)
                self.failure = None
            except (Cancelled, EngineBusy):
                raise
            except ModelError as error:
                log.warning("%s. The usual model answers instead.", error)
                self.current, self._failed_s = None, self._clock()
                self.failure = type(error)(str(error))  # A copy, which holds no frames.
            return self.current

    def unload_if_idle(self) -> None:
        """Call it now and then."""
        if (engine := self.current) and (engine.idle_s or 0) >= MAX_IDLE_S:
            log.info("Unloading %s until it is next needed", engine.model)
            engine.unload()

    def close(self) -> None:
        """Its answers are cancelled, since the next plan has no room for them and may not wait for them."""
        if self.current:
            self.current.cancel_all()
            self.current.unload()


# MERGED
# Holds the VLMs that the plan calls for, and lends others to commands that name their own.


class ModelPool:
    """Holds the planned VLMs. The first request after a change of their settings gets a new plan."""

    def __init__(self, settings: Settings) -> None:
        self.current: Engine | None = None
        self.large: LargeModelLoader | None = None
        self._store = SettingsStore(settings)
        self._lineup: ModelSelection | None = None
        self._planned_for: SettingsState | None = None
        self._failure: tuple[SettingsState, ModelError] | None = None
        """The last failure to get the main model, and the settings that it happened with."""
        self._planned: str | None = None
        self._looked_s = time.monotonic()
        self._choosing = threading.Lock()
        self._one_guest = threading.Lock()

    @property
    def _settings(self) -> Settings:
        return self._store.current

    def engine(self, priority: int = 0) -> Engine:
        """The usual model. `priority` is for loading it, and for a self-test if one is due."""
        with self._choosing:
            state = self._store.state()
            try:
                engine = self._usual_engine(priority)
            except (Cancelled, EngineBusy):
                raise
            except ModelError as error:
                self._failure = state, type(error)(str(error))  # A copy, which holds no frames.
                raise
            self._failure = None
            return engine

    def problems(self) -> list[Problem]:
        """What went wrong when the models were last needed. It waits for no lock and loads nothing."""
        state, failure = self._store.state(), self._failure
        current, lineup, large = self.current, self._lineup, self.large
        if self._is_outdated(state):  # They belong to an earlier choice.
            current = lineup = large = None
        found = []
        error = failure[1] if failure and failure[0] is state else current.load_failure if current else None
        if error:
            model = current.model if current else self._settings.model or self._planned
            if not (model and hub.was_downloaded_since(full_name(model), error.raised_at_s)):
                found.append(model_problem("description model", error, "Events get plain descriptions."))
        elif current and lineup and current.model != (planned := lineup.first.model):
            found.append(_fallback_problem(planned, current.model, selftest.last_error(planned)))
        if error := large.failure if large else lineup.large_failure if lineup else None:
            found.append(model_problem("large model", error, "The usual model answers questions."))
        return found

    def engine_for(self, priority: int, has_pictures: bool) -> Engine:
        """The large model for a person's questions and for scheduled work, if it can; or else the usual."""
        if priority in LARGE_MODEL_PRIORITIES and self._settings.large_model:
            with self._choosing:
                is_able, large = self._follow_choice().large_has_vision or not has_pictures, self.large
            if is_able and large and (engine := large.engine(priority)):
                return engine
        return self.engine(priority)

    def is_capable(self) -> bool:
        """Whether the model that takes questions can be trusted to reword one. It loads nothing."""
        with self._choosing:
            lineup = self._follow_choice()
        try:
            model = (lineup.large or self.current or lineup.first).model
            return look_up(model).spec.text_parameters >= MIN_CAPABLE_PARAMETERS
        except UnknownModelSpec as error:
            log.debug("Taking it for a small model: %s", error)
            return False

    def model_names(self) -> list[str]:
        """The usual model, and then the large one if there is one. It loads nothing."""
        with self._choosing:
            lineup = self._follow_choice()
            return [each.model for each in (self.current or lineup.first, lineup.large) if each]

    def engines(self) -> list[Engine]:
        """Those that have been asked for. Any may have been unloaded since."""
        return [each for each in (self.current, self.large and self.large.current) if each]

    def model_in_use(self) -> str | None:
        """None if the next request will choose afresh."""
        return self.current.model if self.current and not self._is_outdated(self._store.state()) else None

    @contextmanager
    def acquire(self, choice: ModelChoice, *, is_alone: bool, has_pictures: bool = False) -> Iterator[Engine]:
        """A model that a command names is run as it is, with no self-test and no stand-in."""
        if own := self._own_if_asked_for(choice, is_alone=is_alone, has_pictures=has_pictures):
            yield own
            return
        with self._one_guest:
            site = replace(
                read_plan_inputs(self._settings),
                taken_bytes=0 if is_alone else self._reserved(),
                is_alone=is_alone,
            )
            model = choice.model or self._default_model(has_pictures)
            candidate = select_models(site, choice.model_copy(update={"model": model})).first
            # MLX's limits bind the whole process, and are the resident model's to set.
            options = replace(candidate.options, mlx_limits=None) if not is_alone else candidate.options
            guest = Engine(candidate.model, options)
            try:
                yield guest
            finally:
                if not is_alone:  # A command's own process is about to end anyway.
                    guest.unload()

    def _usual_engine(self, priority: int) -> Engine:
        lineup = self._follow_choice()
        self._planned = lineup.first.model
        # An alert may come to wait for this load, which must then not wait for the large model.
        priority = Priority.ALERT if self.large else priority
        if self.current and self.large:
            self.current.load(priority)
        if self.current is None:
            try:
                self.current = load_first_working(list(lineup.candidates), priority)
            finally:
                self._lineup = lineup if self.current or self.large else None
        return self.current

    def _follow_choice(self) -> ModelSelection:
        state = self._store.state()
        if self._lineup and not self._is_outdated(state) and not self._has_large_come_back():
            self._planned_for = state
            return self._lineup
        if self.large:
            self.large.close()
        if self.current:
            while self.current.idle_s == 0:  # There may be no room for both.
                self.current.cancel_all(after=Priority.SCHEDULED)  # Other programs' chats could take minutes.
                time.sleep(0.05)
            self.current.unload()
        self.current = self.large = self._lineup = None
        self._lineup, self._planned_for = select_configured_models(state.current), state
        self._looked_s = time.monotonic()
        self.large = LargeModelLoader(self._lineup.large) if self._lineup.large else None
        return self._lineup

    def _is_outdated(self, state: SettingsState) -> bool:
        """Returns whether the settings call for a new plan.

        While a model has failed, any save of the settings does, so that choosing it again retries it.
        """
        if self._planned_for is None or state.current.plan_key != self._planned_for.current.plan_key:
            return True
        return state is not self._planned_for and self._has_failed_model()

    def _has_failed_model(self) -> bool:
        current, selection, large = self.current, self._lineup, self.large
        if selection is None:
            return False
        if current and (
            current.load_failure or ModelCandidate(current.model, current.options) != selection.first
        ):
            return True
        return bool(selection.large_failure or (large and large.failure))

    def _has_large_come_back(self) -> bool:
        """Its disk may have been away when the plan was made."""
        if self.large or time.monotonic() - self._looked_s < RETRY_AFTER_S:
            return False
        self._looked_s = time.monotonic()
        return bool(self._settings.large_model and select_configured_models(self._settings).large)

    def _own_if_asked_for(self, choice: ModelChoice, *, is_alone: bool, has_pictures: bool) -> Engine | None:
        if choice.kv == self._settings.kv:
            choice = choice.model_copy(update={"kv": None})
        if choice != ModelChoice():
            return None if is_alone else self._own_by_name(choice)
        try:
            return self.engine_for(Priority.INTERACTIVE, has_pictures)
        except DoesNotFit as error:
            if not is_alone:
                raise
            log.warning("%s There may be room for it alone.", error)
            return None

    def _own_by_name(self, choice: ModelChoice) -> Engine | None:
        """The plan keeps room for each of the owner's models, and seldom for a second copy."""
        if choice != ModelChoice(model=choice.model):
            return None
        if self.current and choice.model == self.current.model:
            return self.current
        if not (large := self._settings.large_model):
            return None
        with self._choosing:
            lineup, holder = self._follow_choice(), self.large
        if holder and choice.model == full_name(large):
            return holder.engine(Priority.INTERACTIVE)
        return self.engine(Priority.INTERACTIVE) if choice.model == lineup.first.model else None

    def _reserved(self) -> int:
        """The planned models may load at any moment."""
        try:
            lineup = self._lineup or select_configured_models(self._settings)
        except ModelError as error:
            log.debug("No model is planned, so none needs room: %s", error)
            return 0
        in_use = ModelCandidate(self.current.model, self.current.options) if self.current else lineup.first
        return lineup.candidates.get(in_use, 0) + lineup.large_bytes

    def _default_model(self, has_pictures: bool) -> str | None:
        large = self._settings.large_model
        try:
            if large and (look_up(large).has_vision or not has_pictures):
                return large
        except ModelError as error:
            log.warning("Going on without the large model: %s", error)
        planned = (fit.entry.model for fit in read_plan_inputs(self._settings).rank(Constraints()).usable)
        return self._settings.model or next(planned, None)
