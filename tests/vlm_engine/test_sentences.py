import pytest

from vlm_engine.sentences import find_nearest


@pytest.mark.real_models
def test_the_nearest_sentence_has_the_same_meaning_in_another_language():
    patterns = ["Were there any {things} {when}?", "How many {things} were there {when}?"]
    slots = [
        [{"things": things} for things in ("cars", "people", "dogs")],
        [{"when": when} for when in ("today", "yesterday")],
    ]
    (nearest, similarity), (_, next_best) = find_nearest(
        "Quanti cani c'erano ieri?\udce9", patterns, slots, 0
    )
    assert nearest == "How many dogs were there yesterday?"
    assert similarity > max(next_best, 0.8)
