"""Answers a question about the present moment, from each camera's latest frame."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import reduce

from agent.ask.gaps import GAP_LABELS
from agent.ask.inspection import takes_yes_or_no, verdict_text, with_subject
from agent.ask.schemas import Answer, plain_answer
from agent.ask.wording import format_local, kinds_of, say_count
from agent.context import AppContext
from agent.language.visual_questions import parse_visual_question
from agent.language.vocabulary import KIND_OF_LABEL, ObjectKind, split_words
from agent.query.question import Intent, Question
from agent.search.engine import search_phrase
from agent.search.service import as_window
from agent.status import CoverageGap, camera_status
from agent.times import Span
from agent.vision.scene import Scene
from agent.vision.vqa import VisualQA, YesNoScorer, YesNoVerdict, decode_jpeg, frames_near
from camera.detection import Detector, DetectorError
from camera.snapshots import crop_image
from camera.types import FULL_FRAME, Box
from common.text import as_sentence, format_list

MAX_CAMERAS = 6
NOW_TOLERANCE = timedelta(minutes=1)
_IS_IT_THERE = re.compile(r"(?:is|are) (?:it|he|she|they)(?: still)?(?: there| here| around)?")
_ASKS_WHAT_IS_THERE = re.compile(
    r"(?:how many|count|number of|who|where|show)\b.*"
    r"|what(?:s| is| are| can you see| do you see)?(?: there| here| happening| going on| in view)?"
)

Counts = Mapping[ObjectKind, int]


@dataclass(frozen=True, slots=True)
class LiveVision:
    """What is needed to look at a camera's live image."""

    new_detector: Callable[[], Detector]
    """Called only when a question needs a detector, since it may have to be loaded."""
    latest_frame: Callable[[str], bytes | None] = lambda _: None
    """Returns the latest JPEG of the named camera, with its privacy masks applied."""


def _no_detector() -> Detector:
    raise DetectorError("There is no object detector")


NO_LIVE_VISION = LiveVision(_no_detector)


def answer_live(
    ctx: AppContext, scorer: YesNoScorer, vision: LiveVision, question: Question, now: datetime
) -> Answer:
    """Counts what is in the selected cameras' latest frames, or has the model answer yes or no."""
    cameras = [each for each in camera_status(ctx) if question.has_camera(each.name)]
    if not cameras or abs(now - ctx.clock()) > NOW_TOLERANCE:
        return plain_answer("I cannot say: I have no live picture to look at. Ask about a time in the past.")
    instant, gaps = Span(now, now), []
    verdicts, counts = dict[str, YesNoVerdict](), dict[str, Counts]()
    for index, camera in enumerate(cameras):
        can_look = camera.state in ("watching", "not_analysed") and index < MAX_CAMERAS
        if jpeg := vision.latest_frame(camera.name) if can_look else None:
            scene = live_scene(ctx, camera.name, question.zones, jpeg, now, vision.new_detector)
            if (verdict := _look(VisualQA(scene, scorer), question, camera.name)) is None:
                counts[camera.name] = _count(scene, scorer, question)
            else:
                verdicts[camera.name] = verdict
        else:
            reason = "not_watched" if camera.state == "watching" else camera.state
            gaps.append(CoverageGap(camera.name, instant, reason))
    headline, details = "I cannot say.", []
    if looked_at := [*verdicts, *counts]:
        headline = _say_verdicts(question, verdicts) if verdicts else _say_counts(question, counts)
        details = [f"That is from the picture on {format_list(looked_at)} at {format_local(now, ctx.zone)}."]
    missed = format_list([f"{gap.camera} ({GAP_LABELS[gap.reason].lower()})" for gap in gaps])
    gap_summary = f"Not looked at: {missed}." if gaps else ""
    is_counted = counts and not (question.names or question.except_names)
    return Answer(
        answer="\n".join(filter(None, [headline, *details, gap_summary])),
        headline=headline,
        details=details,
        gap_summary=gap_summary,
        window=as_window(instant, ctx.zone),
        windows=[as_window(instant, ctx.zone)],
        count=sum(sum(each.values()) for each in counts.values()) if is_counted else None,
        gaps=[gap.as_gap(ctx.zone) for gap in gaps],
        intent=Intent.NOW,
    ).with_notes(_notes(question))


