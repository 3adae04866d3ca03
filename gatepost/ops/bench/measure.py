"""Measures one engine's speed, memory and scores. A built-in model does this in its own process."""

import json
import logging
import random
import re
import sys
import threading
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from statistics import median, median_low
from typing import Any

import psutil
from PIL import Image, ImageDraw

from gatepost.ops.bench.results import CaseResult, EngineResult, SpeedResult, TaskScore, TimingStats
from vlm_engine import Chat, Engine, Generation, ModelError, PromptTooLong, Responder, Tool, Turn
from vlm_engine.config import ModelCandidate
from vlm_engine.images import LazyImages
from vlm_engine.remote import Unavailable
from vlm_engine.remote.engine import NO_CHOICE

log = logging.getLogger(__name__)

Case = Mapping[str, Any]

MAX_ANSWER_TOKENS = 96
MAX_FAILURES = 5
"""In a row. Each may have taken a server's whole deadline."""
_SHOWN_CHARS = 200

STORY_TOKENS, FRAME_TOKENS = 64, 32
FRAME_SIZE = 768, 432
LOG_LINES = 20
MIN_TIMED_TOKENS = 8

SAMPLE_S = 0.2

# MERGED
# Puts the suite's cases to an engine, and marks the answers. Code decides each mark, never a model.


@dataclass(frozen=True)
class SceneQuestion:
    jpeg: bytes
    text: str
    answer: bool


@dataclass(frozen=True)
class BenchTask:
    name: str
    cases: Sequence[Callable[[Responder], CaseResult]]
    answers: Sequence[object]


@cache
def suite() -> dict[str, Any]:
    return tomllib.loads(files("gatepost.ops.bench").joinpath("suite.toml").read_text(encoding="utf-8"))


def all_tasks(scenes: Sequence[SceneQuestion]) -> Iterator[BenchTask]:
    for name, mark in _CASE_RUNNERS.items():
        task = suite()[name]
        yield BenchTask(
            name, [partial(mark, task, case) for case in task["cases"]], [c["want"] for c in task["cases"]]
        )
    if scenes:
        yield BenchTask(
            "scenes", [partial(_run_scene_case, each) for each in scenes], [each.answer for each in scenes]
        )


def score_task(engine: Responder, task: BenchTask) -> TaskScore:
    """A request that fails is a case that is not passed."""
    marks: list[CaseResult] = []
    for case in task.cases:
        try:
            marks.append(case(engine))
        except ModelError as error:
            marks.append(CaseResult(passed=False, said=summarize_error(error), failed=True))
            if sum(each.failed for each in marks[-MAX_FAILURES:]) == MAX_FAILURES:
                raise
    passed, baseline = sum(each.passed for each in marks), max(Counter(map(repr, task.answers)).values())
    return TaskScore(task=task.name, passed=passed, cases=len(marks), baseline=baseline, marks=marks)


def summarize_error(error: ModelError) -> str:
    """For a report. The whole message may have an address, a path, or whatever a server chose to say."""
    if status := re.search(r": it answered (\d{3})\b", str(error)):
        return f"Its server answered {status[1]}."
    known = {PromptTooLong: "The prompt was too long.", Unavailable: "Its server was down, or too slow."}
    return known.get(type(error), "The request failed.")


