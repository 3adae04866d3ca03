"""Benchmarks each engine in turn, and lays out the report."""

import multiprocessing
import os
import random
import re
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel, StrictBool, TypeAdapter, ValidationError

from agent.vision.scene import scene_in_file
from camera.detection import Detector
from camera.snapshots import take_snapshot
from gatepost.errors import CommandError
from gatepost.instance import find_server
from gatepost.ops.bench import measure
from gatepost.ops.bench.measure import (
    BenchConfig,
    SceneQuestion,
    draw_frame,
    measure_built_in,
    measure_engine,
    process_listening_on,
    suite,
    summarize_error,
)
from gatepost.ops.bench.results import BenchReport, EngineResult, TimingStats, describe_hardware
from gatepost.planning.budget import reserve_space_for_footage
from gatepost.planning.model_choice import ModelChoice
from gatepost.planning.plan import read_plan_inputs, select_configured_models, select_models
from gatepost.remotes import open_remote
from gatepost.settings import Settings, configure_engine
from vlm_engine import ModelError
from vlm_engine.config import ModelCandidate
from vlm_engine.remote import RemoteEngine
from vlm_engine.remote.protocol import describe_quirk

SERVER_NOTE = "gatepost serve was running, which slows the benchmark."

TRUTH_FILE_NAME = "truth.json"
MAX_QUESTIONS = 1000

TIMINGS = {
    "first_token_s": ("First token, s", "{:.2f}", False),
    "prefill_tps": ("Prefill, tokens/s", "{:,.0f}", True),
    "decode_tps": ("Decode, tokens/s", "{:,.1f}", True),
    "frame_s": ("A frame, s", "{:.2f}", False),
}
TASKS = {
    "triage": "Triage",
    "duplicates": "Duplicate events",
    "queries": "Query parsing",
    "tools": "Tool choice",
    "json": "JSON, unaided",
    "injection": "Planted instructions",
    "scenes": "Scene questions",
}


def run_benchmark(
    settings: Settings, models: Sequence[ModelChoice], engines: Sequence[str], config: BenchConfig
) -> BenchReport:
    """Measures each model and remote engine. Every name is checked before anything is timed."""
    remotes = {name: open_remote(settings, name) for name in engines}
    is_serving = find_server(settings.data) is not None
    candidates = [_candidate(settings, choice, is_serving) for choice in models]
    if is_serving:
        config.on_progress("gatepost serve is running. Stop it first for accurate figures.")
    entries = [_measure_in_subprocess(settings, each, config) for each in candidates]
    entries += [_measure_remote(name, engine, config) for name, engine in remotes.items()]
    return BenchReport(
        version=version("gatepost"),
        suite=suite()["version"],
        day=datetime.now(settings.timezone).date(),
        hardware=describe_hardware(),
        rounds=config.rounds,
        entries=entries,
        notes=[SERVER_NOTE] if is_serving else [],
    )


def _candidate(settings: Settings, choice: ModelChoice, is_serving: bool) -> ModelCandidate:
    """Returns how to run a choice. The planned model gets the same options as under `serve`."""
    if choice == ModelChoice():
        selection = select_configured_models(settings)
    else:
        named = choice.model or select_configured_models(settings).first.model
        selection = select_models(
            replace(read_plan_inputs(settings), is_alone=True), choice.model_copy(update={"model": named})
        )
    if is_serving and selection.candidates.get(selection.first, 0) > psutil.virtual_memory().available:
        raise CommandError(f"{selection.first.model} does not fit beside gatepost serve: stop that first")
    return selection.first


def _measure_in_subprocess(
    settings: Settings, candidate: ModelCandidate, config: BenchConfig
) -> EngineResult:
    """Measures a built-in model in a new process, so that its peak memory is its own."""
    name = candidate.model.rstrip("/").rpartition("/")[2]
    entry = EngineResult(name=name, model=_without_folders(candidate.model), place="built in")
    ignore_ctrl_c = signal.SIGINT, signal.SIG_IGN
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), signal.signal, ignore_ctrl_c) as pool:
        pid = pool.submit(os.getpid).result()
        pool.submit(configure_engine, settings).result()
        pool.submit(reserve_space_for_footage, settings).result()
        try:
            return pool.submit(measure_built_in, candidate, entry, config).result()
        except BrokenExecutor:
            return entry.model_copy(update={"fault": "Its process died, perhaps because memory ran out."})
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGKILL)
            raise