def live_scene(
    ctx: AppContext,
    camera: str,
    zone_names: Sequence[str],
    jpeg: bytes,
    now: datetime,
    detector: Callable[[], Detector],
) -> Scene:
    """Makes a scene of a live frame, cropped to the rectangle around the named zones, if any."""
    config = ctx.camera_config(camera)
    zones = [zone for zone in config.layout.zones if zone.name in zone_names] if config else []
    corners = [Box(x, y, x, y) for zone in zones for x, y in zone.corners]
    region = reduce(Box.union, corners).expanded(0.1).clipped() if corners else FULL_FRAME
    return Scene(
        crop_image(decode_jpeg(jpeg), region),
        lambda: [crop_image(each, region) for each in frames_near(ctx, camera, now)],
        detector,
    )


def _notes(question: Question) -> list[str]:
    notes = [f'I cannot tell whether it is "{who}".' for who in (*question.names, *question.except_names)]
    asked = " ".join(split_words(question.prompt))
    if asked and not (takes_yes_or_no(asked) or _ASKS_WHAT_IS_THERE.fullmatch(asked)):
        notes.append(
            f'I did not answer "{question.prompt}": of a live picture I can only count, or say yes or no.'
        )
    return notes


def _look(vqa: VisualQA, question: Question, camera: str) -> YesNoVerdict | None:
    """Has the model answer the condition and the prompt, which must both hold. None if there is neither."""
    scores, asked = [], " ".join(split_words(question.prompt))
    if question.condition:
        score = vqa.answer(parse_visual_question(question.condition)).score
        scores.append(-score if question.negate_condition else score)
    if takes_yes_or_no(asked) and not _IS_IT_THERE.fullmatch(asked):
        nouns = [kind.one for kind in kinds_of(question.labels)]
        subject = search_phrase(question.condition) or (*nouns, *question.zones, camera)[0]
        prompt = parse_visual_question(with_subject(asked, f"the {subject}"))
        # The detector's count answers "is anyone there", and the condition may only repeat the prompt.
        is_plain_count = prompt.is_count_only and prompt.min_count == 1 and prompt.max_count == math.inf
        if not (is_plain_count and question.labels) and split_words(question.condition) != asked.split():
            scores.append(vqa.answer(prompt).score)
    return YesNoVerdict(min(scores)) if scores else None


def _count(scene: Scene, scorer: YesNoScorer, question: Question) -> Counts:
    if question.labels:
        vqa, kinds = VisualQA(scene, scorer), kinds_of(question.selected_labels)
        return {kind: sum(score > 0 for score in vqa.score_individuals(kind)) for kind in kinds}
    labels = (each.label for each in scene.objects if each.is_sure and each.label)
    return Counter(KIND_OF_LABEL[label] for label in labels if label not in question.except_labels)


def _say_verdicts(question: Question, verdicts: Mapping[str, YesNoVerdict]) -> str:
    best = max(verdicts.values(), key=lambda each: each.score)
    text = "Possibly." if best.answer and (question.names or question.except_names) else verdict_text(best)
    if len(verdicts) == 1 or best.answer is False:
        return text
    cameras = [name for name, each in verdicts.items() if each.answer == best.answer]
    return f"{text.rstrip('.')}, at {format_list(cameras)}."


def _say_counts(question: Question, counts: Mapping[str, Counts]) -> str:
    def describe(seen: Counts) -> str:
        return format_list([say_count(kind, count) for kind, count in seen.items()])

    def is_match(seen: Counts) -> bool:
        is_within = (
            max(question.min_count or 1, question.min_total)
            <= sum(seen.values())
            <= (question.max_count or math.inf)
        )
        return is_within and (all(seen.values()) or not question.together)

    busy = {name: seen for name, seen in counts.items() if any(seen.values())}
    text = "; ".join(f"{describe(seen)} at {name}" for name, seen in busy.items())
    if not busy:
        nothing = describe(next(iter(counts.values()))) or "no people, vehicles or animals"
        text = f"{nothing} at {format_list([*counts], 'or')}"
    is_yes_or_no = (
        takes_yes_or_no(question.prompt) or question.min_count or question.max_count or question.min_total
    )
    if not is_yes_or_no:  # This also answers "is the shop empty", to which "no, nobody" would be wrong.
        return f"I see {text}."
    verdict = "no" if not any(map(is_match, counts.values())) else "yes"
    if verdict == "yes" and (question.names or question.except_names):
        verdict = "possibly"
    return as_sentence(f"{verdict}, I see {text}")
