"""One engine's whole trial. A built-in model has a process to itself, so this imports little."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from gatepost.bench.memory import following
from gatepost.bench.results import Entry
from gatepost.bench.speed import measure_speed
from gatepost.bench.tasks import SceneQuestion, all_tasks, outline, score
from vlm_engine import Engine, ModelError, Responder
from vlm_engine.options import Candidate


@dataclass(frozen=True)
class Programme:
    rounds: int
    has_tasks: bool
    scenes: Sequence[SceneQuestion]
    tell: Callable[[str], None]


def run_trial(
    engine: Responder, entry: Entry, programme: Programme, *, sees: bool, process: psutil.Process | None
) -> Entry:
    """What was found before a fault is kept."""

    def on_round(number: int) -> None:
        programme.tell(
            f"{entry.name}: " + (f"round {number} of {programme.rounds}" if number else "warming up")
        )

    with following(process) as peak:
        try:
            entry.speed = measure_speed(engine, programme.rounds, sees, on_round)
            for task in all_tasks(programme.scenes if sees else ()) if programme.has_tasks else ():
                programme.tell(f"{entry.name}: {task.name}")
                entry.tasks.append(score(engine, task))
        except ModelError as error:
            programme.tell(f"{entry.name}: {error}")
            entry.fault = outline(error)
    entry.peak_mb = round(peak.resident_bytes / 10**6) if peak.resident_bytes and entry.speed else None
    return entry


def try_built_in(candidate: Candidate, entry: Entry, programme: Programme) -> Entry:
    engine = Engine(candidate.model, candidate.options)
    try:
        programme.tell(f"{entry.name}: loading")
        bits = f"{candidate.options.weight_bits}-bit" if candidate.options.weight_bits else "stored"
        entry.setup = f"{engine.backend}, {bits} weights, KV {engine.status.kv}"
    except ModelError as error:
        programme.tell(f"{entry.name}: {error}")
        return entry.model_copy(update={"fault": "It could not be loaded."})
    if not engine.takes_pictures:
        entry.notes.append("It reads only text.")
    run_trial(engine, entry, programme, sees=engine.takes_pictures, process=psutil.Process())
    if sys.platform == "darwin" and entry.peak_mb:
        import mlx.core as mx

        entry.peak_mb = max(entry.peak_mb, round(mx.get_peak_memory() / 10**6))  # RSS may miss Metal's.
    return entry
