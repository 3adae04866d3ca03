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

# `generation` and `backends` are imported inside functions, so that importing the engine is quick.
if TYPE_CHECKING:
    from PIL.Image import Image

    from metal.cpu.kernels import Kernels
    from vlm_engine.generation.request import DecodeRequest
    from vlm_engine.generation.runner import ModelRunner

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"

T = TypeVar("T")


@dataclass(frozen=True)
class Status:
    model: str
    backend: str | None
    """None while the model is not loaded."""
    prefix_cache_bytes: int
    kv: str | None = None
    """The KV cache's bit widths, or "off". None while the model is not loaded."""
    experts: ExpertUse | None = None
    """Counters since the model was loaded. None if no experts are streamed."""
    expert_cache_bytes: int = 0
    bypasses_page_cache: bool | None = None


class Engine:
    """A model, named by its hub id or folder. It loads on first use.

    Of all the requests in a process, those with the lowest `priority` run, and the others wait or pause.
    Requests to one engine with the same priority are decoded together, in one batch.
    """

    def __init__(self, model: str = DEFAULT_MODEL, options: Options | None = None) -> None:
        self.model = model
        self.options = options or Options()
        self.load_failure: ModelError | None = None
        """Why the last load failed, if it did."""
        self._runner: ModelRunner | None = None
        self._folder: Path | None = None
        """The resource that its jobs hold. Engines with one folder share the locks of its converted files."""
        self._load_lock = threading.Lock()
        self._jobs: set[EngineJob[Any]] = set()
        self._last_used_s = time.monotonic()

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
        requests = _prompt_requests([prompt], images, max_tokens, system, schema)
        job = self._submit(lambda runner: runner.generate(requests, images, priority, trace=trace), priority)
        return job.result()[0]

    def generate_each(
        self,
        prompts: Sequence[str],
        images: Sequence[Image] = (),
        max_tokens: int = 128,
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Generation]:
        """Answers several messages about the same images, which are encoded only once."""
        requests = _prompt_requests(prompts, images, max_tokens, system)
        return self._submit(lambda runner: runner.generate(requests, images, priority), priority).result()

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
        """Like `generate`, but returns as soon as the model is loaded."""
        [request] = _prompt_requests([prompt], images, max_tokens, system, schema)
        return self._stream(request, images, priority, trace)

    def chat(self, chat: Chat, *, priority: int = 0) -> Generation:
        """Generates the next turn of a conversation."""
        return self.stream_chat(chat, priority=priority).result()

    def stream_chat(self, chat: Chat, *, priority: int = 0) -> Stream:
        """Like `chat`, but returns as soon as the model is loaded."""
        from vlm_engine.generation.request import chat_request

        return self._stream(*chat_request(chat), priority)

    def choose(
        self,
        questions: Sequence[str | Question],
        images: Sequence[Image] = (),
        *,
        system: str | None = None,
        priority: int = 0,
    ) -> list[Choice]:
        """Answers closed questions without generating any text. The images are encoded only once."""
        validated = validate_questions(questions)
        check_request(images)
        job = self._submit(
            lambda runner: runner.choose(validated, system, images), priority, is_batched=False
        )
        return job.result()

    def load(self, priority: int = 0) -> None:
        """Downloads and loads the model now, if that has not happened yet."""
        self._get_runner(priority)

    def unload(self) -> None:
        """Frees the model until the next request. A request that is running keeps it until it ends."""
        if self._runner:
            self._free(lambda: setattr(self, "_runner", None))

    def cancel_all(self, *, after: int | None = None) -> None:
        """Cancels every waiting or running request, or only those with a priority number above `after`."""
        for job in list(self._jobs):
            if after is None or job.priority > after:
                job.cancel()

    def drop_caches(self) -> None:
        """Frees the prefix cache, and the token index that grammars use."""
        if (runner := self._runner) and runner.has_caches:
            self._free(runner.drop_caches)

    @property
    def backend(self) -> str:
        """What runs the model: "mlx", or CPU kernels such as "avx2". Loads the model to find out."""
        return self._get_runner().model.backend.name

    @property
    def takes_pictures(self) -> bool:
        """Whether the model accepts images. Loads the model to find out."""
        return self._get_runner().model.prompt_encoder.takes_images

    @property
    def status(self) -> Status:
        if (runner := self._runner) is None:
            return Status(self.model, None, 0)
        model, cache_bytes = runner.model, runner.prefiller.prefix_cache.nbytes
        status = Status(self.model, model.backend.name, cache_bytes, str(model.kv or "off"))
        if (experts := model.experts) is None:
            return status
        return replace(
            status,
            experts=experts.use,
            expert_cache_bytes=experts.nbytes,
            bypasses_page_cache=experts.reader.is_direct,
        )

    @property
    def idle_s(self) -> float | None:
        """The time since the last request. None while the model is not loaded."""
        if self._runner is None:
            return None
        return 0.0 if self._jobs else time.monotonic() - self._last_used_s

    def _stream(
        self, request: DecodeRequest, images: Sequence[Image], priority: int, trace: Trace | None = None
    ) -> Stream:
        scores: list[TokenScore] = []

        def steps(runner: ModelRunner, on_text: Callable[[str], None]) -> Steps[Generation]:
            from vlm_engine.generation.sequence import OutputSink

            sink = OutputSink(on_text, scores)
            return (yield from runner.generate([request], images, priority, sink, trace))[0]

        return Stream(lambda on_text: self._submit(lambda runner: steps(runner, on_text), priority), scores)

    def _submit(
        self, start: Callable[[ModelRunner], Steps[T]], priority: int, *, is_batched: bool = True
    ) -> EngineJob[T]:
        def steps(runner: ModelRunner) -> Steps[T]:
            try:
                with as_model_error("run", self.model, hub.repair_advice(self.model)):
                    return (yield from start(runner))
            except WeightsLost:
                if self._runner is runner:  # Its files may come back as other versions, or need rebuilding.
                    self._runner = None
                raise

        def on_done(_: object) -> None:
            self._last_used_s = time.monotonic()
            self._jobs.discard(job)

        job = scheduler.submit(
            steps(self._get_runner(priority)), priority, self._folder, is_batched=is_batched
        )
        self._jobs.add(job)
        job.future.add_done_callback(on_done)
        return job

    def _get_runner(self, priority: int = 0) -> ModelRunner:
        """Loads the model if it is not loaded."""
        with self._load_lock:
            self._last_used_s = time.monotonic()
            if (runner := self._runner) is None:
                try:
                    runner = self._fetch_and_load(priority)
                except ModelError as error:
                    if not isinstance(error, Cancelled | EngineBusy):
                        self.load_failure = type(error)(str(error))  # A copy: a traceback holds memory.
                    raise
                self._runner, self._last_used_s, self.load_failure = runner, time.monotonic(), None
            return runner

    def _fetch_and_load(self, priority: int) -> ModelRunner:
        checkpoint = Checkpoint(self.model, hub.fetch(self.model))
        self._folder = checkpoint.folder.resolve()
        if self.options.draft_model:
            hub.fetch(self.options.draft_model)  # On the caller's thread, so that it delays no other request.
        kernels = prepare_host()
        return scheduler.call(lambda: _load(checkpoint, kernels, self.options), priority, self._folder)

    def _free(self, drop_references: Callable[[], None]) -> None:
        """Drops references on the scheduler's thread, and gives their memory back to the system."""

        def work() -> None:
            import mlx.core as mx

            drop_references()
            gc.collect()
            mx.clear_cache()

        scheduler.call(work, scheduler.MAINTENANCE_PRIORITY, self._folder)


