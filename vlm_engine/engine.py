"""The public API: a model that any thread can call."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from vlm_engine import hub, scheduler
from vlm_engine.config import Options
from vlm_engine.diagnosis import prepare_host
from vlm_engine.errors import Cancelled, EngineBusy, ModelError, WeightsLost, as_model_error
from vlm_engine.hub.models import Checkpoint
from vlm_engine.moe.stats import ExpertUse, Trace
from vlm_engine.scheduler import EngineJob, Steps
from vlm_engine.types import (
    Chat,
    Choice,
    Generation,
    Question,
    TokenScore,
    check_list,
    check_request,
    validate_questions,
)

if TYPE_CHECKING:
    from PIL.Image import Image

    from metal.cpu.kernels import Kernels
    from vlm_engine.generation.runner import ModelRunner


DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"

T = TypeVar("T")

# MERGED
# An answer that can be read while it is being written.


class Stream:
    """Iterate for pieces of text. Leaving a `with` block, or the loop, cancels what is still to come."""

    def __init__(
        self,
        start: Callable[[Callable[[str], None]], EngineJob[Generation]],
        scores: Sequence[TokenScore] = (),
    ) -> None:
        self.scores = scores
        """Of the tokens so far, if they were asked for."""
        self._pieces: list[str] = []  # Kept, so that a slow reader never holds up the engine.
        self._changed = threading.Condition()
        self._job = start(self._add)
        self._job.future.add_done_callback(lambda _: self._add(""))

    def __iter__(self) -> Iterator[str]:
        try:
            count = 0
            while piece := self._piece(count):
                yield piece
                count += 1
            self.result()
        finally:
            self.cancel()

    @property
    def text(self) -> str:
        """What has been written so far."""
        return "".join(self._pieces)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether it is over."""
        return bool(futures.wait([self._job.future], timeout_s).done)

    def wait_for_text(self, known_chars: int, timeout_s: float) -> None:
        """Until there is more than that, or it is over."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.text) > known_chars or self.wait(0), timeout_s)

    def result(self) -> Generation:
        """Waits for the whole answer."""
        return self._job.result()

    def cancel(self) -> None:
        """From any thread. Reading on then raises `Cancelled`, unless the answer was already whole."""
        self._job.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _add(self, piece: str) -> None:
        """An empty piece marks the end."""
        with self._changed:
            self._pieces.append(piece)
            self._changed.notify_all()

    def _piece(self, index: int) -> str:
        with self._changed:
            self._changed.wait_for(lambda: index < len(self._pieces))
            return self._pieces[index]


# MERGED
# The public face of the runtime: a model that any thread can ask.


@dataclass(frozen=True)
class Status:
    model: str
    backend: str | None
    """None while it is not loaded."""
    prefix_cache_bytes: int
    kv: str | None = None
    """The widths in use, or "off"; None while it is not loaded."""
    experts: ExpertUse | None = None
    """Since it was loaded; None if no experts are streamed."""
    expert_cache_bytes: int = 0
    bypasses_page_cache: bool | None = None


class Engine:
    """A model, named by its hub id or folder. It loads on first use.

    Of all the requests in a process, the one with the lowest `priority` runs, and the others wait or pause.
    """

    def __init__(self, model: str = DEFAULT_MODEL, options: Options | None = None) -> None:
        self.model = model
        self.options = options or Options()
        self.load_failure: ModelError | None = None
        """Why its last load failed, if it did."""
        self._loaded: ModelRunner | None = None
        self._folder: Path | None = None
        """The owner of its jobs, since engines with one folder share the locks of what is built from it."""
        self._loading = threading.Lock()
        self._jobs: set[EngineJob[Any]] = set()
        self._used_s = time.monotonic()

    def generate(
        self,
        prompt: str,
        images: Sequence[Image] = (),
        max_tokens: int = 128,
        *,
        system: str | None = None,
        schema: Mapping[str, Any] | None = None,
        trace: Trace | None = None,
        priority: int = 0,
    ) -> Generation:
        """Answers one user message, greedily, through the model's chat template."""
        check_request(images, max_tokens)
        job = self._submit(
            lambda a: a.generate(prompt, system, images, max_tokens, schema, None, trace), priority
        )
        return job.result()

    def stream(
        self,
        prompt: str,
        images: Sequence[Image] = (),
        max_tokens: int = 128,
        *,
        system: str | None = None,
        schema: Mapping[str, Any] | None = None,
        trace: Trace | None = None,
        priority: int = 0,
    ) -> Stream:
        """As `generate`, but it returns as soon as the model is loaded."""
        check_request(images, max_tokens)
        return Stream(
            lambda put: self._submit(
                lambda a: a.generate(prompt, system, images, max_tokens, schema, put, trace), priority
            )
        )

    def chat(self, chat: Chat, *, priority: int = 0) -> Generation:
        """Writes a conversation's next turn. Chats of one priority are batched as they arrive."""
        return self.stream_chat(chat, priority=priority).result()

    def stream_chat(self, chat: Chat, *, priority: int = 0) -> Stream:
        prepare_host()  # It must come before MLX, which these import.
        from vlm_engine.generation.request import chat_request
        from vlm_engine.generation.sequence import OutputSink

        script, scores = chat_request(chat), list[TokenScore]()
        return Stream(
            lambda put: self._submit(lambda a: a.chat(script, OutputSink(put, scores), priority), priority),
            scores,
        )

    def generate_each(
        self,
        prompts: Sequence[str],
        images: Sequence[Image] = (),
        max_tokens: int = 128,
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Generation]:
        """Looks at the pictures once, and writes all the answers side by side."""
        check_list(prompts, "prompts")
        check_request(images, max_tokens)
        return self._submit(lambda a: a.generate_each(prompts, system, images, max_tokens), priority).result()

    def choose(
        self,
        questions: Sequence[str | Question],
        images: Sequence[Image] = (),
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Choice]:
        """Looks at the pictures once, and answers closed questions without writing anything."""
        asked = validate_questions(questions)
        check_request(images)
        return self._submit(lambda a: a.choose(asked, system, images), priority).result()

    def load(self, priority: int = 0) -> None:
        """Downloads and loads the model now, if that has not happened yet."""
        self._get_runner(priority)

    def unload(self) -> None:
        """The next request loads it again. One that is under way keeps the model until it ends."""
        if self._loaded:
            self._tidy(lambda: setattr(self, "_loaded", None))

    def cancel_all(self, *, after: int | None = None) -> None:
        """Each request that is waiting or under way raises `Cancelled`; or only those `after` a priority."""
        for job in list(self._jobs):
            if after is None or job.priority > after:
                job.cancel()

    def drop_caches(self) -> None:
        if (loaded := self._loaded) and loaded.has_caches:
            self._tidy(loaded.drop_caches)

    @property
    def backend(self) -> str:
        """What runs the model: "mlx", or CPU kernels such as "avx2". Loads it to find out."""
        return self._get_runner().model.backend.name

    @property
    def takes_pictures(self) -> bool:
        """Loads the model to find out."""
        return self._get_runner().model.prompt_encoder.takes_pictures

    @property
    def status(self) -> Status:
        if (loaded := self._loaded) is None:
            return Status(self.model, None, 0)
        model = loaded.model
        status = Status(self.model, model.backend.name, loaded.reader.cache.nbytes, str(model.kv or "off"))
        if (cache := model.experts) is None:
            return status
        return replace(
            status,
            experts=cache.use,
            expert_cache_bytes=cache.nbytes,
            bypasses_page_cache=cache.reader.is_direct,
        )

    @property
    def idle_s(self) -> float | None:
        """The time since it last had a request; None while it is not loaded."""
        if self._loaded is None:
            return None
        return 0.0 if self._jobs else time.monotonic() - self._used_s

    def _submit(self, start: Callable[[ModelRunner], Steps[T]], priority: int) -> EngineJob[T]:
        def steps(answerer: ModelRunner) -> Steps[T]:
            try:
                with as_model_error("run", self.model, hub.repair_advice(self.model)):
                    return (yield from start(answerer))
            except WeightsLost:
                if self._loaded is answerer:  # Its files may come back as other versions, or need rebuilding.
                    self._loaded = None
                raise

        def forget(_: object) -> None:
            self._used_s = time.monotonic()
            self._jobs.discard(job)

        job = scheduler.submit(steps(self._get_runner(priority)), priority, self._folder)
        self._jobs.add(job)
        job.future.add_done_callback(forget)
        return job

    def _get_runner(self, priority: int = 0) -> ModelRunner:
        with self._loading:
            self._used_s = time.monotonic()
            if (loaded := self._loaded) is None:
                try:
                    loaded = self._fetch_and_load(priority)
                except ModelError as error:
                    if not isinstance(error, Cancelled | EngineBusy):
                        self.load_failure = type(error)(str(error))  # A copy, which holds no frames.
                    raise
                self._loaded, self._used_s, self.load_failure = loaded, time.monotonic(), None
            return loaded

    def _fetch_and_load(self, priority: int) -> ModelRunner:
        checkpoint = Checkpoint(self.model, hub.fetch(self.model))
        self._folder = checkpoint.folder.resolve()
        if self.options.draft_model:
            hub.fetch(self.options.draft_model)  # Here, where a download holds up no other request.
        kernels = prepare_host()
        return scheduler.call(lambda: _load(checkpoint, kernels, self.options), priority, self._folder)

    def _tidy(self, let_go: Callable[[], None]) -> None:
        def work() -> None:
            from vlm_engine.backends.loader import release_buffers

            let_go()
            gc.collect()
            release_buffers()

        scheduler.call(work, scheduler.MAINTENANCE_PRIORITY, self._folder)


def _load(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> ModelRunner:
    # These imports make many lasting objects, and scanning them for garbage is a fifth of the wait.
    collecting = gc.isenabled()
    gc.collect()  # A model that lost its files may still be there, and there may be no room for both.
    gc.disable()
    try:
        with as_model_error("load", checkpoint.name, hub.repair_advice(checkpoint.name)):
            from vlm_engine.backends.loader import load_model
            from vlm_engine.generation.runner import ModelRunner

            return ModelRunner(load_model(checkpoint, kernels, options), options.prefix_cache_bytes)
    finally:
        if collecting:
            gc.enable()
