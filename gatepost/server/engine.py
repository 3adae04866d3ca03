"""The engine process, and the server's proxies for it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, cast

from agent.errors import BadInput
from agent.health.report import Problem
from agent.inference.requests import (
    ChatCursor,
    ChatHandle,
    ChatRefusal,
    ChatUpdate,
    InferenceRequest,
    ResultT,
)
from agent.inference.schemas import (
    EngineStats,
    GenerationStats,
    ListedModel,
    MemoryPlan,
    ModelDownload,
    ModelListing,
)
from gatepost.engine import RELEASE_MEMORY_INTERVAL_S, LocalEngine
from gatepost.errors import FAILED, CommandError, explain
from gatepost.models import ModelRegistry
from gatepost.planning.plan import configured_choice, explain_plan, plan_for, read_plan_inputs
from gatepost.process import lower_process_priority
from gatepost.server.chat import LocalChatService
from gatepost.server.child import SendReport
from gatepost.server.supervisor import CallFailed, ChildLost, Supervisor
from gatepost.settings import Settings, SettingsStore
from vlm_engine import Chat, Generation, ModelError, hub, scheduler, selftest
from vlm_engine.planning.catalog import full_name

if TYPE_CHECKING:
    from vlm_engine.hub.download import RepoListing

Args = TypeVarTuple("Args")
T = TypeVar("T")

log = logging.getLogger(__name__)


class EngineProcess(LocalEngine):
    """What the engine process runs. Each call arrives on its own thread, and waits in the engine's queue."""

    def __init__(self, make_models: type[ModelRegistry], settings: Settings, _: SendReport) -> None:
        lower_process_priority()
        super().__init__(make_models(settings), is_alone=False)
        self._chats = LocalChatService(self.models.vlm)
        self._manager = ModelManager(settings, self.models)
        self._counter = GenerationCounter()

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(RELEASE_MEMORY_INTERVAL_S):
            self.release_memory()

    def progress(self) -> int:
        return scheduler.num_steps()

    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        result = super().submit(request)
        for item in result if isinstance(result, list) else [result]:
            if isinstance(item, Generation):
                self._counter.add(item)
        return result

    def call_chats(self, method: Callable[..., object], args: tuple[Any, ...]) -> object:
        return method(self._chats, *args)

    def call_manager(self, method: Callable[..., object], args: tuple[Any, ...]) -> object:
        return method(self._manager, *args)

    def stats(self) -> EngineStats:
        return EngineStats(
            queue_depth=scheduler.num_jobs(), writing=self._counter.stats, models=self.statuses()
        )

    def problems(self) -> list[Problem]:
        return self.models.problems()


class EngineProxy:
    """The server's `EngineClient` for the engine process."""

    def __init__(self, process: Supervisor[EngineProcess]) -> None:
        self._process = process
        self._problems: list[Problem] = []
        self._refreshing = threading.Lock()

    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        try:
            return self._process.call(EngineProcess.submit, request)
        except CallFailed as error:
            raise ModelError(str(error)) from error

    def call(self, method: Callable[[LocalEngine, *Args], T], *args: *Args) -> T:
        try:
            return self._process.call(method, *args)
        except ChildLost as error:
            raise CommandError(f"{error}. Run the command again.", FAILED) from error
        except CallFailed as error:
            raise BadInput(str(error)) from error

    def problems(self) -> list[Problem]:
        """Returns the problems that the engine last reported, and asks it again in the background."""
        if self._refreshing.acquire(blocking=False):
            threading.Thread(target=self._refresh_problems, name="model-problems", daemon=True).start()
        return self._problems

    def _refresh_problems(self) -> None:
        try:
            self._problems = self._process.call(EngineProcess.problems)
        except CallFailed as error:  # The supervisor reports an engine that is down.
            log.debug("The engine did not list its problems: %s", error)
        finally:
            self._refreshing.release()


class ChatProxy:
    """The server's `ChatService` for the engine process."""

    def __init__(self, process: Supervisor[EngineProcess]) -> None:
        self._process = process

    def models(self) -> list[str] | ChatRefusal:
        return self._call(LocalChatService.models)

    def begin(self, model: str, chat: Chat) -> ChatHandle | ChatRefusal:
        return self._call(LocalChatService.begin, model, chat)

    def read(self, handle: ChatHandle, cursor: ChatCursor | None) -> ChatUpdate | ChatRefusal:
        return self._call(LocalChatService.read, handle, cursor)

    def end(self, handle: ChatHandle) -> None:
        if refusal := self._call(LocalChatService.end, handle):
            log.debug("There is nothing left to cancel: %s", refusal.message)

    def _call(self, method: Callable[[LocalChatService, *Args], T], *args: *Args) -> T | ChatRefusal:
        try:
            return cast(T, self._process.call(EngineProcess.call_chats, method, args))
        except CallFailed as error:
            return ChatRefusal(503, str(error))


class GenerationCounter:
    """Adds up the tokens that the engine has processed, for the System page and the metrics."""

    def __init__(self) -> None:
        self.stats = GenerationStats()
        self._lock = threading.Lock()

    def add(self, generation: Generation) -> None:
        with self._lock:
            before = self.stats
            self.stats = GenerationStats(
                answers=before.answers + 1,
                prompt_tokens=before.prompt_tokens + generation.prompt_tokens,
                cached_tokens=before.cached_tokens + generation.cached_tokens,
                written_tokens=before.written_tokens + generation.written_tokens,
                prefill_tps=generation.prefill_tps,
                decode_tps=generation.decode_tps,
                seconds=generation.total_s,
            )


