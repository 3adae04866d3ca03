"""Finds the English sentence that is nearest in meaning to one in any of about 50 languages, with MiniLM."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from sentencepiece import SentencePieceProcessor

from vlm_engine import hub, scheduler
from vlm_engine.errors import as_model_error

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_LAYERS, _HEADS = 12, 12
_EPSILON = 1e-12
_MAX_TOKENS = 128
_START, _END, _UNKNOWN = 0, 2, 3
_PASSES = 2
"""The best words for one slot depend on those in the others, so each slot is chosen twice."""

Floats = NDArray[np.float32]
Slot = Sequence[Mapping[str, str]]
"""The options for one part of a sentence. Each gives the words for some fields of a pattern."""
NearSentence = tuple[str, float]
"""A sentence, and the cosine between it and the one that was given."""


class SentenceEncoder:
    """A BERT encoder with mean pooling.

    It holds only its tokenizer. Weights are read from the mapped checkpoint as they are used, and of the
    token table, which is four fifths of the model, only the rows of the given words are read.
    """

    def __init__(self, folder: Path) -> None:
        self._tokenizer = SentencePieceProcessor(
            model_proto=(folder / "sentencepiece.bpe.model").read_bytes()
        )
        self._checkpoint = folder / "model.safetensors"

    def embed(self, texts: Sequence[str]) -> Floats:
        """Returns [N, D], in rows of unit length."""
        tokens = [self._tokenize(text) for text in texts]
        length = max(map(len, tokens))
        is_token = np.arange(length) < np.array([len(each) for each in tokens])[:, None]
        ids = np.array([each + [_END] * (length - len(each)) for each in tokens])
        x = self._embed_tokens(ids)
        for layer in range(_LAYERS):
            x = self._layer(x, is_token, f"encoder.layer.{layer}")
        sums = (x * is_token[..., None]).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)

    def _tokenize(self, text: str) -> list[int]:
        # Command-line arguments can hold lone surrogates.
        pieces = self._tokenizer.encode(text.encode(errors="replace").decode())[: _MAX_TOKENS - 2]
        # The model's vocabulary has one more special token at its start than SentencePiece's.
        return [_START, *(piece + 1 if piece else _UNKNOWN for piece in pieces), _END]

    def _embed_tokens(self, ids: NDArray[np.int64]) -> Floats:
        distinct, places = np.unique(ids, return_inverse=True)
        with safe_open(self._checkpoint, "numpy") as tensors:
            table = tensors.get_slice("embeddings.word_embeddings.weight")
            x = np.concatenate([table[row : row + 1] for row in distinct.tolist()])[places]
            x += tensors.get_tensor("embeddings.position_embeddings.weight")[: ids.shape[1]]
            x += tensors.get_tensor("embeddings.token_type_embeddings.weight")[0]
        return self._norm(x, "embeddings.LayerNorm")

    def _layer(self, x: Floats, is_token: NDArray[np.bool_], name: str) -> Floats:
        from scipy.special import erf, softmax  # Slow to import.

        B, L, D = x.shape
        queries, keys, values = (
            self._linear(x, f"{name}.attention.self.{part}").reshape(B, L, _HEADS, -1).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        scores = queries @ keys.swapaxes(2, 3) / math.sqrt(D // _HEADS)
        weights = softmax(np.where(is_token[:, None, None], scores, -np.inf), axis=-1)
        mixed = (weights @ values).swapaxes(1, 2).reshape(B, L, D)
        x = x + self._linear(mixed, f"{name}.attention.output.dense")
        x = self._norm(x, f"{name}.attention.output.LayerNorm")
        hidden = self._linear(x, f"{name}.intermediate.dense")
        hidden *= (1 + erf(hidden / math.sqrt(2))) / 2
        return self._norm(x + self._linear(hidden, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    def _linear(self, x: Floats, name: str) -> Floats:
        weight, bias = self._weight_and_bias(name)
        return (x.reshape(-1, x.shape[-1]) @ weight.T + bias).reshape(*x.shape[:-1], -1)

    def _norm(self, x: Floats, name: str) -> Floats:
        weight, bias = self._weight_and_bias(name)
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + _EPSILON)
        return np.asarray(scaled * weight + bias, np.float32)

    def _weight_and_bias(self, name: str) -> tuple[Floats, Floats]:
        # Opened each time, because every page that was read stays resident until the mapping closes.
        with safe_open(self._checkpoint, "numpy") as tensors:
            return tensors.get_tensor(f"{name}.weight"), tensors.get_tensor(f"{name}.bias")


def find_nearest(
    text: str, patterns: Sequence[str], slots: Sequence[Slot], priority: int
) -> list[NearSentence]:
    """Fills the patterns' fields with the options that come nearest to `text`, and returns the nearest first.

    The search starts from the first pattern and each slot's first option. Nothing stays loaded afterwards.
    """
    folder = hub.fetch(MODEL)  # On the caller's thread, so that a download blocks no other request.

    def steps() -> scheduler.Steps[list[NearSentence]]:
        with as_model_error("run", MODEL, hub.repair_advice(MODEL)):
            return (yield from _search(SentenceEncoder(folder), text, patterns, slots))

    return scheduler.submit(steps(), priority).result()


def _search(
    encoder: SentenceEncoder, text: str, patterns: Sequence[str], slots: Sequence[Slot]
) -> scheduler.Steps[list[NearSentence]]:
    """Chooses one slot at a time, so the cost is the sum of the slots' sizes and not their product."""
    [target] = encoder.embed([text])
    similarity: dict[str, float] = {}

    def nearest(sentences: list[str]) -> int:
        if new := [each for each in dict.fromkeys(sentences) if each not in similarity]:
            similarity.update(zip(new, (encoder.embed(new) @ target).tolist(), strict=True))
        return int(np.argmax([similarity[each] for each in sentences]))

    pattern, fields = patterns[0], {name: words for slot in slots for name, words in slot[0].items()}
    for _ in range(_PASSES):
        for slot in slots:
            yield  # A more urgent request may run here.
            fields |= slot[nearest([pattern.format_map({**fields, **option}) for option in slot])]
        filled = [each.format_map(fields) for each in patterns]
        pattern = patterns[nearest(filled)]
    return sorted(((each, similarity[each]) for each in filled), key=lambda each: -each[1])
