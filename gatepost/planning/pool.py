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


def model_problem(role: str, error: ModelError, consequence: str) -> Problem:
    """Describes a model's failure for the health report.

    `role` names the model's job, such as "search model". `consequence` is a whole sentence.
    """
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


class LargeModelLoader:
    """Loads the owner's second, larger model on demand, and unloads it when it is idle."""

    def __init__(self, candidate: ModelCandidate, clock: Callable[[], float] = time.monotonic) -> None:
        self.candidate = candidate
        self.current: Engine | None = None
        self.failure: ModelError | None = None
        """The error of the last attempt to load it, if that failed."""
        self._clock = clock
        self._failed_s: float | None = None
        self._load_lock = threading.Lock()  # Separate, so that requests for the main model do not wait.

    @property
    def has_just_failed(self) -> bool:
        """Whether it is too soon to try loading it again, so that the main model answers instead."""
        return self._failed_s is not None and self._clock() - self._failed_s < RETRY_AFTER_S

    def engine(self, priority: int) -> Engine | None:
        """Returns the loaded model, or None while it cannot be used, such as when its disk is unplugged."""
        with self._load_lock:
            if self.has_just_failed:
                return None
            try:
                self.current = self.current or load_first_working([self.candidate], priority)
                self.current.load(priority)
                self.failure = None
            except (Cancelled, EngineBusy):
                raise
            except ModelError as error:
                log.warning("%s. The main model answers instead.", error)
                self.current, self._failed_s = None, self._clock()
                self.failure = type(error)(str(error))  # A copy, which keeps no traceback alive.
            return self.current

    def unload_if_idle(self) -> None:
        """Unloads the model if it has been idle for long. Call it periodically."""
        if (engine := self.current) and (engine.idle_s or 0) >= MAX_IDLE_S:
            log.info("Unloading %s until it is next needed", engine.model)
            engine.unload()

    def close(self) -> None:
        """Cancels the model's requests and unloads it, since the next plan needs its memory at once."""
        if self.current:
            self.current.cancel_all()
            self.current.unload()


