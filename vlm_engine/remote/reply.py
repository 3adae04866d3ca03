"""Gathers an answer from its pieces, and times them."""

import json
import re
import time
from dataclasses import replace

from pydantic import ValidationError

from vlm_engine.answering.thinking import without_thoughts
from vlm_engine.chat import Chat
from vlm_engine.generation import Generation, TokenScore, ToolCall
from vlm_engine.remote.chunks import Alternative, Call, Chunk, Delta, Details, Usage
from vlm_engine.remote.failures import Failure, Passing, read_error

NONSENSE = "its answer is not a chat completion"


class Reply:
    def __init__(self) -> None:
        self.finish: str | None = None
        self.num_pieces = 0
        self._texts: list[str] = []
        self._scores: list[TokenScore] = []
        self._calls: list[tuple[int | None, ToolCall]] = []
        self._usage = Usage()
        self._has_streamed_thoughts = False
        self._began_s = self._first_s = self._last_s = time.perf_counter()

    def add(self, data: bytes) -> None:
        try:
            chunk = Chunk.model_validate_json(data)
        except ValidationError:
            raise Failure(NONSENSE) from None
        if chunk.error:
            raise Passing(f"it failed while answering: {read_error(chunk.error)[0]}")
        self._usage = chunk.usage or self._usage
        if chunk.choices:
            self._take(chunk.choices[0])

    @property
    def has_thought(self) -> bool:
        written = "".join(self._texts).strip()
        return self._has_streamed_thoughts or self._thought_tokens > 0 or without_thoughts(written) != written

    def generation(self, chat: Chat) -> Generation:
        usage, text = self._usage, without_thoughts("".join(self._texts))
        cut_at = min((text.index(stop) for stop in chat.stop if stop and stop in text), default=None)
        prompt, written = usage.prompt_tokens or 0, usage.completion_tokens or self.num_pieces
        cached = min((usage.prompt_tokens_details or Details()).cached_tokens or 0, prompt)
        seen = written - (0 if self._has_streamed_thoughts else self._thought_tokens)
        first_s, writing_s = self._first_s - self._began_s, self._last_s - self._first_s
        calls = (
            replace(call, arguments=call.arguments or "{}") for _, call in self._calls[: chat.most_calls]
        )
        return Generation(
            text=text[:cut_at],
            tokens=[],
            prompt_tokens=prompt,
            prefill_tps=(prompt - cached) / first_s if first_s else 0,
            decode_tps=max(seen - 1, 0) / writing_s if self.num_pieces > 1 and writing_s else 0,
            total_s=self._last_s - self._began_s,
            kv_bytes=0,
            cached_tokens=cached,
            finish="length" if self.finish == "length" and cut_at is None else "stop",
            first_token_s=first_s,
            tool_calls=tuple(calls),
            scores=tuple(self._scores),
            unlisted_tokens=written,
        )

    @property
    def _thought_tokens(self) -> int:
        return (self._usage.completion_tokens_details or Details()).reasoning_tokens or 0

    def _take(self, choice: Alternative) -> None:
        delta, now_s = choice.delta or Delta(), time.perf_counter()
        if delta.refusal or choice.finish_reason == "content_filter":
            raise Failure("it declined to answer")
        is_thought = bool(delta.reasoning_content or delta.reasoning)
        is_piece = bool(delta.content or delta.tool_calls or is_thought)
        if is_piece or choice.finish_reason:
            self._first_s, self._last_s = self._first_s if self.num_pieces else now_s, now_s
        self.num_pieces += is_piece
        self._has_streamed_thoughts |= is_thought
        self.finish = choice.finish_reason or self.finish
        self._texts.append(delta.content or "")
        if choice.logprobs and (delta.content or not is_thought):
            self._scores += [score.read() for score in choice.logprobs.content or ()]
        for call in delta.tool_calls or ():
            self._take_call(call)

    def _take_call(self, piece: Call) -> None:
        """Some servers give every call the same index, or none, so a new id also starts a new call."""
        arguments = piece.function.arguments
        more = json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""
        for at, (index, call) in reversed(list(enumerate(self._calls))):
            if index == piece.index and (piece.id == call.id if piece.id else not piece.function.name):
                name = call.name or piece.function.name or ""
                self._calls[at] = index, ToolCall(name, call.arguments + more, call.id)
                return
        if len(self._calls) >= 128:
            raise Failure("it calls tools without end")
        self._calls.append((piece.index, ToolCall(piece.function.name or "", more, piece.id or "")))


def json_in(text: str) -> str | None:
    """A model that is only asked for JSON often puts it in a fence, or after a few words."""
    opening = re.search(r"[{\[]", text)
    for start in (0, opening.start() if opening else 0):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        if text[start] in "{[" or end == len(text):
            return text[start:end]
    return None
