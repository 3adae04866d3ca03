"""The labelled sentences that the parser was developed with. A change must not read fewer of them rightly."""

from collections import Counter

import pytest

from agent.language.parser import parse
from benchmarks.language_scoring import BATCHES, load_batch, score

MIN_RIGHT, MAX_SILENTLY_WRONG = 3381, 26


@pytest.mark.slow
def test_no_fewer_are_read_rightly_and_no_more_are_silently_wrong():
    cases = [case for path in sorted((BATCHES / "learned").glob("*.json")) for case in load_batch(path)]
    verdicts = Counter(each.verdict for each in score(cases, parse))
    assert verdicts["right"] >= MIN_RIGHT
    assert verdicts["silently wrong"] <= MAX_SILENTLY_WRONG
