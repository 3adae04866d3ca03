"""The engine's process, and the server's way to it."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

from agent.errors import BadInput
from agent.jobs.executor import Embeddings, Executor
from gatepost.engine import LocalEngine
from gatepost.errors import FAILED, CommandError
from gatepost.models import Models
from gatepost.service import Generated, GenerateRequest
from gatepost.serving.child import SendReport
from gatepost.serving.priority import lower_process_priority
from gatepost.serving.supervisor import CallFailed, ChildLost, Supervisor
from vlm_engine import Generation, ModelError

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class EngineWork(LocalEngine):
    """Each call comes on its own thread, and waits in the executor's queue."""

    def __init__(self, make_models: type[Models], model: str, _: SendReport) -> None:
        lower_process_priority()
        super().__init__(make_models(model).executor, model)

    def run(self, stop: threading.Event) -> None:
        stop.wait()

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self.executor.embed_pictures(pictures, priority)

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self.executor.embed_text(text, priority)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self.executor.generate(prompt, pictures, max_tokens, priority)


class RemoteEngine:
    def __init__(self, process: Supervisor[EngineWork]) -> None:
        self._process = process

    @property
    def executor(self) -> Executor:
        return self

    def embed_pictures(self, pictures: Sequence[bytes], priority: int) -> Embeddings:
        return self._call(EngineWork.embed_pictures, pictures, priority)

    def embed_text(self, text: str, priority: int) -> Embeddings:
        return self._call(EngineWork.embed_text, text, priority)

    def generate(self, prompt: str, pictures: Sequence[bytes], max_tokens: int, priority: int) -> Generation:
        return self._call(EngineWork.generate, prompt, pictures, max_tokens, priority)

    def run_prompt(self, request: GenerateRequest) -> Generated:
        try:
            return self._process.call(EngineWork.run_prompt, request)
        except ChildLost as error:
            raise CommandError(f"{error}. Run the command again.", FAILED) from error
        except CallFailed as error:
            raise BadInput(str(error)) from error

    def _call(self, method: Callable[[EngineWork, *Arguments], T], *arguments: *Arguments) -> T:
        try:
            return self._process.call(method, *arguments)
        except CallFailed as error:
            raise ModelError(str(error)) from error