def _measure_remote(name: str, engine: RemoteEngine, config: BenchConfig) -> EngineResult:
    address, is_local = urlsplit(engine.url), engine.endpoint.is_on_this_machine
    entry = EngineResult(
        name=name, model=_without_folders(engine.model), place="this machine" if is_local else "elsewhere"
    )
    process = (
        process_listening_on(address.port or (443 if address.scheme == "https" else 80)) if is_local else None
    )
    no_images = _why_no_images(engine)
    measure_engine(engine, entry, config, has_vision=not no_images, process=process)
    if no_images and entry.speed:
        entry.notes.append(no_images)
    entry.notes += [f"Worked around: {describe_quirk(quirk)}." for quirk in sorted(engine.state.quirks())]
    return entry


def _why_no_images(engine: RemoteEngine) -> str | None:
    if not engine.may_see_pictures:
        return "It may not be sent pictures."
    try:
        engine.generate("What is this?", [draw_frame(random.Random())], 1)
    except ModelError as error:
        return f"It did not accept a picture. {summarize_error(error)}"
    return None


def _without_folders(model: str) -> str:
    """Removes any folders from a model's name, for the public report. A hub id is kept whole."""
    return model if re.fullmatch(r"\w[\w.-]*/[^/\\]+", model) else re.split(r"[/\\]", model.rstrip("/"))[-1]


class _Question(BaseModel):
    text: str
    at: float
    answer: StrictBool


class _Clip(BaseModel):
    file: str
    questions: list[_Question] = []


def read_scenes(folder: Path) -> list[SceneQuestion]:
    """Reads a folder of labelled clips as images with one question each."""
    path = folder / TRUTH_FILE_NAME
    try:
        clips = TypeAdapter(list[_Clip]).validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise CommandError(f"{path} must be saved as UTF-8") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise CommandError(f"{path}: {'.'.join(map(str, first['loc']))} {first['msg']}") from error
    questions = [(folder / clip.file, question) for clip in clips for question in clip.questions]
    if not 0 < len(questions) <= MAX_QUESTIONS:
        raise CommandError(f"{path} must have from 1 to {MAX_QUESTIONS:,} questions, not {len(questions):,}")
    return [
        SceneQuestion(
            take_snapshot(scene_in_file(file, each.at, _no_detector).rgb, 0).jpeg, each.text, each.answer
        )
        for file, each in questions
    ]


def _no_detector() -> Detector:
    raise AssertionError("The benchmark runs no detector")


@dataclass(frozen=True)
class ReportCell:
    value: float
    text: str
    aside: str = ""


@dataclass(frozen=True)
class ReportRow:
    """One measurement, across all the engines."""

    title: str
    more_is_better: bool
    cells: list[ReportCell | None]
    """One for each engine, or None where it was not measured."""
    maximum: float = 0
    baseline: int | None = None

    @property
    def scale(self) -> float:
        return self.maximum or max(cell.value for cell in self.cells if cell) or 1


def cost_rows(report: BenchReport) -> list[ReportRow]:
    """Returns the rows for speed and memory."""
    rows = [
        ReportRow(title, more_is_better, [_timing(each, key, template) for each in report.entries])
        for key, (title, template, more_is_better) in TIMINGS.items()
    ]
    peaks = [
        ReportCell(each.peak_mb, f"{each.peak_mb:,}") if each.peak_mb else None for each in report.entries
    ]
    return [row for row in (*rows, ReportRow("Peak memory, MB", False, peaks)) if any(row.cells)]


def task_rows(report: BenchReport) -> Iterator[ReportRow]:
    for name, title in TASKS.items():
        scores = [next((task for task in each.tasks if task.task == name), None) for each in report.entries]
        if known := next(filter(None, scores), None):
            cells = [
                ReportCell(each.passed, f"{each.passed} of {each.cases}") if each else None for each in scores
            ]
            yield ReportRow(title, True, cells, known.cases, known.baseline)


def render_html(report: BenchReport) -> str:
    """Renders the report as one page that needs no other file."""
    templates = Environment(
        loader=PackageLoader("gatepost.ops.bench", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template("report.html").render(
        report=report, costs=cost_rows(report), tasks=list(task_rows(report)), titles=TASKS, speed=measure
    )


def _timing(entry: EngineResult, key: str, template: str) -> ReportCell | None:
    stats: TimingStats | None = getattr(entry.speed, key, None)
    if stats is None:
        return None
    return ReportCell(
        stats.median,
        template.format(stats.median),
        f"{template} to {template}".format(stats.least, stats.most),
    )
