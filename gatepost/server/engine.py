"""The engine process, and the proxies for it."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple
from uuid import UUID, uuid4

from agent.errors import BadInput
from agent.health.report import Problem
from agent.inference.requests import (
    ChatCursor,
    ChatHandle,
    ChatRefusal,
    ChatUpdate,
    Embeddings,
    InferenceClient,
)
from agent.inference.schemas import (
    EngineStats,
    GenerationStats,
    ListedModel,
    LoadedModel,
    MemoryPlan,
    ModelDownload,
    ModelListing,
)
from agent.inference.schemas import ModelListing as ModelList
from gatepost.engine import RELEASE_MEMORY_INTERVAL_S, GenerationHandle, LocalEngine
from gatepost.errors import FAILED, CommandError, explain
from gatepost.models import ModelRegistry
from gatepost.models import ModelRegistry as OwnModels
from gatepost.planning.inventory import check_suitable, list_models
from gatepost.planning.plan import (
    configured_choice,
    explain_plan,
    plan_for,
    read_plan_inputs,
)
from gatepost.process import lower_process_priority
from gatepost.rpc.messages import ChooseRequest, ChooseResult, GenerateRequest, GenerateResult, ModelStatuses
from gatepost.server.chat import LocalChatService
from gatepost.server.child import SendReport
from gatepost.server.supervisor import CallFailed, ChildLost, Supervisor
from gatepost.settings import Settings, SettingsStore
from vlm_engine import Chat, Choice, Generation, ModelError, Question, hub, scheduler, selftest
from vlm_engine.planning.catalog import full_name

if TYPE_CHECKING:
    from vlm_engine.hub.download import RepoListing


log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

ChatArguments = TypeVarTuple("ChatArguments")
ChatResult = TypeVar("ChatResult")

# MERGED
# The engine's process, and the server's way to it.


class EngineProcess(LocalEngine):
    """Each call comes on its own thread, and waits in the engine's queue."""

    def __init__(self, make_models: type[ModelRegistry], settings: Settings, _: SendReport) -> None:
        lower_process_priority()
        super().__init__(make_models(settings), is_alone=False)
        self._writings: dict[UUID, GenerationHandle] = {}
        self._overview = ModelManager(settings, self._models)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(RELEASE_MEMORY_INTERVAL_S):
            self.release_memory()

    def for_guests(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return method(self.guests, *arguments)

    def begin(self, request: GenerateRequest) -> UUID:
        """Returns the ticket by which the server follows it."""
        self._writings[ticket := uuid4()] = self.start_writing(request)
        return ticket

    def poll(self, ticket: UUID) -> str | GenerateResult | None:
        """None for a ticket from before a restart."""
        return self._writings[ticket].poll() if ticket in self._writings else None

    def end(self, ticket: UUID) -> None:
        if writing := self._writings.pop(ticket, None):
            writing.close()

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self.inference.embed_pictures(pictures, priority)

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self.inference.embed_text(text, priority)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self._overview.count(self.inference.generate(prompt, pictures, max_tokens, priority))

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        written = self.inference.generate_each(prompts, pictures, max_tokens, priority)
        return [self._overview.count(each) for each in written]

    def judge(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self.inference.choose(questions, pictures, priority)

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        return self.inference.fill_in(prompt, schema, max_tokens, priority)

    def figures(self) -> EngineStats:
        models = [LoadedModel.model_validate(each.model_dump()) for each in self.statuses().models]
        return EngineStats(queue_depth=scheduler.num_jobs(), writing=self._overview.writing, models=models)

    def progress(self) -> int:
        return scheduler.num_steps()

    def problems(self) -> list[Problem]:
        return self._models.problems()

    def plan(self) -> MemoryPlan:
        return self._overview.plan()

    def models(self) -> ModelList:
        return self._overview.models()

    def choose_model(self, model: str | None, is_large: bool) -> None:
        self._overview.choose(model, is_large)

    def download(self) -> None:
        self._overview.download()

    def downloads(self) -> list[ModelDownload]:
        return self._overview.downloads.all()


class _RelayedExecutor:
    def __init__(self, process: Supervisor[EngineProcess]) -> None:
        self._process = process

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self._call(EngineProcess.embed_pictures, pictures, priority)

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self._call(EngineProcess.embed_text, text, priority)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self._call(EngineProcess.generate, prompt, pictures, max_tokens, priority)

    def generate_each(
        self, prompts: Sequence[str], pictures: Sequence[bytes], max_tokens: int, priority: int
    ) -> list[Generation]:
        return self._call(EngineProcess.generate_each, prompts, pictures, max_tokens, priority)

    def choose(self, questions: Sequence[Question], pictures: Sequence[bytes], priority: int) -> list[Choice]:
        return self._call(EngineProcess.judge, questions, pictures, priority)

    def fill_in(self, prompt: str, schema: Mapping[str, Any], max_tokens: int, priority: int) -> str | None:
        return self._call(EngineProcess.fill_in, prompt, schema, max_tokens, priority)

    def _call(self, method: Callable[[EngineProcess, *Arguments], T], *arguments: *Arguments) -> T:
        try:
            return self._process.call(method, *arguments)
        except CallFailed as error:
            raise ModelError(str(error)) from error


class EngineProxy:
    def __init__(self, process: Supervisor[EngineProcess]) -> None:
        self._process = process
        self.inference: InferenceClient = _RelayedExecutor(process)
        self._problems: list[Problem] = []
        self._asking = threading.Lock()

    def problems(self) -> list[Problem]:
        """The engine's last answer. It asks again in the background, so the caller never waits."""
        if self._asking.acquire(blocking=False):
            threading.Thread(target=self._ask_for_problems, name="model-problems", daemon=True).start()
        return self._problems

    def _ask_for_problems(self) -> None:
        try:
            self._problems = self._process.call(EngineProcess.problems)
        except CallFailed as error:  # The supervisor reports an engine that is down.
            log.debug("The engine did not list its problems: %s", error)
        finally:
            self._asking.release()

    def start_writing(self, request: GenerateRequest) -> GenerationHandle:
        with _for_a_command():
            return _RelayedWriting(self._process, self._process.call(EngineProcess.begin, request))

    def choose(self, request: ChooseRequest) -> ChooseResult:
        with _for_a_command():
            return self._process.call(EngineProcess.choose, request)

    def loaded_model(self) -> str | None:
        with _for_a_command():
            return self._process.call(EngineProcess.loaded_model)

    def statuses(self) -> ModelStatuses:
        with _for_a_command():
            return self._process.call(EngineProcess.statuses)


@dataclass(frozen=True)
class _RelayedWriting:
    process: Supervisor[EngineProcess]
    ticket: UUID

    def poll(self) -> str | GenerateResult:
        with _for_a_command():
            if (so_far := self.process.call(EngineProcess.poll, self.ticket)) is None:
                raise ChildLost("The engine process was restarted before it had answered")
            return so_far

    def close(self) -> None:
        try:
            self.process.call(EngineProcess.end, self.ticket)
        except ChildLost as error:
            log.debug("There is nothing left to cancel: %s", error)


@contextmanager
def _for_a_command() -> Iterator[None]:
    try:
        yield
    except ChildLost as error:
        raise CommandError(f"{error}. Run the command again.", FAILED) from error
    except CallFailed as error:
        raise BadInput(str(error)) from error


# MERGED
# Passes other programs' chats from the server to the engine's process.


class ChatProxy:
    def __init__(self, process: Supervisor[EngineProcess]) -> None:
        self._process = process

    def models(self) -> list[str] | ChatRefusal:
        return self._call(LocalChatService.models)

    def begin(self, model: str, chat: Chat) -> ChatHandle | ChatRefusal:
        return self._call(LocalChatService.begin, model, chat)

    def read(self, ticket: ChatHandle, seen: ChatCursor | None) -> ChatUpdate | ChatRefusal:
        return self._call(LocalChatService.read, ticket, seen)

    def end(self, ticket: ChatHandle) -> None:
        if refusal := self._call(LocalChatService.end, ticket):
            log.debug("There is nothing left to cancel: %s", refusal.message)

    def _call(
        self, method: Callable[[LocalChatService, *ChatArguments], ChatResult], *arguments: *ChatArguments
    ) -> ChatResult | ChatRefusal:
        try:
            outcome: ChatResult = self._process.call(EngineProcess.for_guests, method, arguments)
        except CallFailed as error:
            return ChatRefusal(503, str(error))
        return outcome


# MERGED
# The engine's side of the System page: the plan, the models, and how fast they write.


class ModelManager:
    def __init__(self, settings: Settings, models: OwnModels) -> None:
        self._store, self._models = SettingsStore(settings), models
        self.downloads, self.writing = DownloadQueue(), GenerationStats()
        self._counting = threading.Lock()
        self._plan: tuple[object, MemoryPlan] | None = None
        self._wanted: dict[bool, str | None] = {}

    def count(self, written: Generation) -> Generation:
        with self._counting:
            before = self.writing
            self.writing = GenerationStats(
                answers=before.answers + 1,
                prompt_tokens=before.prompt_tokens + written.prompt_tokens,
                cached_tokens=before.cached_tokens + written.cached_tokens,
                written_tokens=before.written_tokens + written.written_tokens,
                prefill_tps=written.prefill_tps,
                decode_tps=written.decode_tps,
                seconds=written.total_s,
            )
        return written

    def plan(self) -> MemoryPlan:
        """It is kept until the cameras or the choice change, since making one may ask the hub."""
        settings = self._store.current
        site = read_plan_inputs(settings)
        stamp = site.num_cameras, settings.plan_key
        if self._plan is None or self._plan[0] != stamp:
            made, budget = (
                plan_for(site, configured_choice(settings), settings.large_model),
                site.budget,
            )
            self._plan = (
                stamp,
                MemoryPlan(
                    model=made.main.entry.model,
                    memory_bytes=site.host.memory_bytes,
                    budget_bytes=budget.usable,
                    process_bytes={
                        "server": budget.server,
                        "recorder": budget.recorder,
                        "perception": budget.detector + budget.cameras,
                        "engine": made.peak_bytes - budget.outside_engine,
                    },
                    reasons=explain_plan(made),
                ),
            )
        return self._plan[1]

    def models(self) -> ModelListing:
        settings = self._store.current
        return ModelListing(
            models=[ListedModel.model_validate(asdict(item)) for item in list_models(settings)],
            chosen=settings.model and full_name(settings.model),
            chosen_large=settings.large_model and full_name(settings.large_model),
            overridden="model" in self._store.variables or "large_model" in self._store.variables,
        )

    def download(self) -> None:
        for model in self._models.needed():
            self.downloads.start(model)

    def choose(self, model: str | None, is_large: bool) -> None:
        """Only from the list, so that a browser can name no folder of this machine."""
        name = "large_model" if is_large else "model"
        self._store.check_not_fixed(name)

        def settle() -> None:
            if self._wanted[is_large] == model:  # Or else a later choice stands.
                self._store.save({name: model})

        if model is not None:
            listed = list_models(self._store.current)
            if model not in (item.model for item in listed if item.role not in ("search", "detection")):
                raise CommandError("that model is not listed; `gatepost models use` takes any other")
            check_suitable(self._store.current, model, is_large=is_large)
            selftest.forget(model)
        self._wanted[is_large] = model
        self.downloads.start(model, settle) if model else settle()


# MERGED
# Downloads models one after another, on a thread, and says how far each has come.


class DownloadQueue:
    def __init__(self) -> None:
        self._states: dict[str, ModelDownload] = {}
        self._listings: dict[str, RepoListing] = {}
        self._queue: list[tuple[str, Callable[[], None]]] = []
        self._lock = threading.Lock()

    def all(self) -> list[ModelDownload]:
        return [self._measured(each) for each in list(self._states.values())]

    def start(self, model: str, then: Callable[[], None] | None = None) -> None:
        """`then` runs once the model is here."""
        with self._lock:
            if not any(queued == model for queued, _ in self._queue):
                self._states[model] = ModelDownload(model=model)
            elif then is None:
                return
            self._queue.append((model, then or (lambda: None)))
            if len(self._queue) == 1:
                # A daemon, so that stopping waits for no download. The next goes on from where it was.
                threading.Thread(target=self._work, name="downloads", daemon=True).start()

    def _work(self) -> None:
        while True:
            self._fetch(*self._queue[0])
            with self._lock:
                del self._queue[0]
                if not self._queue:
                    return

    def _fetch(self, model: str, then: Callable[[], None]) -> None:
        from vlm_engine.hub.download import list_files  # Slow to import.

        try:
            if not hub.is_cached(model):
                self._states[model] = ModelDownload(model=model, state="downloading")
                self._listings[model] = list_files(model)
                hub.fetch(model)
            then()
            self._states[model] = ModelDownload(model=model, state="ready")
        except Exception as error:  # noqa: BLE001 - It is shown, and logged.
            log.warning("Getting %s failed: %s", model, error)
            self._states[model] = ModelDownload(model=model, state="failed", fault=str(explain(error)))

    def _measured(self, download: ModelDownload) -> ModelDownload:
        if download.state != "downloading" or (listing := self._listings.get(download.model)) is None:
            return download
        from vlm_engine.hub.download import missing_bytes

        total = sum(file.size for file in listing.files)
        return download.model_copy(
            update={"done_bytes": total - missing_bytes(listing), "total_bytes": total}
        )
