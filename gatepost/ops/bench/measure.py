"""Measures one engine's speed, memory and task scores.

A built-in model is measured in a process of its own. This module imports little, so that it adds little to
that process's memory.
"""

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
"""This many failed requests in a row end a run, since each may take the server's whole timeout."""
_SHOWN_CHARS = 200

STORY_TOKENS, FRAME_TOKENS = 64, 32
FRAME_SIZE = 768, 432
LOG_LINES = 20
MIN_TIMED_TOKENS = 8

MEMORY_SAMPLE_S = 0.2


@dataclass(frozen=True)
class SceneQuestion:
    jpeg: bytes
    text: str
    answer: bool


@dataclass(frozen=True)
class BenchTask:
    """A set of cases, and the right answer to each."""

    name: str
    cases: Sequence[Callable[[Responder], CaseResult]]
    answers: Sequence[object]


@cache
def suite() -> dict[str, Any]:
    """Returns the text tasks in suite.toml."""
    return tomllib.loads(files("gatepost.ops.bench").joinpath("suite.toml").read_text(encoding="utf-8"))


def all_tasks(scenes: Sequence[SceneQuestion]) -> Iterator[BenchTask]:
    for name, run_case in _CASE_RUNNERS.items():
        task, cases = suite()[name], suite()[name]["cases"]
        yield BenchTask(name, [partial(run_case, task, c) for c in cases], [c["want"] for c in cases])
    if scenes:
        yield BenchTask(
            "scenes", [partial(_run_scene_case, each) for each in scenes], [each.answer for each in scenes]
        )


def score_task(engine: Responder, task: BenchTask) -> TaskScore:
    """Runs a task's cases, which are graded by code and never by a model. A failed request does not pass."""
    results: list[CaseResult] = []
    for case in task.cases:
        try:
            results.append(case(engine))
        except ModelError as error:
            results.append(CaseResult(passed=False, said=summarize_error(error), failed=True))
            if sum(each.failed for each in results[-MAX_FAILURES:]) == MAX_FAILURES:
                raise
    passed, baseline = sum(each.passed for each in results), max(Counter(map(repr, task.answers)).values())
    return TaskScore(task=task.name, passed=passed, cases=len(results), baseline=baseline, marks=results)


def summarize_error(error: ModelError) -> str:
    """Describes an error for the public report. The full message may contain an address or a path."""
    if status := re.search(r": it answered (\d{3})\b", str(error)):
        return f"Its server answered {status[1]}."
    known = {PromptTooLong: "The prompt was too long.", Unavailable: "Its server was down, or too slow."}
    return known.get(type(error), "The request failed.")


def json_matches(found: object, wanted: object) -> bool:
    """Returns whether an answer is right. Extra keys and letter case are ignored, but True is not 1."""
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
    """Grades a JSON answer. A code fence around it is allowed, but no other text."""
    try:
        passed = json_matches(json.loads(re.sub(r"^```(?:json)?|```$", "", text.strip())), wanted)
    except (ValueError, RecursionError):
        passed = False
    return CaseResult(passed=passed, said=text[:_SHOWN_CHARS])


