"""How many labelled questions and rules are read rightly, and how quickly.

`sentences/README.md` describes the batches. A reading is silently wrong if its status is `understood` and any
of its keys differs from the label.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from agent.inference.requests import InferenceClient, InferenceRequest, ResultT
from agent.language.parser import parse
from agent.query.reading import Choice
from agent.understanding.service import understand
from benchmarks.hardware import peak_rss_mb, report
from benchmarks.language_scoring import BATCHES, Case, Outcome, Verdict, judge, load_batch, score

MIN_RIGHT = 0.9
MAX_PARSER_MS = 20
MAX_MODEL_S = 10


@dataclass
class CountingClient:
    """Counts the requests that a model answers. One that is too small for a request returns None."""

    client: InferenceClient
    requests: int = 0

    def submit(self, request: InferenceRequest[ResultT]) -> ResultT:
        self.requests += 1
        result = self.client.submit(request)
        self.requests -= result is None
        return result


def tally(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(each.verdict for each in outcomes)
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in get_args(Verdict))
    return f"{counts['right'] / len(outcomes):.1%} of {len(outcomes)}: {parts}"


def tally_groups(outcomes: Sequence[Outcome]) -> dict[str, str]:
    groups = {
        "all": outcomes,
        "questions": [each for each in outcomes if not each.case.is_rule],
        "rules": [each for each in outcomes if each.case.is_rule],
    }
    for language in sorted({each.case.language for each in outcomes}):
        groups[language] = [each for each in outcomes if each.case.language == language]
    return {name: tally(group) for name, group in groups.items() if group}


def describe_misses(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for each in sorted(outcomes, key=lambda each: each.verdict):
        if each.verdict != "right":
            case = each.case
            reader = f"{case.labelled['as']} by the {each.parsed.source}"
            yield f"{each.verdict}, {reader} ({case.site}): {case.text}"
            for key, found in each.differences.items():
                yield f"    {key}: read {found}; labelled {case.labelled.get(key, '(default)')}"
            yield from (f"    choice: {choice.label}" for choice in each.parsed.choices)


def has_right_choice(outcome: Outcome, choices: Sequence[Choice]) -> bool:
    case = outcome.case
    picked = (parse(each.text, case.context, case.expect, outcome.state) for each in choices)
    return any(judge(case, parsed)[0] == "right" for parsed in picked)


def tally_suggestions(alone: Sequence[Outcome], with_model: Sequence[Outcome]) -> str:
    """Counts the sentences to which a model added choices."""
    found = Counter(
        has_right_choice(after, added)
        for before, after in zip(alone, with_model, strict=True)
        if (added := [each for each in after.parsed.choices if each not in before.parsed.choices])
    )
    return f"{found[True]} sentences got the right one from a model, and {found[False]} got only wrong ones"


def score_with_model(cases: Sequence[Case]) -> tuple[list[Outcome], list[float]]:
    """Scores with the models of the current settings. Also returns the time of each model's reading."""
    from gatepost.models import ModelRegistry
    from gatepost.settings import load_settings

    client = CountingClient(ModelRegistry(load_settings()).inference)
    outcomes, seconds = [], []
    for outcome in score(cases, lambda text, context, *rest: understand(text, context, client, *rest)):
        outcomes.append(outcome)
        if client.requests:
            seconds.append(outcome.seconds)
        client.requests = 0
    return outcomes, seconds


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("batches", nargs="*", type=Path, help="the default is every batch in sentences/")
    arguments.add_argument("--model", action="store_true", help="let a model read what the parser cannot")
    arguments.add_argument("--show", action="store_true", help="list each miss, with the keys that differ")
    options = arguments.parse_args()
    cases = [case for path in options.batches or sorted(BATCHES.glob("*.json")) for case in load_batch(path)]
    if not cases:
        sys.exit("There are no sentences to score")
    first_use_ms = 1000 * max(each.seconds for each in score(cases, parse))  # It loads the word lists.
    outcomes = list(score(cases, parse))
    p50, p99, slowest = np.percentile([each.seconds * 1000 for each in outcomes], (50, 99, 100))
    timings = {"parser": f"p50 {p50:.1f} ms, p99 {p99:.1f} ms, max {slowest:.1f} ms"}
    timings["first use"] = f"up to {first_use_ms:.0f} ms, while a word list loads"
    is_quick, target = p99 <= MAX_PARSER_MS, f"the parser's p99 within {MAX_PARSER_MS} ms"
    if options.model:
        alone, (outcomes, seconds) = outcomes, score_with_model(cases)
        timings |= {"parser alone": tally(alone), "suggestions": tally_suggestions(alone, outcomes)}
        first, *later = seconds or [0.0]
        timings["model"] = f"{len(seconds)} sentences; the first took {first:.1f} s, with loading"
        if later:
            timings["model"] += f"; then p50 {np.median(later):.1f} s, max {max(later):.1f} s"
        timings["peak memory"] = f"{peak_rss_mb():,.0f} MB"
        is_quick &= max(later, default=0) <= MAX_MODEL_S
        target += f", and a loaded model's reading within {MAX_MODEL_S} s"
    if options.show:
        for line in describe_misses(outcomes):
            print(line)
    counts = Counter(each.verdict for each in outcomes)
    asked_back = [each for each in outcomes if each.verdict == "asked back"]
    num_offered = sum(has_right_choice(each, each.parsed.choices) for each in asked_back)
    choices = f"{num_offered} of the {len(asked_back)} asked back offer the right one"
    return report(
        tally_groups(outcomes) | {"choices": choices} | timings,
        f"{MIN_RIGHT:.0%} right, none silently wrong, {target}",
        met=counts["right"] >= MIN_RIGHT * len(outcomes) and not counts["silently wrong"] and is_quick,
    )


if __name__ == "__main__":
    sys.exit(main())