class ModelManager:
    """Plans, lists, chooses and downloads models for the System page."""

    def __init__(self, settings: Settings, models: ModelRegistry) -> None:
        self._store, self._models = SettingsStore(settings), models
        self.downloads = DownloadQueue()
        self._cached_plan: tuple[object, MemoryPlan] | None = None
        self._latest_choices: dict[str, str | None] = {}

    def plan(self) -> MemoryPlan:
        """Returns the memory plan. It is cached until its inputs change, because planning may ask the hub."""
        settings = self._store.current
        inputs = read_plan_inputs(settings)
        key = inputs.num_cameras, settings.plan_key
        if self._cached_plan is None or self._cached_plan[0] != key:
            plan, budget = plan_for(inputs, configured_choice(settings), settings.large_model), inputs.budget
            summary = MemoryPlan(
                model=plan.main.entry.model,
                memory_bytes=inputs.host.memory_bytes,
                budget_bytes=budget.usable,
                process_bytes={
                    "server": budget.server,
                    "recorder": budget.recorder,
                    "perception": budget.detector + budget.cameras,
                    "engine": plan.peak_bytes - budget.outside_engine,
                },
                reasons=explain_plan(plan),
            )
            self._cached_plan = key, summary
        return self._cached_plan[1]

    def models(self) -> ModelListing:
        from gatepost.planning.inventory import list_models  # Slow, and the recorder is started first.

        settings = self._store.current
        return ModelListing(
            models=[ListedModel.model_validate(asdict(item)) for item in list_models(settings)],
            chosen=settings.model and full_name(settings.model),
            chosen_large=settings.large_model and full_name(settings.large_model),
            overridden="model" in self._store.variables or "large_model" in self._store.variables,
        )

    def download_needed(self) -> None:
        for model in self._models.needed():
            self.downloads.start(model)

    def download_states(self) -> list[ModelDownload]:
        return self.downloads.all()

    def choose(self, model: str | None, is_large: bool) -> None:
        """Downloads a model, and then saves it as the choice. None leaves the choice to the planner.

        Only a listed model is accepted, so that a browser cannot name a folder on this machine.
        """
        from gatepost.planning.inventory import check_suitable, list_models

        setting = "large_model" if is_large else "model"
        self._store.check_not_fixed(setting)

        def save_unless_replaced() -> None:
            if self._latest_choices[setting] == model:
                self._store.save({setting: model})

        if model is not None:
            listed = list_models(self._store.current)
            if model not in (item.model for item in listed if item.role not in ("search", "detection")):
                raise CommandError("that model is not listed; to use it, run: gatepost models use MODEL")
            check_suitable(self._store.current, model, is_large=is_large)
            selftest.forget(model)
        self._latest_choices[setting] = model
        if model:
            self.downloads.start(model, save_unless_replaced)
        else:
            save_unless_replaced()


class DownloadQueue:
    """Downloads models one at a time on a thread, and reports their progress."""

    def __init__(self) -> None:
        self._states: dict[str, ModelDownload] = {}
        self._listings: dict[str, RepoListing] = {}
        self._queue: list[tuple[str, Callable[[], None]]] = []
        self._lock = threading.Lock()

    def all(self) -> list[ModelDownload]:
        return [self._with_progress(each) for each in list(self._states.values())]

    def start(self, model: str, on_done: Callable[[], None] | None = None) -> None:
        """Queues a download. `on_done` is called once it has succeeded."""
        with self._lock:
            if not any(queued == model for queued, _ in self._queue):
                self._states[model] = ModelDownload(model=model)
            elif on_done is None:
                return
            self._queue.append((model, on_done or (lambda: None)))
            if len(self._queue) == 1:
                # A daemon, so that stopping waits for no download. The next start resumes it.
                threading.Thread(target=self._run, name="downloads", daemon=True).start()

    def _run(self) -> None:
        while True:
            self._fetch(*self._queue[0])
            with self._lock:
                del self._queue[0]
                if not self._queue:
                    return

    def _fetch(self, model: str, on_done: Callable[[], None]) -> None:
        from vlm_engine.hub.download import list_files  # Slow to import.

        try:
            if not hub.is_cached(model):
                self._states[model] = ModelDownload(model=model, state="downloading")
                self._listings[model] = list_files(model)
                hub.fetch(model)
            on_done()
            self._states[model] = ModelDownload(model=model, state="ready")
        except Exception as error:  # noqa: BLE001 - It is shown, and logged.
            log.warning("Downloading %s failed: %s", model, error)
            self._states[model] = ModelDownload(model=model, state="failed", fault=str(explain(error)))

    def _with_progress(self, download: ModelDownload) -> ModelDownload:
        if download.state != "downloading" or (listing := self._listings.get(download.model)) is None:
            return download
        from vlm_engine.hub.download import missing_bytes

        total = listing.total_bytes
        return download.model_copy(
            update={"done_bytes": total - missing_bytes(listing), "total_bytes": total}
        )
