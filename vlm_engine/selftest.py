"""Tests that a model gives sensible answers on this machine, and otherwise falls back to the next."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from common.files import write_private
from vlm_engine import hub
from vlm_engine.config import ModelCandidate
from vlm_engine.engine import Engine
from vlm_engine.errors import Cancelled, DownloadFailed, EngineBusy, ModelError
from vlm_engine.hub.models import Checkpoint
from vlm_engine.process_settings import kernels_setting

log = logging.getLogger(__name__)

PASSED = "passed"
_FORMAT = 1  # Raise this when the test changes.
_COLOURS = ("red", "blue")
_CAPITALS = {"France": "paris", "Japan": "tokyo"}
_TOKENS = 24

# MERGED
# Checks that a model, as it runs here, can see and can write. A wrong conversion usually can do neither.


def run_once(engine: Engine, priority: int = 0) -> str:
    """`PASSED`, or what went wrong. It is tested once for each version of the model and of the runtime."""
    hub.fetch(engine.model)
    if known := saved_result(engine):
        return known
    found = _run_test(engine, priority) or PASSED
    engine.drop_caches()
    if path := _result_path(engine):
        _write(path, found)
    return found


def save_error(model: str, fault: str | None) -> None:
    """Why it last could not be used, if it could not. Unlike a verdict, this never keeps it from a try."""
    if fault:
        _write(_error_path(model), fault)
    elif _error_path(model).exists():
        _error_path(model).unlink(missing_ok=True)


def last_error(model: str) -> str | None:
    return _error_path(model).read_text(errors="replace") if _error_path(model).is_file() else None


def saved_result(engine: Engine) -> str | None:
    path = _result_path(engine)
    found = path.read_text(errors="replace") if path and path.is_file() else ""
    return found if found == PASSED or found.startswith("asked for") else None  # Anything else is damage.


def forget(model: str) -> None:
    for path in (hub.cache_folder() / "self-tests").glob("*"):
        if path.name.startswith(Checkpoint(model, Path()).build_name("verdict")):
            path.unlink(missing_ok=True)


def _error_path(model: str) -> Path:
    return hub.cache_folder() / "self-tests" / f"{Checkpoint(model, Path()).build_name('verdict')}-fault"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, text.encode(errors="replace"))
    except OSError as error:
        log.warning("Cannot keep the result of a self-test: %s", error)


def _result_path(engine: Engine) -> Path | None:
    if (folder := hub.find(engine.model)) is None:
        return None
    checkpoint, options = Checkpoint(engine.model, folder), engine.options
    runtime = [version("mlx"), version("mlx-vlm"), kernels_setting()]
    key = json.dumps([_FORMAT, checkpoint.fingerprint(), options.weight_bits, options.draft_model, runtime])
    name = f"{checkpoint.build_name('verdict')}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return hub.cache_folder() / "self-tests" / name


def _run_test(engine: Engine, priority: int) -> str | None:
    from PIL import Image, ImageDraw

    engine.load(priority)
    if not engine.takes_pictures:
        for country, city in _CAPITALS.items():
            text = engine.generate(f"What is the capital of {country}?", (), _TOKENS, priority=priority).text
            if city not in text.lower():
                return f"asked for the capital of {country}, it said {text[:60]!r}"
        return None
    for colour in _COLOURS:
        picture = Image.new("RGB", (224, 224), "white")
        ImageDraw.Draw(picture).ellipse((32, 32, 192, 192), colour)
        question = "What colour is the circle? Give a very brief answer."
        text = engine.generate(question, [picture], _TOKENS, priority=priority).text
        if [each for each in _COLOURS if each in re.findall(r"\w+", text.lower())] != [colour]:
            return f"asked for the colour of a {colour} circle, it said {text[:60]!r}"
    return None


# MERGED
# Goes down a list of models until one loads and passes its self-test.


def load_first_working(candidates: Sequence[ModelCandidate], priority: int = 0) -> Engine:
    """Logs a warning for each model that it passes over. If none will do, it raises the first one's fault."""
    faults: list[ModelError] = []
    remaining = list(candidates)
    while remaining:
        candidate = remaining.pop(0)
        engine = Engine(candidate.model, candidate.options)
        try:
            _load_and_test(engine, priority)
        except (Cancelled, EngineBusy):
            raise
        except DownloadFailed as error:
            faults.append(error)
            remaining = _left_after_failed_download(candidate.model, remaining)
        except ModelError as error:
            faults.append(error)
            save_error(engine.model, str(error))
        else:
            save_error(engine.model, None)
            for fault in faults:
                log.warning("%s. Using %s instead.", fault, engine.model)
            return engine
        engine.unload()
    raise faults[0] if faults else ModelError("There is no model to choose from")


def _left_after_failed_download(model: str, remaining: list[ModelCandidate]) -> list[ModelCandidate]:
    """A network or disk fault brings in no stand-in, and takes away none that an earlier fault brought in.

    The same model may be listed again without its drafter, whose download may be the one that failed.
    """
    had_failed = last_error(model) is not None
    return [each for each in remaining if (had_failed or each.model == model) and hub.is_cached(each.model)]


def _load_and_test(engine: Engine, priority: int) -> None:
    if (found := run_once(engine, priority)) != PASSED:
        raise ModelError(f"Model {engine.model} failed its self-test: {found}")
    engine.load(priority)
