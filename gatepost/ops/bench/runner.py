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
from gatepost.settings import Settings
from vlm_engine import ModelError
from vlm_engine.config import ModelCandidate
from vlm_engine.remote import RemoteEngine
from vlm_engine.remote.protocol import describe_quirk

BUSY = "gatepost serve was running, and took part of the machine."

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

# MERGED
# Runs each engine's trial in turn, and makes the report fit to send.


def run_benchmark(
    settings: Settings, models: Sequence[ModelChoice], engines: Sequence[str], programme: BenchConfig
) -> BenchReport:
    """Every name is checked before anything is timed."""
    remotes = {name: open_remote(settings, name) for name in engines}
    is_shared = find_server(settings.data) is not None
    candidates = [_candidate(settings, choice, is_shared) for choice in models]
    if is_shared:
        programme.on_progress(f"For true figures, stop it first: {BUSY}")
    entries = [_measure_in_subprocess(settings, each, programme) for each in candidates]
    entries += [_measure_remote(name, engine, programme) for name, engine in remotes.items()]
    return BenchReport(
        version=version("gatepost"),
        suite=suite()["version"],
        day=datetime.now(settings.timezone).date(),
        hardware=describe_hardware(),
        rounds=programme.rounds,
        entries=entries,
        notes=[BUSY] * is_shared,
    )


def _candidate(settings: Settings, choice: ModelChoice, is_shared: bool) -> ModelCandidate:
    """The planned model is run just as `serve` runs it."""
    if choice == ModelChoice():
        lineup = select_configured_models(settings)
    else:
        named = choice.model or select_configured_models(settings).first.model
        lineup = select_models(
            replace(read_plan_inputs(settings), is_alone=True), choice.model_copy(update={"model": named})
        )
    if is_shared and lineup.candidates.get(lineup.first, 0) > psutil.virtual_memory().available:
        raise CommandError(f"{lineup.first.model} does not fit beside gatepost serve: stop that first")
    return lineup.first


def _measure_in_subprocess(
    settings: Settings, candidate: ModelCandidate, programme: BenchConfig
) -> EngineResult:
    name = candidate.model.rstrip("/").rpartition("/")[2]
    entry = EngineResult(name=name, model=_without_folders(candidate.model), place="built in")
    deaf = signal.SIGINT, signal.SIG_IGN
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), signal.signal, deaf) as pool:
        pid = pool.submit(os.getpid).result()
        pool.submit(reserve_space_for_footage, settings).result()
        try:
            return pool.submit(measure_built_in, candidate, entry, programme).result()
        except BrokenExecutor:
            return entry.model_copy(update={"fault": "Its process died, perhaps for want of memory."})
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGKILL)
            raise


def _measure_remote(name: str, engine: RemoteEngine, programme: BenchConfig) -> EngineResult:
    address, is_here = urlsplit(engine.url), engine.endpoint.is_on_this_machine
    entry = EngineResult(
        name=name, model=_without_folders(engine.model), place="this machine" if is_here else "elsewhere"
    )
    process = (
        process_listening_on(address.port or (443 if address.scheme == "https" else 80)) if is_here else None
    )
    blindness = _why_no_images(engine)
    measure_engine(engine, entry, programme, sees=not blindness, process=process)
    entry.notes += [blindness] if blindness and entry.speed else []
    entry.notes += [f"Allowed for: {describe_quirk(quirk)}." for quirk in sorted(engine.record.quirks())]
    return entry


def _why_no_images(engine: RemoteEngine) -> str | None:
    if not engine.may_see_pictures:
        return "It may not be sent pictures."
    try:
        engine.generate("What is this?", [draw_frame(random.Random())], 1)
    except ModelError as error:
        return f"It took no picture. {summarize_error(error)}"
    return None


def _without_folders(model: str) -> str:
    """A hub's name has one slash, and is kept whole."""
    return model if re.fullmatch(r"\w[\w.-]*/[^/\\]+", model) else re.split(r"[/\\]", model.rstrip("/"))[-1]


# MERGED
# Reads a folder of labelled clips into pictures with a question each.


class _Question(BaseModel):
    text: str
    at: float
    answer: StrictBool


class _Clip(BaseModel):
    file: str
    questions: list[_Question] = []


def read_scenes(folder: Path) -> list[SceneQuestion]:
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
    asked = [(folder / clip.file, question) for clip in clips for question in clip.questions]
    if not 0 < len(asked) <= MAX_QUESTIONS:
        raise CommandError(f"{path} must have from 1 to {MAX_QUESTIONS:,} questions, not {len(asked):,}")
    return [
        SceneQuestion(
            take_snapshot(scene_in_file(file, each.at, _no_detector).rgb, 0).jpeg, each.text, each.answer
        )
        for file, each in asked
    ]


def _no_detector() -> Detector:
    raise AssertionError("Only the engine is being judged")


# MERGED
# A report as rows of figures, and as one page that needs no other file.


@dataclass(frozen=True)
class ReportCell:
    value: float
    text: str
    aside: str = ""


@dataclass(frozen=True)
class ReportRow:
    title: str
    more_is_better: bool
    cells: list[ReportCell | None]
    """One for each entry."""
    maximum: float = 0
    baseline: int | None = None

    @property
    def scale(self) -> float:
        return self.maximum or max(cell.value for cell in self.cells if cell) or 1


def cost_rows(report: BenchReport) -> list[ReportRow]:
    rows = [
        ReportRow(title, is_gain, [_timing(each, key, form) for each in report.entries])
        for key, (title, form, is_gain) in TIMINGS.items()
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
    templates = Environment(
        loader=PackageLoader("gatepost.ops.bench", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template("report.html").render(
        report=report, costs=cost_rows(report), tasks=list(task_rows(report)), titles=TASKS, speed=measure
    )


def _timing(entry: EngineResult, key: str, form: str) -> ReportCell | None:
    spread: TimingStats | None = getattr(entry.speed, key, None)
    if spread is None:
        return None
    return ReportCell(
        spread.median, form.format(spread.median), f"{form} to {form}".format(spread.least, spread.most)
    )
