"""The public face of the runtime: a model that any thread can ask."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from vlm_engine import hub, mlx_thread
from vlm_engine.diagnosis import prepare_host
from vlm_engine.errors import ModelError
from vlm_engine.generation import Generation

if TYPE_CHECKING:
    from PIL.Image import Image

    from metal.cpu.kernels import Kernels
    from vlm_engine.runtime.model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
MAX_PICTURE_SIDE = 8192

T = TypeVar("T")


class Engine:
    """A model, named by its hub id or folder. It loads on first use."""

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        self.model = model
        self._loaded: Model | None = None
        self._loading = threading.Lock()

    def load(self) -> None:
        """Downloads and loads the model now, if that has not happened yet."""
        self._model()

    @property
    def backend(self) -> str:
        """What runs the model: "mlx", or CPU kernels such as "avx2". Loads it to find out."""
        return self._model().backend.name

    def generate(self, prompt: str, images: Sequence[Image] = (), max_tokens: int = 128) -> Generation:
        """Answers one user message, greedily, through the model's chat template."""
        _check_request(images, max_tokens)
        model = self._model()
        abandoned = threading.Event()
        try:
            return self._call("run", lambda: model.generate(prompt, images, max_tokens, abandoned))
        finally:
            abandoned.set()  # After Ctrl-C, the process would otherwise wait for the whole answer.

    def _model(self) -> Model:
        with self._loading:
            if self._loaded is None:
                folder = hub.fetch(self.model)
                kernels = prepare_host()
                self._loaded = self._call("load", lambda: _load(self.model, folder, kernels))
            return self._loaded

    def _call(self, verb: str, work: Callable[[], T]) -> T:
        try:
            return mlx_thread.call(work)
        except ModelError:
            raise
        except Exception as error:  # MLX, mlx-vlm and transformers raise every kind.
            cause = (str(error) or type(error).__name__)[:300]  # Some list every tensor in the model.
            raise ModelError(f"Cannot {verb} model {self.model}: {cause}") from error


def _load(name: str, folder: Path, kernels: Kernels | None) -> Model:
    # These imports make many lasting objects, and scanning them for garbage is a fifth of the wait.
    collecting = gc.isenabled()
    gc.disable()
    try:
        from vlm_engine.runtime.loading import load_model

        return load_model(name, folder, kernels)
    finally:
        if collecting:
            gc.enable()


def _check_request(images: Sequence[Image], max_tokens: int) -> None:
    if max_tokens < 1:
        raise ModelError(f"max_tokens must be at least 1, not {max_tokens}")
    for image in images:
        if not all(1 <= side <= MAX_PICTURE_SIDE for side in image.size):
            raise ModelError(
                f"A picture is {image.width} x {image.height} pixels; "
                f"each side must be from 1 to {MAX_PICTURE_SIDE}"
            )
