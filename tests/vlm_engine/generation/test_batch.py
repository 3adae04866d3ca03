"""The decode loop: continuous batching, priorities, cancellation and speculation."""

import json
import threading
from contextlib import contextmanager

import pytest

from tests.vlm_engine.generation.test_chat import png, user_chat
from vlm_engine import Cancelled, Chat, Engine, ModelError, Options, Sampling, Turn, scheduler
from vlm_engine.backends.cpu.backend import _CpuBatch
from vlm_engine.backends.mlx import backend as mlx_backend
from vlm_engine.backends.mlx import generic
from vlm_engine.backends.mlx.generic import InterleavedRun, MlxDrafter
from vlm_engine.backends.prompts import PromptEncoder
from vlm_engine.generation import runner
from vlm_engine.generation.batch import BatchScheduler
from vlm_engine.generation.sequence import OutputProcessor, Sequence

pytestmark = pytest.mark.usefixtures("looks_ahead_as_on_gpu")


@pytest.fixture
def engine(checkpoint):
    return Engine(checkpoint("smolvlm"))


@pytest.fixture
def batch_sizes(monkeypatch):
    return record_batch_sizes(monkeypatch)


def record_batch_sizes(monkeypatch):
    """Returns a list that gets the number of sequences in each decode step."""
    sizes, decode = [], BatchScheduler._decode_next_tokens

    def recording(batch, active):
        sizes.append(len(active))
        decode(batch, active)

    monkeypatch.setattr(BatchScheduler, "_decode_next_tokens", recording)
    return sizes


def after_steps(monkeypatch, count, action):
    """Calls `action` after that many decode steps. Returns a list that gets its result."""
    results, steps, decode = [], [], BatchScheduler._decode_next_tokens

    def counting(batch, active):
        decode(batch, active)
        steps.append(len(active))
        if len(steps) == count:
            results.append(action())

    monkeypatch.setattr(BatchScheduler, "_decode_next_tokens", counting)
    return results


@contextmanager
def paused(engine):
    """Blocks the scheduler, so that the requests made inside the block all start together."""
    engine.load()
    gate = threading.Event()
    scheduler.submit((gate.wait() and None for _ in range(1)), -1)
    try:
        yield
    finally:
        gate.set()


@pytest.mark.parametrize(
    ("family", "kernels", "kv"),
    [
        ("smolvlm", "auto", "off"),
        ("smolvlm", "off", "k8v8"),
        ("qwen3_5", "off", "off"),
        ("gemma4", "off", "off"),
        ("granitemoe", "auto", "off"),
    ],
)
def test_chats_that_join_and_leave_a_batch_give_the_same_tokens_as_alone(
    checkpoint, monkeypatch, never_ends, batch_sizes, images, family, kernels, kv
):
    model = checkpoint(family)
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    engine = Engine(model, Options(kv=kv, prefix_cache_bytes=0))
    shown = (png(images[0]),) if engine.takes_pictures else ()
    turns = (Turn("user", "Who?", shown), Turn("assistant", "A cat."), Turn("user", "And here?", shown))
    chats = [Chat(turns, 14), user_chat("a", 4), user_chat("The gate " * 5, 9, sampling=Sampling(1, seed=3))]
    alone = [engine.chat(each).tokens for each in chats]
    assert set(batch_sizes) == {1}
    with paused(engine):
        streams = [engine.stream_chat(each) for each in chats]
    assert [each.result().tokens for each in streams] == alone
    assert {2, 3} <= set(batch_sizes)
    assert alone[1] == engine.generate("a", (), 4).tokens