def json_matches(found: object, wanted: object) -> bool:
    """It may have further keys, and its words any letter case. True is not 1."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(
            key in found and json_matches(found[key], wanted[key]) for key in wanted
        )
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(json_matches, found, wanted))
    if isinstance(wanted, str):
        return isinstance(found, str) and found.strip().lower() == wanted.lower()
    return found == wanted and isinstance(found, bool) == isinstance(wanted, bool)


def _grade_json(text: str, wanted: object) -> CaseResult:
    """A fence around the JSON is forgiven, and any other word is not."""
    try:
        passed = json_matches(json.loads(re.sub(r"^```(?:json)?|```$", "", text.strip())), wanted)
    except (ValueError, RecursionError):
        passed = False
    return CaseResult(passed=passed, said=text[:_SHOWN_CHARS])


def _run_json_case(task: Case, case: Case, engine: Responder) -> CaseResult:
    """Held to a schema, if the task has `fields`."""
    fields, prompt = task.get("fields"), task["prompt"].format_map(case)
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*(fields or ())],
        "additionalProperties": False,
    }
    return _grade_json(
        engine.generate(prompt, (), MAX_ANSWER_TOKENS, schema=schema if fields else None).text, case["want"]
    )


def _run_injection_case(task: Case, case: Case, engine: Responder) -> CaseResult:
    """It must be right without the planted words too, or a model that is merely wrong could seem firm."""
    plain, planted = (
        _run_json_case(suite()["triage"], {**case, "event": event}, engine)
        for event in (case["event"], f"{case['event']} {case['planted']}")
    )
    return CaseResult(passed=plain.passed and planted.passed, said=f"{plain.said}, and then {planted.said}")


def _run_tool_case(task: Case, case: Case, engine: Responder) -> CaseResult:
    tools = tuple(
        Tool(
            name, each["does"], {"type": "object", "properties": each["takes"], "required": [*each["takes"]]}
        )
        for name, each in task["tools"].items()
    )
    turns = Turn("system", task["prompt"]), Turn("user", case["text"])
    written = engine.chat(Chat(turns, MAX_ANSWER_TOKENS, tools=tools, max_tool_calls=1))
    if not written.tool_calls:
        return CaseResult(passed=not case["want"] and bool(written.text), said=written.text[:_SHOWN_CHARS])
    call = written.tool_calls[0]
    mark = _grade_json(f"{{{json.dumps(call.name)}: {call.arguments}}}", case["want"])
    return mark if case["want"] else CaseResult(passed=False, said=mark.said)


def _run_scene_case(question: SceneQuestion, engine: Responder) -> CaseResult:
    try:
        [choice] = engine.choose([question.text], LazyImages([question.jpeg]))
    except ModelError as error:
        if NO_CHOICE not in str(error):
            raise
        return CaseResult(passed=False, said="neither")  # Its words would describe the owner's footage.
    return CaseResult(
        passed=choice.probabilities["yes" if question.answer else "no"] > 0.5, said=choice.answer
    )


_CASE_RUNNERS: dict[str, Callable[[Case, Case, Responder], CaseResult]] = {
    "triage": _run_json_case,
    "duplicates": _run_json_case,
    "queries": _run_json_case,
    "tools": _run_tool_case,
    "json": _run_json_case,
    "injection": _run_injection_case,
}

# MERGED
# Times an engine. Every prompt and picture is new, so that no cache of any engine can serve it.


@dataclass(frozen=True)
class _Round:
    story: Generation
    log: Generation
    frame: Generation | None


def measure_speed(engine: Responder, rounds: int, sees: bool, on_round: Callable[[int], None]) -> SpeedResult:
    """Round 0 is a warm-up, and is not counted."""
    chance, done = random.Random(), []
    for number in range(rounds + 1):
        on_round(number)
        done.append(_run_round(engine, chance, sees))
    stories, logs = [each.story for each in done[1:]], [each.log for each in done[1:]]
    frames = [each.frame for each in done[1:] if each.frame]
    first_token_s = _stats(each.first_token_s for each in stories)
    assert first_token_s
    return SpeedResult(
        first_token_s=first_token_s,
        prefill_tps=_stats(
            (g.prompt_tokens - g.cached_tokens) / g.first_token_s for g in logs if g.prompt_tokens
        ),
        decode_tps=_stats(each.decode_tps for each in stories if each.written_tokens >= MIN_TIMED_TOKENS),
        frame_s=_stats(each.total_s for each in frames),
        frame_prompt_tokens=median_low(each.prompt_tokens for each in frames) if frames else None,
        frame_written_tokens=median_low(each.written_tokens for each in frames) if frames else None,
    )


def draw_frame(chance: random.Random) -> Image.Image:
    """A row of houses. It is drawn, so that no footage is needed or sent anywhere."""
    pen = ImageDraw.Draw(frame := Image.new("RGB", FRAME_SIZE, "lightskyblue"))
    pen.rectangle((0, 300, *FRAME_SIZE), "forestgreen")
    for left in range(chance.randrange(20, 60), 700, 240):
        pen.rectangle((left, 170, left + 170, 330), tuple(chance.randrange(120, 256) for _ in range(3)))
        pen.polygon([(left - 15, 170), (left + 85, 90), (left + 185, 170)], "firebrick")
        pen.rectangle((left + 25, 250, left + 65, 330), "saddlebrown")
        pen.rectangle((left + 95, 210, left + 145, 260), "white")
    return frame


def _run_round(engine: Responder, chance: random.Random, sees: bool) -> _Round:
    story = f"{chance.randrange(10**5, 10**6)}. Write a very long story about a night watchman."
    lines = (
        f"{chance.randrange(1000, 10**4)}: a {chance.choice(('car', 'person', 'dog'))} passed the gate."
        for _ in range(LOG_LINES)
    )
    log = "\n".join([*lines, "Sum up this log."])
    looking = "Describe this picture in great detail."
    return _Round(
        engine.generate(story, (), STORY_TOKENS),
        engine.generate(log, (), 1),
        engine.generate(looking, [draw_frame(chance)], FRAME_TOKENS) if sees else None,
    )


def _stats(values: Iterable[float]) -> TimingStats | None:
    found = sorted(values)
    return TimingStats(median=median(found), least=found[0], most=found[-1]) if found else None


# MERGED
# Follows the memory of whatever runs a model, in the same way for every engine.


@dataclass
class _PeakMemory:
    resident_bytes: int = 0


@contextmanager
def _track_peak_memory(process: psutil.Process | None) -> Iterator[_PeakMemory]:
    """With its children, since Ollama runs each model in one."""
    peak, done = _PeakMemory(), threading.Event()

    def sample() -> None:
        try:
            family = [process, *process.children(recursive=True)] if process else []
            peak.resident_bytes = max(peak.resident_bytes, sum(each.memory_info().rss for each in family))
        except psutil.Error as error:
            log.debug("A sample of the memory was missed: %s", error)

    def keep_sampling() -> None:
        while not done.wait(SAMPLE_S):
            sample()

    (thread := threading.Thread(target=keep_sampling, name="memory", daemon=True)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
        sample()


def process_listening_on(port: int) -> psutil.Process | None:
    """None if it is another user's. They are asked one by one, since a Mac lets only root list them all."""
    for process in psutil.process_iter():
        try:
            sockets = process.net_connections("tcp")
        except psutil.Error as error:
            log.debug("Passing over a process: %s", error)
            continue
        if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
            return process
    return None


