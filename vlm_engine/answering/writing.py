"""Writes answers, a token to a step: greedily, within a schema, or several in one batch."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from vlm_engine.answering.meter import Meter
from vlm_engine.answering.reading import Read
from vlm_engine.answering.schemas import Constraint
from vlm_engine.answering.transcript import Transcript
from vlm_engine.experts.use import ExpertUse
from vlm_engine.generation import Finish, Generation
from vlm_engine.runtime.model import Model
from vlm_engine.scheduler import Steps


class Answer:
    """One answer, as it is written."""

    def __init__(
        self, model: Model, transcript: Transcript, meter: Meter, prompt_tokens: int, max_tokens: int
    ) -> None:
        self._ends_answer, self._transcript, self._meter = model.prompter.ends_answer, transcript, meter
        self._prompt_tokens = prompt_tokens
        self.room = min(max_tokens, (model.context_tokens or prompt_tokens + max_tokens) - prompt_tokens)
        self.finish: Finish | None = None
        self._times_s: list[float] = []
        self._prompt_experts: ExpertUse | None = None

    def take(self, token: int) -> bool:
        """Returns whether it wants another."""
        if not self._times_s:
            self._prompt_experts = self._meter.experts()
        self._times_s.append(self._meter.seconds())
        if self._ends_answer(token):
            self.finish = "stop"
        else:
            self._transcript.add(token)
            self.finish = "length" if len(self._transcript.tokens) >= self.room else None
        return self.finish is None

    def result(self, encoded_s: float, cached_tokens: int, kv_bytes: int) -> Generation:
        first_s, *later_s = self._times_s
        before, after = self._prompt_experts, self._meter.experts()
        return Generation(
            text=self._transcript.finish(),
            tokens=self._transcript.tokens,
            prompt_tokens=self._prompt_tokens,
            prefill_tps=(self._prompt_tokens - cached_tokens) / (first_s - encoded_s),
            decode_tps=len(later_s) / (later_s[-1] - first_s) if later_s else 0.0,
            total_s=self._meter.seconds(),
            kv_bytes=kv_bytes,
            cached_tokens=cached_tokens,
            finish=self.finish or "length",
            experts=after - before if after and before else None,
            prompt_experts=before,
            first_token_s=first_s,
        )


def write_from(tokens: Iterator[int], answer: Answer) -> Steps[None]:
    for token in tokens:
        if not answer.take(token):
            return
        yield


def write_greedily(model: Model, read: Read, answer: Answer) -> Steps[None]:
    if answer.take(first := int(read.logits.argmax())):
        yield
        with closing(model.backend.greedy(read.context, first)) as tokens:
            yield from write_from(tokens, answer)


def write_within(constraint: Constraint, model: Model, read: Read, answer: Answer) -> Steps[None]:
    batch, logits = model.backend.batch([read.context]), read.logits
    while answer.take(token := constraint.pick(logits)) and not constraint.is_complete:
        yield
        [logits] = batch.advance([[token]])
    batch.close()
    if constraint.is_complete:
        answer.finish = "stop"


def write_together(model: Model, reads: Sequence[Read], answers: Sequence[Answer]) -> Steps[list[int]]:
    """Returns the bytes of each one's context. The batch is made anew whenever an answer ends."""
    contexts = [read.context for read in reads]
    tokens = [int(read.logits.argmax()) for read in reads]
    going = [row for row, answer in enumerate(answers) if answer.take(tokens[row])]
    while going:
        batch, rows = model.backend.batch([contexts[row] for row in going]), going
        while len(going) == len(rows):
            yield
            for row, logits in zip(rows, batch.advance([[tokens[row]] for row in rows]), strict=True):
                tokens[row] = int(logits.argmax())
            going = [row for row in rows if answers[row].take(tokens[row])]
        for row, context in zip(rows, batch.close(), strict=True):
            contexts[row] = context
    return [context.nbytes for context in contexts]