@pytest.mark.parametrize(("family", "kernels"), [("smolvlm", "auto"), ("qwen3_5", "off")])
def test_every_kind_of_request_joins_a_greedy_answer_that_has_started(
    checkpoint, monkeypatch, never_ends, batch_sizes, images, family, kernels
):
    """On MLX, the first answer is a token ahead when the others arrive."""
    model = checkpoint(family)
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    engine, schema = Engine(model, Options(prefix_cache_bytes=0)), {"enum": ["courier", "neighbour"]}

    def others():
        return [engine.stream_chat(user_chat("a", 6)), engine.stream("Who?", (), 20, schema=schema)]

    alone = [engine.generate("Who?", images[:1], 24).tokens]
    alone += [engine.chat(user_chat("a", 6)).tokens, engine.generate("Who?", (), 20, schema=schema).tokens]
    assert set(batch_sizes) == {1}
    batch_sizes.clear()
    started = after_steps(monkeypatch, 3, others)
    first = engine.generate("Who?", images[:1], 24)
    assert [first.tokens, *(each.result().tokens for each in started[0])] == alone
    assert (batch_sizes[:3], max(batch_sizes), batch_sizes[-1]) == ([1, 1, 1], 3, 1)


def test_a_chat_joins_the_answers_of_generate_each(engine, never_ends, batch_sizes, monkeypatch):
    alone = [engine.generate(each, (), 10).tokens for each in ("Who?", "Why?", "a")]
    started = after_steps(monkeypatch, 1, lambda: engine.stream_chat(user_chat("a", 10)))
    together = [*engine.generate_each(["Who?", "Why?"], (), 10), started[0].result()]
    assert ([each.tokens for each in together], max(batch_sizes)) == (alone, 3)


def test_a_shared_step_counts_for_every_request_in_it(checkpoint, never_ends):
    engine = Engine(checkpoint("granitemoe", bits=4), Options(expert_cache_bytes=10**9))
    with paused(engine):
        streams = [engine.stream_chat(user_chat(text, 6)) for text in ("a", "b")]
    for result in [each.result() for each in streams]:
        assert result.prompt_experts.tokens == result.prompt_tokens
        assert 5 < result.experts.tokens <= 2 * 5  # Its five steps, with the other's token in most.
        assert 0 < result.first_token_s < result.total_s


def test_other_work_of_the_same_priority_does_not_run_between_tokens(engine, never_ends, batch_sizes):
    steps_before = []
    with paused(engine):
        first = engine.stream("a", (), 10)
        other = scheduler.submit((steps_before.append(len(batch_sizes)) for _ in range(1)), 0)
        second = engine.stream("b", (), 10)
    for each in (first, other, second):
        each.result()
    assert (steps_before[0] >= 9, max(batch_sizes)) == (True, 2)


def test_a_sequence_that_fails_or_is_cancelled_inside_a_step_affects_no_other(
    engine, never_ends, monkeypatch
):
    alone, choose, advance = engine.chat(user_chat("a", 20)).tokens, OutputProcessor.choose, _CpuBatch.advance

    def failing(output, logits):
        if output.request.max_tokens == 99 and len(output.tokens) == 3:
            raise ModelError("broken")
        return choose(output, logits)

    def preemptible(batch, tokens):
        if scheduler._in_step[-1] is cancelled._job:
            cancelled.cancel()
        scheduler.preemption_point()  # As streamed experts do.
        return advance(batch, tokens)

    monkeypatch.setattr(OutputProcessor, "choose", failing)
    monkeypatch.setattr(_CpuBatch, "advance", preemptible)
    with paused(engine):
        failed, cancelled, kept = (engine.stream_chat(user_chat("a", limit)) for limit in (99, 98, 20))
    assert kept.result().tokens == alone
    for stream, cause in ((failed, "broken"), (cancelled, "cancelled")):
        with pytest.raises(ModelError, match=cause):
            stream.result()


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("num_others", [0, 1])
def test_a_sequence_whose_numbers_overflow_fails_alone(engine, never_ends, monkeypatch, kernels, num_others):
    monkeypatch.setenv("GATEPOST_KERNELS", kernels)
    alone, start = engine.generate("b", (), 8).tokens, Sequence.start

    def overflowing(sequence, prefill):
        if sequence.max_tokens == 99 and kernels == "off":
            prefill.cache.layers[0].values *= float("nan")
        elif sequence.max_tokens == 99:
            prefill.cache._pages[-1].entries[:] = float("nan")
        start(sequence, prefill)

    monkeypatch.setattr(Sequence, "start", overflowing)
    with paused(engine):
        others = [engine.stream("b", (), 8) for _ in range(num_others)]
        failed = engine.stream_chat(user_chat("a", 99))
    assert [each.result().tokens for each in others] == [alone] * num_others
    with pytest.raises(ModelError, match="not a number"):
        failed.result()


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_no_step_is_run_after_the_last_token(engine, never_ends, monkeypatch, is_on_gpu):
    """Only a GPU starts a step early, and so wastes one if the model ends its own answer."""
    steps, launch = [], mlx_backend._launch_greedy
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    monkeypatch.setattr(mlx_backend, "is_on_gpu", lambda: is_on_gpu)
    monkeypatch.setattr(mlx_backend, "_launch_greedy", lambda *given: steps.append(1) or launch(*given))
    assert len(engine.chat(user_chat("a", 5)).tokens) == 5
    assert len(steps) == 4  # The first token came from the prefill.
    steps.clear()
    verdicts = iter([False, False, True])
    monkeypatch.setattr(PromptEncoder, "is_end_token", lambda *_: next(verdicts))
    assert engine.chat(user_chat("a", 50)).finish == "stop"
    assert len(steps) == (3 if is_on_gpu else 2)


