"""Embeds images and texts in one vector space with SigLIP2."""

import hashlib
import logging
import math
import os
import threading
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors import safe_open
from sentencepiece import SentencePieceProcessor

from common.onnx import open_session
from vlm_engine import hub
from vlm_engine.errors import ModelError
from vlm_engine.graphs import siglip
from vlm_engine.graphs.builder import graph_version

log = logging.getLogger(__name__)

_PARTS = ("_vision_tower", "_tokenizer")

_MAX_VECTORS = 4096

# MERGED
# Pictures and texts as vectors in one space (SigLIP2), so that either can find the other.


class Embedder:
    """Each part is downloaded, built and loaded when it is first needed. Safe to call from any thread.

    Vectors have unit length, so a dot product is a cosine. The model's odds that a text fits a picture
    are `exp(logit_scale * cosine + logit_bias)`.
    """

    def __init__(self) -> None:
        self.model = siglip.MODEL
        self.failure: ModelError | None = None
        """Why its last use failed, if it did."""
        self._lock = threading.RLock()
        self._used_s = time.monotonic()

    @property
    def idle_s(self) -> float | None:
        """The time since it was last used; None while it holds nothing."""
        is_loaded = not vars(self).keys().isdisjoint(_PARTS)
        return time.monotonic() - self._used_s if is_loaded else None

    def drop_caches(self) -> None:
        vars(self).pop("_tokenizer", None)

    def unload(self) -> None:
        """Each part loads again when it is next needed."""
        with self._lock:
            for part in _PARTS:
                vars(self).pop(part, None)

    def prepare(self, *, for_texts: bool) -> None:
        """Does the downloading and building that a first use would, which can take minutes."""
        with self._explaining():
            (siglip.text_onnx if for_texts else siglip.vision_onnx)(self._folder)

    def embed_images(self, images: Sequence[Image.Image]) -> NDArray[np.float32]:
        """[N, D]. Each picture is squeezed to a square, as in training."""
        pixels = (_pixels(image) for image in images)
        with self._running():
            return _unit_rows([_run(self._vision_tower, each) for each in pixels])

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """[N, D]. Only about the first fifty words of a text count."""
        _refuse_bare_string(texts)
        with self._running():
            # Texts are rare and mapping the tower is quick, so it is not kept: that saves 330 MB.
            tower = open_session(siglip.text_onnx(self._folder))
            return _unit_rows([_run(tower, self._token_rows(text)) for text in texts])

    def embed_fixed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """As `embed_texts`, for texts that are the same on every run: these are remembered on disk."""
        _refuse_bare_string(texts)
        with self._running():
            cache = VectorCache(
                hub.cache_folder() / "siglip2-texts", graph_version(self._folder), siglip.WIDTH
            )
            vectors = {text: cache.get(text) for text in texts}
            if missing := [text for text, vector in vectors.items() if vector is None]:
                for text, vector in zip(missing, self.embed_texts(missing), strict=True):
                    cache.put(text, vector)
                    vectors[text] = vector
            return np.array([vectors[text] for text in texts], np.float32).reshape(-1, siglip.WIDTH)

    @cached_property
    def logit_scale(self) -> float:
        """The factor itself; the checkpoint stores its logarithm."""
        return math.exp(self._scalar("logit_scale"))

    @cached_property
    def logit_bias(self) -> float:
        return self._scalar("logit_bias")

    @cached_property
    def _folder(self) -> Path:
        return hub.fetch(self.model)

    @cached_property
    def _vision_tower(self) -> Any:
        return open_session(siglip.vision_onnx(self._folder))

    @cached_property
    def _tokenizer(self) -> SentencePieceProcessor:
        # tokenizer.json gives the same tokens, but takes a second and hundreds of megabytes to load.
        return SentencePieceProcessor(model_proto=(self._folder / "tokenizer.model").read_bytes())

    def _token_rows(self, text: str) -> NDArray[np.float32]:
        # The model saw only lower case. A command line can deliver lone surrogates, which are not text.
        words = self._tokenizer.encode(text.lower().encode(errors="replace").decode())
        ids = [*words[: siglip.TEXT_TOKENS - 1], self._tokenizer.eos_id()]
        ids += [self._tokenizer.pad_id()] * (siglip.TEXT_TOKENS - len(ids))
        with safe_open(self._folder / "model.safetensors", "numpy") as tensors:
            table = tensors.get_slice(siglip.TOKEN_TABLE)  # Memory-mapped: only these rows are read.
            return np.concatenate([table[row : row + 1] for row in ids], dtype=np.float32)

    def _scalar(self, name: str) -> float:
        with self._running(), safe_open(self._folder / "model.safetensors", "numpy") as tensors:
            return float(tensors.get_tensor(name).item())

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, self._explaining():
            yield
            self._used_s = time.monotonic()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.failure = type(error)(str(error))  # A copy, which holds no frames.
            raise
        except Exception as error:  # onnxruntime and safetensors raise errors with no narrower base.
            message = (
                f"Model {self.model} failed: {error}. It may be damaged. {hub.repair_advice(self.model)}"
            )
            self.failure = ModelError(message)
            raise ModelError(message) from error
        self.failure = None


def _refuse_bare_string(texts: Sequence[str]) -> None:
    if isinstance(texts, str):
        raise TypeError("Expected a sequence of texts, not one string")


def _pixels(image: Image.Image) -> NDArray[np.float32]:
    square = image.convert("RGB").resize((siglip.IMAGE_SIDE, siglip.IMAGE_SIDE), Image.Resampling.BILINEAR)
    return np.asarray(square, np.float32).transpose(2, 0, 1) / np.float32(127.5) - np.float32(1)


def _run(tower: Any, one: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(tower.run(None, {"input": one[None]})[0], np.float32)


def _unit_rows(vectors: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    rows = np.array(vectors, np.float32).reshape(len(vectors), siglip.WIDTH)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


# MERGED
# Remembers on disk what a graph gave for a text.


class VectorCache:
    """One small file for each text. Past the bound, the oldest go, and those of older versions with them."""

    def __init__(self, folder: Path, version: str, width: int) -> None:
        self._folder, self._version, self._width = folder, version, width

    def get(self, text: str) -> NDArray[np.float32] | None:
        try:
            stored = self._path(text).read_bytes()
        except OSError as error:
            log.debug("No stored vector: %s", error)
            return None
        vector = stored[: self._width * np.float32().nbytes]
        return np.frombuffer(vector, np.float32) if vector and stored == _with_checksum(vector) else None

    def put(self, text: str, vector: NDArray[np.float32]) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / f"{uuid.uuid4().hex}.draft"
            draft.write_bytes(_with_checksum(vector.tobytes()))
            draft.replace(self._path(text))
            files = list(self._folder.iterdir())
            if len(files) > _MAX_VECTORS:
                for file in sorted(files, key=os.path.getmtime)[: len(files) // 2]:
                    file.unlink(missing_ok=True)
        except OSError as error:
            log.warning(
                "Cannot keep a text's vector in %s, so it will be computed again: %s", self._folder, error
            )

    def _path(self, text: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._version} {text!a}".encode()).hexdigest()


def _with_checksum(data: bytes) -> bytes:
    return data + b"%08x" % zlib.crc32(data)
