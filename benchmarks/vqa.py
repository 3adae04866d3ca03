"""How often `look` is right, and how its probabilities hold, on the questions that it was developed with.

They are model-labelled, and are about other moments of the labelled clips and scikit-image's photographs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import skimage

from agent.inference.requests import Priority
from agent.vision.scene import scene_in_file
from agent.vision.vqa import YesNoScorer, answer_question
from benchmarks.hardware import report
from gatepost.models import ModelRegistry
from gatepost.settings import load_settings

MIN_SCORE = 0.85
BANDS = (0, 0.1, 0.3, 0.7, 0.9, 1.01)


def main() -> int:
    settings = load_settings()
    if settings.footage is None:
        sys.exit("Set GATEPOST_FOOTAGE to the folder of labelled clips")
    models, outcomes = ModelRegistry(settings), []
    for entry in json.loads(Path(__file__).with_suffix(".json").read_text()):
        is_clip = (path := settings.footage / entry["file"]).exists()
        path = path if is_clip else Path(skimage.__file__).with_name("data") / entry["file"]
        scene = scene_in_file(path, entry["at"], lambda: models.detector(None))
        judge = YesNoScorer(models.inference, Priority.INTERACTIVE)
        for question, truth in [(q, word == "yes") for word in ("yes", "no") for q in entry[word]]:
            verdict = answer_question(scene, question, judge)
            mark = 0.5 if verdict.answer is None else float(verdict.answer == truth)
            outcomes.append((is_clip, mark, verdict.probability, truth))
            if mark < 1:
                print(
                    f"{path.name} at {entry['at']}: {question} {truth}, {verdict.score:+.2f}",
                    file=sys.stderr,
                )
    is_clip, marks, chances, truths = map(np.array, zip(*outcomes, strict=True))
    rows = {
        name: f"{marks[chosen].mean():.2f} of {chosen.sum()}, with {(marks[chosen] == 0.5).sum()} unsure"
        for name, chosen in (("clips", is_clip), ("photographs", ~is_clip))
    }
    for band, members in enumerate(np.digitize(chances, BANDS) == np.arange(1, len(BANDS))[:, None]):
        rows[f"{BANDS[band]:.1f} to {BANDS[band + 1]:.1f}"] = (
            f"{truths[members].sum()} of {members.sum()} are true"
        )
    return report(rows, f"a score of {MIN_SCORE}, where unsure counts half", met=marks.mean() >= MIN_SCORE)


if __name__ == "__main__":
    sys.exit(main())
