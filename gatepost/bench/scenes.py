"""Reads a folder of labelled clips into pictures with a question each."""

from pathlib import Path

from pydantic import BaseModel, StrictBool, TypeAdapter, ValidationError

from agent.looking.files import scene_in_file
from camera.detection import Detector
from camera.pictures import snapshot
from gatepost.bench.tasks import SceneQuestion
from gatepost.errors import CommandError

FILE_NAME = "truth.json"
MOST_QUESTIONS = 1000


class _Question(BaseModel):
    text: str
    at: float
    answer: StrictBool


class _Clip(BaseModel):
    file: str
    questions: list[_Question] = []


def read_scenes(folder: Path) -> list[SceneQuestion]:
    path = folder / FILE_NAME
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
    if not 0 < len(asked) <= MOST_QUESTIONS:
        raise CommandError(f"{path} must have from 1 to {MOST_QUESTIONS:,} questions, not {len(asked):,}")
    return [
        SceneQuestion(
            snapshot(scene_in_file(file, each.at, _no_detector).rgb, 0).jpeg, each.text, each.answer
        )
        for file, each in asked
    ]


def _no_detector() -> Detector:
    raise AssertionError("Only the engine is being judged")
