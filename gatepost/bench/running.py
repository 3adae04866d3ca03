"""Runs each engine's trial in turn, and makes the report fit to send."""

import multiprocessing
import os
import random
import re
import signal
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version
from urllib.parse import urlsplit

import psutil

from gatepost.bench.hardware import describe_hardware
from gatepost.bench.memory import listener_on
from gatepost.bench.results import Entry, Report
from gatepost.bench.speed import draw_frame
from gatepost.bench.tasks import outline, suite
from gatepost.bench.trial import Programme, run_trial, try_built_in
from gatepost.control.address import find_listener
from gatepost.errors import CommandError
from gatepost.remotes import open_remote
from gatepost.requests.models import ModelChoice
from gatepost.settings import Settings
from gatepost.sizing.candidates import line_up, size_up
from gatepost.sizing.disk import reserve_space_for_footage
from gatepost.sizing.plan import read_site
from vlm_engine import ModelError
from vlm_engine.options import Candidate
from vlm_engine.remote import RemoteEngine
from vlm_engine.remote.quirks import meaning

BUSY = "gatepost serve was running, and took part of the machine."


def compare(
    settings: Settings, models: Sequence[ModelChoice], engines: Sequence[str], programme: Programme
) -> Report:
    """Every name is checked before anything is timed."""
    remotes = {name: open_remote(settings, name) for name in engines}
    is_shared = find_listener(settings.data) is not None
    candidates = [_candidate(settings, choice, is_shared) for choice in models]
    if is_shared:
        programme.tell(f"For true figures, stop it first: {BUSY}")
    entries = [_try_apart(settings, each, programme) for each in candidates]
    entries += [_try_remote(name, engine, programme) for name, engine in remotes.items()]
    return Report(
        version=version("gatepost"),
        suite=suite()["version"],
        day=datetime.now(settings.timezone).date(),
        hardware=describe_hardware(),
        rounds=programme.rounds,
        entries=entries,
        notes=[BUSY] * is_shared,
    )


def _candidate(settings: Settings, choice: ModelChoice, is_shared: bool) -> Candidate:
    """The planned model is run just as `serve` runs it."""
    if choice == ModelChoice():
        lineup = line_up(settings)
    else:
        named = choice.model or line_up(settings).first.model
        lineup = size_up(
            replace(read_site(settings), is_alone=True), choice.model_copy(update={"model": named})
        )
    if is_shared and lineup.usual.get(lineup.first, 0) > psutil.virtual_memory().available:
        raise CommandError(f"{lineup.first.model} does not fit beside gatepost serve: stop that first")
    return lineup.first


def _try_apart(settings: Settings, candidate: Candidate, programme: Programme) -> Entry:
    name = candidate.model.rstrip("/").rpartition("/")[2]
    entry = Entry(name=name, model=_without_folders(candidate.model), place="built in")
    deaf = signal.SIGINT, signal.SIG_IGN
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), signal.signal, deaf) as pool:
        pid = pool.submit(os.getpid).result()
        pool.submit(reserve_space_for_footage, settings).result()
        try:
            return pool.submit(try_built_in, candidate, entry, programme).result()
        except BrokenExecutor:
            return entry.model_copy(update={"fault": "Its process died, perhaps for want of memory."})
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGKILL)
            raise


def _try_remote(name: str, engine: RemoteEngine, programme: Programme) -> Entry:
    address, is_here = urlsplit(engine.url), engine.endpoint.is_on_this_machine
    entry = Entry(
        name=name, model=_without_folders(engine.model), place="this machine" if is_here else "elsewhere"
    )
    process = listener_on(address.port or (443 if address.scheme == "https" else 80)) if is_here else None
    blindness = _blindness(engine)
    run_trial(engine, entry, programme, sees=not blindness, process=process)
    entry.notes += [blindness] if blindness and entry.speed else []
    entry.notes += [f"Allowed for: {meaning(quirk)}." for quirk in sorted(engine.record.quirks())]
    return entry


def _blindness(engine: RemoteEngine) -> str | None:
    if not engine.may_see_pictures:
        return "It may not be sent pictures."
    try:
        engine.generate("What is this?", [draw_frame(random.Random())], 1)
    except ModelError as error:
        return f"It took no picture. {outline(error)}"
    return None


def _without_folders(model: str) -> str:
    """A hub's name has one slash, and is kept whole."""
    return model if re.fullmatch(r"\w[\w.-]*/[^/\\]+", model) else re.split(r"[/\\]", model.rstrip("/"))[-1]