def _prompt_requests(
    prompts: Sequence[str],
    images: Sequence[Image],
    max_tokens: int,
    system: str | None,
    schema: Mapping[str, Any] | None = None,
) -> list[DecodeRequest]:
    from vlm_engine.generation.request import prompt_request

    check_list(prompts, "prompts")
    check_request(images, max_tokens)
    return [prompt_request(prompt, system, max_tokens, schema) for prompt in prompts]


def _load(checkpoint: Checkpoint, kernels: Kernels | None, options: Options) -> ModelRunner:
    was_collecting = gc.isenabled()
    gc.collect()  # A model that lost its files may still be in memory, and there may be no room for both.
    gc.disable()  # These imports make many lasting objects, and scanning them is a fifth of the load time.
    try:
        with as_model_error("load", checkpoint.name, hub.repair_advice(checkpoint.name)):
            from vlm_engine.backends.loader import load_model
            from vlm_engine.generation.runner import ModelRunner

            return ModelRunner(load_model(checkpoint, kernels, options), options.prefix_cache_bytes)
    finally:
        if was_collecting:
            gc.enable()


class Stream:
    """An answer that can be read while it is generated.

    Iterate over it for pieces of text. Leaving the loop, or a `with` block, cancels the rest of the answer.
    """

    def __init__(
        self,
        start: Callable[[Callable[[str], None]], EngineJob[Generation]],
        scores: Sequence[TokenScore] = (),
    ) -> None:
        """`start` submits the job, given the function that takes each piece of text."""
        self.scores = scores
        """The log probabilities of the tokens so far, if they were asked for."""
        self._pieces: list[str] = []  # All are kept, so that a slow reader never delays the engine.
        self._changed = threading.Condition()
        self._job = start(self._add)
        self._job.future.add_done_callback(lambda _: self._add(""))

    def __iter__(self) -> Iterator[str]:
        try:
            count = 0
            while piece := self._wait_for_piece(count):
                yield piece
                count += 1
            self.result()
        finally:
            self.cancel()

    @property
    def text(self) -> str:
        """The text so far."""
        return "".join(self._pieces)

    def wait(self, timeout_s: float) -> bool:
        """Waits for the answer to end, and returns whether it has."""
        return bool(futures.wait([self._job.future], timeout_s).done)

    def wait_for_text(self, known_chars: int, timeout_s: float) -> None:
        """Waits until `text` is longer than `known_chars`, or the answer has ended."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.text) > known_chars or self.wait(0), timeout_s)

    def result(self) -> Generation:
        """Waits for the whole answer."""
        return self._job.result()

    def cancel(self) -> None:
        """Stops the answer, from any thread. Reading then raises `Cancelled`, unless it was complete."""
        self._job.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _add(self, piece: str) -> None:
        """Appends a piece of text. An empty piece marks the end."""
        with self._changed:
            self._pieces.append(piece)
            self._changed.notify_all()

    def _wait_for_piece(self, index: int) -> str:
        with self._changed:
            self._changed.wait_for(lambda: index < len(self._pieces))
            return self._pieces[index]
