"""Checks that a model, as it runs here, can see and can write. A wrong conversion usually can do neither."""

import hashlib
import json
import logging
import os
import re
from importlib.metadata import version
from pathlib import Path

from common.files import write_private
from vlm_engine import hub
from vlm_engine.engine import Engine
from vlm_engine.hub.checkpoint import Checkpoint

log = logging.getLogger(__name__)

PASSED = "passed"
_FORMAT = 1  # Raise this when the test changes.
_COLOURS = ("red", "blue")
_CAPITALS = {"France": "paris", "Japan": "tokyo"}
_TOKENS = 24


def verdict(engine: Engine, priority: int = 0) -> str:
    """`PASSED`, or what went wrong. It is tested once for each version of the model and of the runtime."""
    hub.fetch(engine.model)
    if known := known_verdict(engine):
        return known
    found = _find_fault(engine, priority) or PASSED
    engine.drop_caches()
    if path := _record(engine):
        _write(path, found)
    return found


def note_fault(model: str, fault: str | None) -> None:
    """Why it last could not be used, if it could not. Unlike a verdict, this never keeps it from a try."""
    if fault:
        _write(_fault_record(model), fault)
    elif _fault_record(model).exists():
        _fault_record(model).unlink(missing_ok=True)


def last_fault(model: str) -> str | None:
    return _fault_record(model).read_text(errors="replace") if _fault_record(model).is_file() else None


def known_verdict(engine: Engine) -> str | None:
    path = _record(engine)
    found = path.read_text(errors="replace") if path and path.is_file() else ""
    return found if found == PASSED or found.startswith("asked for") else None  # Anything else is damage.


def forget(model: str) -> None:
    for path in (hub.cache_folder() / "self-tests").glob("*"):
        if path.name.startswith(Checkpoint(model, Path()).label("verdict")):
            path.unlink(missing_ok=True)


def _fault_record(model: str) -> Path:
    return hub.cache_folder() / "self-tests" / f"{Checkpoint(model, Path()).label('verdict')}-fault"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, text.encode(errors="replace"))
    except OSError as error:
        log.warning("Cannot keep the result of a self-test: %s", error)


def _record(engine: Engine) -> Path | None:
    if (folder := hub.find(engine.model)) is None:
        return None
    checkpoint, options = Checkpoint(engine.model, folder), engine.options
    runtime = [version("mlx"), version("mlx-vlm"), os.environ.get("GATEPOST_KERNELS") or "auto"]
    key = json.dumps([_FORMAT, checkpoint.stamps(), options.weight_bits, options.draft_model, runtime])
    name = f"{checkpoint.label('verdict')}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return hub.cache_folder() / "self-tests" / name


def _find_fault(engine: Engine, priority: int) -> str | None:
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