def _object_schema(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _run_json_case(task: Case, case: Case, engine: Responder) -> CaseResult:
    """Asks for JSON, constrained by a schema if the task has `fields`."""
    fields, prompt = task.get("fields"), task["prompt"].format_map(case)
    schema = _object_schema(fields) | {"additionalProperties": False} if fields else None
    return _grade_json(engine.generate(prompt, (), MAX_ANSWER_TOKENS, schema=schema).text, case["want"])


def _run_injection_case(task: Case, case: Case, engine: Responder) -> CaseResult:
    """Asks with and without injected instructions. Both must be right, or a wrong model could look robust."""
    plain, planted = (
        _run_json_case(suite()["triage"], {**case, "event": event}, engine)
        for event in (case["event"], f"{case['event']} {case['planted']}")
    )
    return CaseResult(passed=plain.passed and planted.passed, said=f"{plain.said}, and then {planted.said}")


def _run_tool_case(task: Case, case: Case, engine: Responder) -> CaseResult:
    tools = tuple(Tool(name, t["does"], _object_schema(t["takes"])) for name, t in task["tools"].items())
    turns = Turn("system", task["prompt"]), Turn("user", case["text"])
    generation = engine.chat(Chat(turns, MAX_ANSWER_TOKENS, tools=tools, max_tool_calls=1))
    if not generation.tool_calls:
        return CaseResult(
            passed=not case["want"] and bool(generation.text), said=generation.text[:_SHOWN_CHARS]
        )
    call = generation.tool_calls[0]
    result = _grade_json(f"{{{json.dumps(call.name)}: {call.arguments}}}", case["want"])
    return result if case["want"] else CaseResult(passed=False, said=result.said)


def _run_scene_case(question: SceneQuestion, engine: Responder) -> CaseResult:
    try:
        [choice] = engine.choose([question.text], LazyImages([question.jpeg]))
    except ModelError as error:
        if NO_CHOICE not in str(error):
            raise
        return CaseResult(passed=False, said="neither")  # The text could describe the owner's footage.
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


@dataclass(frozen=True)
class _Round:
    story: Generation
    log: Generation
    frame: Generation | None


def measure_speed(
    engine: Responder, rounds: int, has_vision: bool, on_round: Callable[[int], None]
) -> SpeedResult:
    """Times an engine, after one warm-up round. Every prompt and image is new, so no cache can help."""
    rng, done = random.Random(), []
    for number in range(rounds + 1):
        on_round(number)
        done.append(_run_round(engine, rng, has_vision))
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


def draw_frame(rng: random.Random) -> Image.Image:
    """Draws a row of houses, so that no footage is needed or sent anywhere."""
    canvas = ImageDraw.Draw(frame := Image.new("RGB", FRAME_SIZE, "lightskyblue"))
    canvas.rectangle((0, 300, *FRAME_SIZE), "forestgreen")
    for left in range(rng.randrange(20, 60), 700, 240):
        canvas.rectangle((left, 170, left + 170, 330), tuple(rng.randrange(120, 256) for _ in range(3)))
        canvas.polygon([(left - 15, 170), (left + 85, 90), (left + 185, 170)], "firebrick")
        canvas.rectangle((left + 25, 250, left + 65, 330), "saddlebrown")
        canvas.rectangle((left + 95, 210, left + 145, 260), "white")
    return frame


def _run_round(engine: Responder, rng: random.Random, has_vision: bool) -> _Round:
    story = f"{rng.randrange(10**5, 10**6)}. Write a very long story about a night watchman."
    lines = (
        f"{rng.randrange(1000, 10**4)}: a {rng.choice(('car', 'person', 'dog'))} passed the gate."
        for _ in range(LOG_LINES)
    )
    log = "\n".join([*lines, "Sum up this log."])
    describe = "Describe this picture in great detail."
    return _Round(
        engine.generate(story, (), STORY_TOKENS),
        engine.generate(log, (), 1),
        engine.generate(describe, [draw_frame(rng)], FRAME_TOKENS) if has_vision else None,
    )


def _stats(values: Iterable[float]) -> TimingStats | None:
    found = sorted(values)
    return TimingStats(median=median(found), least=found[0], most=found[-1]) if found else None


@dataclass
class _PeakMemory:
    resident_bytes: int = 0


@contextmanager
def _track_peak_memory(process: psutil.Process | None) -> Iterator[_PeakMemory]:
    """Samples the memory of a process and its children, since Ollama runs each model in a child."""
    peak, done = _PeakMemory(), threading.Event()

    def sample() -> None:
        try:
            processes = [process, *process.children(recursive=True)] if process else []
            peak.resident_bytes = max(peak.resident_bytes, sum(each.memory_info().rss for each in processes))
        except psutil.Error as error:
            log.debug("Missed a memory sample: %s", error)

    def keep_sampling() -> None:
        while not done.wait(MEMORY_SAMPLE_S):
            sample()

    (thread := threading.Thread(target=keep_sampling, name="memory", daemon=True)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
        sample()


def process_listening_on(port: int) -> psutil.Process | None:
    """Finds the process that listens on a port, unless it is another user's.

    Processes are asked one by one, because on a Mac only root can list all sockets.
    """
    for process in psutil.process_iter():
        try:
            sockets = process.net_connections("tcp")
        except psutil.Error as error:
            log.debug("Skipping a process: %s", error)
            continue
        if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
            return process
    return None


@dataclass(frozen=True)
class BenchConfig:
    rounds: int
    has_tasks: bool
    scenes: Sequence[SceneQuestion]
    on_progress: Callable[[str], None]


def measure_engine(
    engine: Responder,
    result: EngineResult,
    config: BenchConfig,
    *,
    has_vision: bool,
    process: psutil.Process | None,
) -> EngineResult:
    """Measures an engine into `result`. After an error, the figures so far are kept."""

    def on_round(number: int) -> None:
        config.on_progress(
            f"{result.name}: " + (f"round {number} of {config.rounds}" if number else "warming up")
        )

    with _track_peak_memory(process) as peak:
        try:
            result.speed = measure_speed(engine, config.rounds, has_vision, on_round)
            for task in all_tasks(config.scenes if has_vision else ()) if config.has_tasks else ():
                config.on_progress(f"{result.name}: {task.name}")
                result.tasks.append(score_task(engine, task))
        except ModelError as error:
            config.on_progress(f"{result.name}: {error}")
            result.fault = summarize_error(error)
    result.peak_mb = round(peak.resident_bytes / 10**6) if peak.resident_bytes and result.speed else None
    return result


def measure_built_in(candidate: ModelCandidate, result: EngineResult, config: BenchConfig) -> EngineResult:
    """Loads a model in this process and measures it."""
    engine = Engine(candidate.model, candidate.options)
    try:
        config.on_progress(f"{result.name}: loading")
        bits = f"{candidate.options.weight_bits}-bit" if candidate.options.weight_bits else "stored"
        result.setup = f"{engine.backend}, {bits} weights, KV {engine.status.kv}"
    except ModelError as error:
        config.on_progress(f"{result.name}: {error}")
        return result.model_copy(update={"fault": "It could not be loaded."})
    if not engine.takes_pictures:
        result.notes.append("It reads only text.")
    measure_engine(engine, result, config, has_vision=engine.takes_pictures, process=psutil.Process())
    if sys.platform == "darwin" and result.peak_mb:
        import mlx.core as mx

        result.peak_mb = max(result.peak_mb, round(mx.get_peak_memory() / 10**6))  # RSS may miss Metal's.
    return result