def test_chats_wait_if_together_they_would_exceed_one_context(checkpoint, never_ends, batch_sizes):
    engine = Engine(checkpoint("smolvlm"), Options(context_tokens=150))
    with paused(engine):
        streams = [engine.stream_chat(user_chat("a", 40)) for _ in range(5)]
    assert [len(each.result().tokens) for each in streams] == [40] * 5
    assert max(batch_sizes) == 150 // (40 + streams[0].result().prompt_tokens) > 1


def test_an_urgent_request_waits_for_no_step_of_the_batch(engine, never_ends, batch_sizes):
    with paused(engine):
        streams = [engine.stream_chat(user_chat("a", 30), priority=50) for _ in range(4)]
        urgent = engine.stream("b", (), 20, priority=10)
        steps_before = []
        urgent._job.future.add_done_callback(lambda _: steps_before.append(len(batch_sizes)))
    assert [len(each.result().tokens) for each in streams] == [30] * 4
    assert steps_before == [19]  # Only its own: its first token came from the prefill.


@pytest.fixture(params=["qwen3_5_mtp", "qwen3_dflash"])
def engines(request, checkpoint, monkeypatch, never_ends):
    """One model, without a drafter and with one."""
    model, drafter = checkpoint("qwen3_5"), checkpoint(request.param)
    monkeypatch.setenv("GATEPOST_KERNELS", "off")
    return Engine(model), Engine(model, Options(draft_model=drafter))


@pytest.fixture
def speculated(monkeypatch):
    """The `max_tokens` of each answer that used the drafter."""
    limits, speculate = [], MlxDrafter.speculate
    monkeypatch.setattr(MlxDrafter, "speculate", lambda *given: limits.append(given[2]) or speculate(*given))
    return limits


