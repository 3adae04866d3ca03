"""Embeds images and texts in one vector space with SigLIP2."""

import hashlib
import logging
import math
import os
import threading
import time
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

from common.files import atomic_write
from common.onnx import open_session
from vlm_engine import hub
from vlm_engine.errors import ModelError
from vlm_engine.graphs import siglip
from vlm_engine.graphs.builder import graph_version

log = logging.getLogger(__name__)

_LAZY_PARTS = ("_vision_encoder", "_tokenizer")

_MAX_VECTORS = 4096


class Embedder:
    """Embeds images and texts. It is thread-safe.

    Each part is downloaded, built and loaded when it is first needed. Vectors have unit length, so a dot
    product is a cosine. The odds that a text matches an image are `exp(logit_scale * cosine + logit_bias)`.
    """

    def __init__(self) -> None:
        self.model = siglip.MODEL
        self.failure: ModelError | None = None
        """The error of the last call, if that failed."""
        self._lock = threading.RLock()
        self._used_s = time.monotonic()

    @property
    def idle_s(self) -> float | None:
        """Seconds since it was last used, or None if nothing is loaded."""
        is_loaded = not vars(self).keys().isdisjoint(_LAZY_PARTS)
        return time.monotonic() - self._used_s if is_loaded else None

    def drop_caches(self) -> None:
        vars(self).pop("_tokenizer", None)

    def unload(self) -> None:
        """Frees its memory. Each part loads again when it is next needed."""
        with self._lock:
            for part in _LAZY_PARTS:
                vars(self).pop(part, None)

    def prepare(self, *, for_texts: bool) -> None:
        """Downloads and builds one encoder ahead of its first use. This can take minutes."""
        with self._recording_failure():
            (siglip.text_onnx if for_texts else siglip.vision_onnx)(self._folder)

    def embed_images(self, images: Sequence[Image.Image]) -> NDArray[np.float32]:
        """Returns [N, D]. Each image is resized to a square, as in training."""
        pixels = (_pixels(image) for image in images)
        with self._in_use():
            return _normalized([_run(self._vision_encoder, each) for each in pixels])

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Returns [N, D]. Only about the first fifty words of a text count."""
        _require_sequence(texts)
        with self._in_use():
            # Texts are rare and this encoder opens quickly, so it is not kept. That saves 330 MB.
            encoder = open_session(siglip.text_onnx(self._folder))
            return _normalized([_run(encoder, self._token_rows(text)) for text in texts])

    def embed_fixed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Like `embed_texts`, but caches the vectors on disk. For texts that are the same on every run."""
        _require_sequence(texts)
        with self._in_use():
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
        """The scale itself. The checkpoint stores its logarithm."""
        return math.exp(self._scalar("logit_scale"))

    @cached_property
    def logit_bias(self) -> float:
        return self._scalar("logit_bias")

    @cached_property
    def _folder(self) -> Path:
        return hub.fetch(self.model)

    @cached_property
    def _vision_encoder(self) -> Any:
        return open_session(siglip.vision_onnx(self._folder))

    @cached_property
    def _tokenizer(self) -> SentencePieceProcessor:
        # tokenizer.json gives the same tokens, but takes a second and hundreds of megabytes to load.
        return SentencePieceProcessor(model_proto=(self._folder / "tokenizer.model").read_bytes())

    def _token_rows(self, text: str) -> NDArray[np.float32]:
        # The model was trained on lower case. Command-line arguments can hold lone surrogates.
        tokens = self._tokenizer.encode(text.lower().encode(errors="replace").decode())
        ids = [*tokens[: siglip.TEXT_TOKENS - 1], self._tokenizer.eos_id()]
        ids += [self._tokenizer.pad_id()] * (siglip.TEXT_TOKENS - len(ids))
        with safe_open(self._folder / "model.safetensors", "numpy") as tensors:
            table = tensors.get_slice(siglip.TOKEN_TABLE)  # Memory-mapped: only these rows are read.
            return np.concatenate([table[row : row + 1] for row in ids], dtype=np.float32)

    def _scalar(self, name: str) -> float:
        with self._in_use(), safe_open(self._folder / "model.safetensors", "numpy") as tensors:
            return float(tensors.get_tensor(name).item())

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock, self._recording_failure():
            yield
            self._used_s = time.monotonic()

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.failure = type(error)(str(error))  # A copy, which keeps no traceback alive.
            raise
        except Exception as error:  # onnxruntime and safetensors raise errors with no narrower base.
            message = (
                f"Model {self.model} failed: {error}. It may be damaged. {hub.repair_advice(self.model)}"
            )
            self.failure = ModelError(message)
            raise ModelError(message) from error
        self.failure = None


def _require_sequence(texts: Sequence[str]) -> None:
    if isinstance(texts, str):
        raise TypeError("Expected a sequence of texts, not one string")


def _pixels(image: Image.Image) -> NDArray[np.float32]:
    square = image.convert("RGB").resize((siglip.IMAGE_SIDE, siglip.IMAGE_SIDE), Image.Resampling.BILINEAR)
    return np.asarray(square, np.float32).transpose(2, 0, 1) / np.float32(127.5) - np.float32(1)


def _run(encoder: Any, sample: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(encoder.run(None, {"input": sample[None]})[0], np.float32)


def _normalized(vectors: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    rows = np.array(vectors, np.float32).reshape(len(vectors), siglip.WIDTH)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


class VectorCache:
    """Stores texts' vectors on disk, one small file each. When it is full, the oldest half is deleted."""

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
            with atomic_write(self._path(text), sync=False) as draft:
                draft.write_bytes(_with_checksum(vector.tobytes()))
            files = list(filter(Path.is_file, self._folder.iterdir()))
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