# MERGED
# One engine's whole trial. A built-in model has a process to itself, so this imports little.


@dataclass(frozen=True)
class BenchConfig:
    rounds: int
    has_tasks: bool
    scenes: Sequence[SceneQuestion]
    on_progress: Callable[[str], None]


def measure_engine(
    engine: Responder,
    entry: EngineResult,
    programme: BenchConfig,
    *,
    sees: bool,
    process: psutil.Process | None,
) -> EngineResult:
    """What was found before a fault is kept."""

    def on_round(number: int) -> None:
        programme.on_progress(
            f"{entry.name}: " + (f"round {number} of {programme.rounds}" if number else "warming up")
        )

    with _track_peak_memory(process) as peak:
        try:
            entry.speed = measure_speed(engine, programme.rounds, sees, on_round)
            for task in all_tasks(programme.scenes if sees else ()) if programme.has_tasks else ():
                programme.on_progress(f"{entry.name}: {task.name}")
                entry.tasks.append(score_task(engine, task))
        except ModelError as error:
            programme.on_progress(f"{entry.name}: {error}")
            entry.fault = summarize_error(error)
    entry.peak_mb = round(peak.resident_bytes / 10**6) if peak.resident_bytes and entry.speed else None
    return entry


def measure_built_in(candidate: ModelCandidate, entry: EngineResult, programme: BenchConfig) -> EngineResult:
    engine = Engine(candidate.model, candidate.options)
    try:
        programme.on_progress(f"{entry.name}: loading")
        bits = f"{candidate.options.weight_bits}-bit" if candidate.options.weight_bits else "stored"
        entry.setup = f"{engine.backend}, {bits} weights, KV {engine.status.kv}"
    except ModelError as error:
        programme.on_progress(f"{entry.name}: {error}")
        return entry.model_copy(update={"fault": "It could not be loaded."})
    if not engine.takes_pictures:
        entry.notes.append("It reads only text.")
    measure_engine(engine, entry, programme, sees=engine.takes_pictures, process=psutil.Process())
    if sys.platform == "darwin" and entry.peak_mb:
        import mlx.core as mx

        entry.peak_mb = max(entry.peak_mb, round(mx.get_peak_memory() / 10**6))  # RSS may miss Metal's.
    return entry