def test_a_greedy_chat_speculates_and_gives_the_same_answer(engines, speculated, images):
    plain, drafted = engines
    turns = (Turn("user", "Who?", (png(images[0]),)), Turn("assistant", "A cat."), Turn("user", "And now?"))
    expected = plain.chat(Chat(turns, 12))
    with drafted.stream_chat(Chat(turns, 12)) as stream:
        assert ("".join(stream), stream.result().tokens) == (expected.text, expected.tokens)
    assert speculated == [12]
    assert drafted._get_runner().model.drafter.network.accept_lens  # Drafts were made and checked.
    stopped = Chat(turns, 12, stop=(expected.text[len(expected.text) // 2],))
    got, expected = drafted.chat(stopped), plain.chat(stopped)
    assert (got.text, got.tokens, got.finish, speculated) == (
        expected.text,
        expected.tokens,
        "stop",
        [12, 12],
    )


def test_requests_that_need_logits_and_long_chats_do_not_speculate(engines, speculated, monkeypatch):
    plain, drafted = engines
    for settings in ({"sampling": Sampling(1, seed=3)}, {"top_logprobs": 1}):
        assert (
            drafted.chat(user_chat("a", 4, **settings)).tokens
            == plain.chat(user_chat("a", 4, **settings)).tokens
        )
    assert json.loads(drafted.generate("a", schema={"enum": [7]}).text) == 7
    assert drafted.choose(["Who?"]) == plain.choose(["Who?"])
    monkeypatch.setattr(runner, "MAX_SPECULATIVE_CHAT_TOKENS", 5)
    assert drafted.chat(user_chat("Who?", 4)).tokens == plain.chat(user_chat("Who?", 4)).tokens
    assert speculated == []
    assert drafted.generate("Who?", (), 4).tokens == plain.generate("Who?", (), 4).tokens
    assert speculated == [4]


def during_speculative_prefill(monkeypatch, action):
    """Calls `action` after the first 8 tokens of a drafter's prefill. Returns a list that gets its result."""
    results, pause = [], InterleavedRun._let_urgent_jobs_run

    def pausing(run, length, layers):
        if not results:
            results.append(action())
        pause(run, length, layers)

    monkeypatch.setattr(generic, "CHUNK_TOKENS", 8)
    monkeypatch.setattr(InterleavedRun, "_let_urgent_jobs_run", pausing)
    return results


@pytest.mark.parametrize("schema", [None, {"enum": ["courier", "neighbour"]}])
def test_an_urgent_request_runs_inside_a_drafter_s_prefill(engines, monkeypatch, images, schema):
    """With no schema, the urgent request uses the drafter too."""
    plain, drafted = engines
    slow_alone = plain.generate("Who is there? " * 4, images[:1], 12).tokens
    urgent_alone = plain.generate("Why?", images, 12, schema=schema).tokens
    urgent = during_speculative_prefill(
        monkeypatch, lambda: drafted.stream("Why?", images, 12, schema=schema, priority=10)
    )
    start = Sequence.start_speculating
    had_urgent_ended = []

    def starting(sequence, speculation):
        start(sequence, speculation)
        had_urgent_ended.append(urgent[0].wait(0))

    monkeypatch.setattr(Sequence, "start_speculating", starting)
    assert drafted.generate("Who is there? " * 4, images[:1], 12, priority=30).tokens == slow_alone
    assert (had_urgent_ended[-1], urgent[0].result().tokens) == (True, urgent_alone)


def test_a_drafter_s_prefill_can_be_cancelled(engines, monkeypatch):
    plain, drafted = engines
    during_speculative_prefill(monkeypatch, drafted.cancel_all)
    with paused(drafted):
        stream = drafted.stream("Who is there? " * 4, (), 1)
    with pytest.raises(Cancelled):
        stream.result()
    assert drafted.generate("Why?", (), 6).tokens == plain.generate("Why?", (), 6).tokens


def test_a_drafter_that_fails_affects_no_request_beside_it(engines, monkeypatch):
    plain, drafted = engines
    alone = plain.generate("b", (), 20).tokens

    def failing(run):
        raise RuntimeError("broken")

    after_steps(monkeypatch, 3, lambda: monkeypatch.setattr(InterleavedRun, "next_token", failing))
    with paused(drafted):
        failed, kept = (drafted.stream(text, (), 20) for text in ("a", "b"))
    assert kept.result().tokens == alone
    with pytest.raises(ModelError, match="broken"):
        failed.result()


def test_chats_that_arrive_during_a_speculation_are_batched_beside_it(
    engines, speculated, batch_sizes, images
):
    plain, drafted = engines
    chats = [
        Chat((Turn("user", "Who?", (png(image),)),), limit)
        for image, limit in zip(images, (14, 8), strict=True)
    ]
    chats.append(user_chat("Why?", 9))
    alone = [plain.chat(each).tokens for each in chats]
    with paused(drafted):
        streams = [drafted.stream_chat(each) for each in chats]
    assert [each.result().tokens for each in streams] == alone
    assert (speculated, max(batch_sizes)) == ([14], 3)
