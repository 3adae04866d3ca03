"""Tests that a model gives sensible answers on this machine, and falls back to the next model if not.

A model that was converted wrongly usually fails even the simplest question.
"""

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


def run_once(engine: Engine, priority: int = 0) -> str:
    """Returns `PASSED`, or what went wrong. It runs once for each version of the model and the runtime."""
    hub.fetch(engine.model)
    if saved := saved_result(engine):
        return saved
    result = _run_test(engine, priority) or PASSED
    engine.drop_caches()
    if path := _result_path(engine):
        _write(path, result)
    return result


def save_error(model: str, error: str | None) -> None:
    """Saves why a model could not be used, or clears that. Unlike a failed test, it does not stop a retry."""
    if error:
        _write(_error_path(model), error)
    elif _error_path(model).exists():
        _error_path(model).unlink(missing_ok=True)


def last_error(model: str) -> str | None:
    """Returns what `save_error` saved."""
    return _error_path(model).read_text(errors="replace") if _error_path(model).is_file() else None


def saved_result(engine: Engine) -> str | None:
    """Returns the result of an earlier `run_once`, if there is one."""
    path = _result_path(engine)
    result = path.read_text(errors="replace") if path and path.is_file() else ""
    is_valid = result == PASSED or result.startswith("asked for")  # Anything else is a damaged file.
    return result if is_valid else None


def forget(model: str) -> None:
    """Deletes a model's saved results and error."""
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
        log.warning("Cannot save the result of a self-test: %s", error)


def _result_path(engine: Engine) -> Path | None:
    if (folder := hub.find(engine.model)) is None:
        return None
    checkpoint, options = Checkpoint(engine.model, folder), engine.options
    runtime = [version("mlx"), version("mlx-vlm"), kernels_setting()]
    key = json.dumps([_FORMAT, checkpoint.fingerprint(), options.weight_bits, options.draft_model, runtime])
    name = f"{checkpoint.build_name('verdict')}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return hub.cache_folder() / "self-tests" / name


def _run_test(engine: Engine, priority: int) -> str | None:
    """Asks two simple questions, and describes the first wrong answer."""
    from PIL import Image, ImageDraw

    engine.load(priority)
    if not engine.takes_pictures:
        for country, city in _CAPITALS.items():
            text = engine.generate(f"What is the capital of {country}?", (), _TOKENS, priority=priority).text
            if city not in text.lower():
                return f"asked for the capital of {country}, it said {text[:60]!r}"
        return None
    for colour in _COLOURS:
        image = Image.new("RGB", (224, 224), "white")
        ImageDraw.Draw(image).ellipse((32, 32, 192, 192), colour)
        question = "What colour is the circle? Give a very brief answer."
        text = engine.generate(question, [image], _TOKENS, priority=priority).text
        if [each for each in _COLOURS if each in re.findall(r"\w+", text.lower())] != [colour]:
            return f"asked for the colour of a {colour} circle, it said {text[:60]!r}"
    return None


def load_first_working(candidates: Sequence[ModelCandidate], priority: int = 0) -> Engine:
    """Loads the first model that passes its self-test, and logs a warning for each one skipped.

    If none works, it raises the first one's error.
    """
    errors: list[ModelError] = []
    remaining = list(candidates)
    while remaining:
        candidate = remaining.pop(0)
        engine = Engine(candidate.model, candidate.options)
        try:
            _load_and_test(engine, priority)
        except (Cancelled, EngineBusy):
            raise
        except DownloadFailed as error:
            errors.append(error)
            remaining = _after_failed_download(candidate.model, remaining)
        except ModelError as error:
            errors.append(error)
            save_error(engine.model, str(error))
        else:
            save_error(engine.model, None)
            for skipped in errors:
                log.warning("%s. Using %s instead.", skipped, engine.model)
            return engine
        engine.unload()
    raise errors[0] if errors else ModelError("There is no model to choose from")


def _after_failed_download(model: str, remaining: list[ModelCandidate]) -> list[ModelCandidate]:
    """Returns the candidates that may still be tried after the download of `model` failed.

    A network or disk error is no reason to switch models, unless this model had already failed for another
    reason. The same model may be listed again without its drafter, whose download may be the one that failed.
    """
    had_failed = last_error(model) is not None
    return [each for each in remaining if (had_failed or each.model == model) and hub.is_cached(each.model)]


def _load_and_test(engine: Engine, priority: int) -> None:
    if (result := run_once(engine, priority)) != PASSED:
        raise ModelError(f"Model {engine.model} failed its self-test: {result}")
    engine.load(priority)