class ModelPool:
    """Holds the planned VLMs. The first request after a change of their settings gets a new plan."""

    def __init__(self, settings: Settings) -> None:
        self.current: Engine | None = None
        self.large: LargeModelLoader | None = None
        self._store = SettingsStore(settings)
        self._selection: ModelSelection | None = None
        self._planned_for: SettingsState | None = None
        self._failure: tuple[SettingsState, ModelError] | None = None
        """The last failure to get the main model, and the settings that it happened with."""
        self._planned_model: str | None = None
        self._large_checked_s = time.monotonic()
        self._plan_lock = threading.Lock()
        self._temporary_lock = threading.Lock()

    @property
    def _settings(self) -> Settings:
        return self._store.current

    def engine(self, priority: int = 0) -> Engine:
        """Returns the main model. `priority` applies to loading it, and to its self-test if one is due."""
        with self._plan_lock:
            state = self._store.state()
            try:
                engine = self._main_engine(priority)
            except (Cancelled, EngineBusy):
                raise
            except ModelError as error:
                self._failure = state, type(error)(str(error))  # A copy, which keeps no traceback alive.
                raise
            self._failure = None
            return engine

    def problems(self) -> list[Problem]:
        """Reports what went wrong when the models were last needed. It takes no lock and loads nothing."""
        state, failure = self._store.state(), self._failure
        current, selection, large = self.current, self._selection, self.large
        if self._is_outdated(state):  # They belong to an earlier choice.
            current = selection = large = None
        found = []
        error = current.load_failure if current else None
        if failure and failure[0] is state:
            error = failure[1]
        if error:
            model = current.model if current else self._settings.model or self._planned_model
            if not (model and hub.was_downloaded_since(full_name(model), error.raised_at_s)):
                found.append(model_problem("description model", error, "Events get plain descriptions."))
        elif current and selection and current.model != (planned := selection.first.model):
            found.append(_fallback_problem(planned, current.model, selftest.last_error(planned)))
        large_error = selection.large_failure if selection else None
        if large:
            large_error = large.failure
        if large_error:
            found.append(model_problem("large model", large_error, "The main model answers questions."))
        return found

    def engine_for(self, priority: int, has_images: bool) -> Engine:
        """Returns the large model for questions and scheduled work if it is usable, else the main model."""
        if priority in LARGE_MODEL_PRIORITIES and self._settings.large_model:
            with self._plan_lock:
                can_answer, large = self._current_selection().large_has_vision or not has_images, self.large
            if can_answer and large and (engine := large.engine(priority)):
                return engine
        return self.engine(priority)

    def question_model_parameters(self) -> int:
        """Returns the size of the model that answers questions, or 0 if that is unknown. Loads nothing."""
        with self._plan_lock:
            selection, loader = self._current_selection(), self.large
        large = loader.candidate if loader and not loader.has_just_failed else None
        try:
            return look_up((large or self.current or selection.first).model).spec.text_parameters
        except UnknownModelSpec as error:
            log.debug("Assuming that the model is small: %s", error)
            return 0

    def model_names(self) -> list[str]:
        """Lists the main model, and then the large one if there is one. It loads nothing."""
        with self._plan_lock:
            selection = self._current_selection()
            return [each.model for each in (self.current or selection.first, selection.large) if each]

    def engines(self) -> list[Engine]:
        """Lists the engines that have been used. They may have been unloaded since."""
        return [each for each in (self.current, self.large and self.large.current) if each]

    def model_in_use(self) -> str | None:
        """Returns the main model's name, or None if the next request will make a new plan."""
        return self.current.model if self.current and not self._is_outdated(self._store.state()) else None

    @contextmanager
    def acquire(self, choice: ModelChoice, *, is_alone: bool, has_images: bool = False) -> Iterator[Engine]:
        """Provides the engine that a command asks for: a planned one, or a temporary one.

        A temporary engine has no self-test and no fallback.
        """
        if planned := self._planned_engine_for(choice, is_alone=is_alone, has_images=has_images):
            yield planned
            return
        with self._temporary_lock:
            inputs = replace(
                read_plan_inputs(self._settings),
                taken_bytes=0 if is_alone else self._reserved_bytes(),
                is_alone=is_alone,
            )
            model = choice.model or self._default_model(has_images)
            candidate = select_models(inputs, choice.model_copy(update={"model": model})).first
            # MLX's limits apply to the whole process, so only the planned model may set them.
            options = candidate.options if is_alone else replace(candidate.options, mlx_limits=None)
            temporary = Engine(candidate.model, options)
            try:
                yield temporary
            finally:
                if not is_alone:  # A command's own process is about to end anyway.
                    temporary.unload()

    def _main_engine(self, priority: int) -> Engine:
        selection = self._current_selection()
        self._planned_model = selection.first.model
        # An alert may end up waiting for this load, so it must not queue behind the large model.
        priority = Priority.ALERT if self.large else priority
        if self.current and self.large:
            self.current.load(priority)
        if self.current is None:
            try:
                self.current = load_first_working(list(selection.candidates), priority)
            finally:
                self._selection = selection if self.current or self.large else None
        return self.current

    def _current_selection(self) -> ModelSelection:
        """Returns the selected models. If the settings have changed, it unloads them and plans again."""
        state = self._store.state()
        if self._selection and not self._is_outdated(state) and not self._is_large_usable_again():
            self._planned_for = state
            return self._selection
        if self.large:
            self.large.close()
        if self.current:
            while self.current.idle_s == 0:  # It is busy, and the old and new models may not both fit.
                self.current.cancel_all(after=Priority.SCHEDULED)  # Other programs' chats could take minutes.
                time.sleep(0.05)
            self.current.unload()
        self.current = self.large = self._selection = None
        self._selection, self._planned_for = select_configured_models(state.current), state
        self._large_checked_s = time.monotonic()
        self.large = LargeModelLoader(self._selection.large) if self._selection.large else None
        return self._selection

    def _is_outdated(self, state: SettingsState) -> bool:
        """Returns whether the settings call for a new plan.

        While a model has failed, any save of the settings does, so that choosing it again retries it.
        """
        if self._planned_for is None or state.current.plan_key != self._planned_for.current.plan_key:
            return True
        return state is not self._planned_for and self._has_failed_model()

    def _has_failed_model(self) -> bool:
        current, selection, large = self.current, self._selection, self.large
        if selection is None:
            return False
        if current and (
            current.load_failure or ModelCandidate(current.model, current.options) != selection.first
        ):
            return True
        return bool(selection.large_failure or (large and large.failure))

    def _is_large_usable_again(self) -> bool:
        """Checks periodically for a large model that was left out, such as one whose disk was unplugged."""
        if self.large or time.monotonic() - self._large_checked_s < RETRY_AFTER_S:
            return False
        self._large_checked_s = time.monotonic()
        return bool(self._settings.large_model and select_configured_models(self._settings).large)

    def _planned_engine_for(self, choice: ModelChoice, *, is_alone: bool, has_images: bool) -> Engine | None:
        if choice.kv == self._settings.kv:
            choice = choice.model_copy(update={"kv": None})
        if choice != ModelChoice():
            return None if is_alone else self._planned_engine_by_name(choice)
        try:
            return self.engine_for(Priority.INTERACTIVE, has_images)
        except DoesNotFit as error:
            if not is_alone:
                raise
            log.warning("%s There may be room for it alone.", error)
            return None

    def _planned_engine_by_name(self, choice: ModelChoice) -> Engine | None:
        """Returns the planned model of that name, since there is seldom memory for a second copy."""
        if choice != ModelChoice(model=choice.model):
            return None
        if self.current and choice.model == self.current.model:
            return self.current
        if not (large := self._settings.large_model):
            return None
        with self._plan_lock:
            selection, loader = self._current_selection(), self.large
        if loader and choice.model == full_name(large):
            return loader.engine(Priority.INTERACTIVE)
        return self.engine(Priority.INTERACTIVE) if choice.model == selection.first.model else None

    def _reserved_bytes(self) -> int:
        """Returns the memory of the planned models, which may load at any moment."""
        try:
            selection = self._selection or select_configured_models(self._settings)
        except ModelError as error:
            log.debug("No model is planned, so no memory is reserved: %s", error)
            return 0
        in_use = ModelCandidate(self.current.model, self.current.options) if self.current else selection.first
        return selection.candidates.get(in_use, 0) + selection.large_bytes

    def _default_model(self, has_images: bool) -> str | None:
        large = self._settings.large_model
        try:
            if large and (look_up(large).has_vision or not has_images):
                return large
        except ModelError as error:
            log.warning("Continuing without the large model: %s", error)
        planned = (each.entry.model for each in read_plan_inputs(self._settings).rank(Constraints()).usable)
        return self._settings.model or next(planned, None)
