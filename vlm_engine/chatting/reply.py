"""One chat's next turn, a token at a time: words up to a stop string, JSON, or calls to tools."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from llguidance import LLTokenizer

from vlm_engine.answering.meter import Meter
from vlm_engine.answering.schemas import Constraint
from vlm_engine.answering.transcript import OnText, Speller, Transcript
from vlm_engine.answering.writing import Answer
from vlm_engine.chatting import tools
from vlm_engine.chatting.sampling import Sampler, score
from vlm_engine.chatting.script import Script
from vlm_engine.chatting.stops import Stopper
from vlm_engine.generation import Generation, TokenScore, ToolCall
from vlm_engine.runtime.backend import Logits
from vlm_engine.runtime.model import Model

_BETWEEN_CALLS = tools.CLOSER + tools.OPENER
_MOST_TOKENS_BETWEEN = 24


@dataclass(frozen=True)
class Kit:
    """What all of a model's replies share."""

    model: Model
    speller: Speller
    vocabulary: Callable[[], LLTokenizer]


@dataclass(frozen=True)
class Listener:
    on_text: OnText
    scores: list[TokenScore]


class Reply:
    """Words are left free. Once the model has opened a call, it is held to a valid one."""

    def __init__(
        self, kit: Kit, script: Script, prompt_tokens: int, meter: Meter, listener: Listener
    ) -> None:
        self._kit, self._script, self._chat, self._listener = kit, script, script.chat, listener
        self._sample, self._text = Sampler(self._chat.sampling), ""
        self._stopper = Stopper(self._chat.stop)
        self._watcher = Stopper([tools.OPENER] * (bool(self._chat.tools) and not script.grammar))
        is_raw = bool(
            script.grammar or script.message.lead
        )  # What goes on from a lead keeps its first space.
        self._transcript = Transcript(kit.speller, self._hear, is_data=is_raw, trims=False)
        self.answer = Answer(kit.model, self._transcript, meter, prompt_tokens, self._chat.max_tokens)
        self._constraint = Constraint(kit.vocabulary(), script.grammar) if script.grammar else None
        self._calls: list[ToolCall] = []
        self._forced: list[int] = []
        self._since: int | None = None
        """Where the present call, or the pause after one, began among the tokens. None before any."""
        if self._chat.must_call:
            self._open_call()

    def take(self, logits: Logits) -> int | None:
        """The token for the model to read next, or None at the end."""
        token, count = self._pick(logits), len(self._transcript.tokens)
        self.answer.take(token)
        if len(self._transcript.tokens) > count:
            if (num_rivals := self._chat.top_logprobs) is not None:
                self._listener.scores.append(score(logits, token, num_rivals, self._bytes_of))
            if self._is_whole():
                self.answer.finish = "stop"
        return None if self.answer.finish else token

    def result(self, encoded_s: float, cached_tokens: int, kv_bytes: int) -> Generation:
        written = self.answer.result(encoded_s, cached_tokens, kv_bytes)
        self._tell(self._stopper.add(self._watcher.finish()) + self._stopper.finish())
        scores = tuple(self._listener.scores)
        return replace(written, text=self._text, tool_calls=tuple(self._calls), scores=scores)

    def _pick(self, logits: Logits) -> int:
        if self._chat.tools and self._script.grammar and self._since is None and not self._transcript.tokens:
            # JSON cannot begin as a call does, so the likeliest first token decides between them.
            start = self._kit.speller.spell([int(logits.argmax())]).strip()
            if start and tools.OPENER.startswith(start):
                self._forced = self._kit.model.prompter.tokenizer.encode(
                    tools.OPENER, add_special_tokens=False
                )
                self._open_call(len(self._forced))
        if self._forced:
            return self._forced.pop(0)
        return self._constraint.pick(logits, self._sample) if self._constraint else self._sample(logits)

    def _is_whole(self) -> bool:
        is_complete, tokens = self._constraint and self._constraint.is_complete, self._transcript.tokens
        if self._since is None:
            if self._watcher.found and not self._stopper.found:
                self._open_call()
            return bool(self._stopper.found or is_complete)
        if is_complete:
            self._calls.append(tools.read_call(self._kit.speller.spell(tokens[self._since :])))
            self._constraint, self._since = None, len(tokens)
            return len(self._calls) >= self._chat.most_calls
        if self._constraint:
            return False
        pause = "".join(self._kit.speller.spell(tokens[self._since :]).split())
        if pause.startswith(_BETWEEN_CALLS):
            self._open_call()
            return False
        return not _BETWEEN_CALLS.startswith(pause) or len(tokens) - self._since > _MOST_TOKENS_BETWEEN

    def _open_call(self, tokens_ahead: int = 0) -> None:
        assert self._script.call_grammar
        self._constraint = Constraint(self._kit.vocabulary(), self._script.call_grammar)
        self._since = len(self._transcript.tokens) + tokens_ahead

    def _hear(self, piece: str) -> None:
        if self._since is None:
            self._tell(self._stopper.add(self._watcher.add(piece)))

    def _tell(self, piece: str) -> None:
        if piece:
            self._text += piece
            self._listener.on_text(piece)

    def _bytes_of(self, token: int) -> bytes:
        vocabulary = self._kit.vocabulary()
        return vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""
