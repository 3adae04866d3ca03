"""The expert cache's eviction and prefetch policies."""

import numpy as np

from vlm_engine.moe.cache import EvictionPolicy, PrefetchPolicy

LAYERS, COUNT = 6, 8


def step(slots, layer, *rows):
    """Runs one layer, and returns how many of its experts were cached."""
    picks = np.array(rows, np.int32)
    slots.record(layer, picks)
    places = {key: slots.find(key) for key in (picks.ravel() + layer * COUNT).tolist()}
    held = [slot for slot in places.values() if slot is not None]
    slots.admit([key for key, slot in places.items() if slot is None], held)
    return len(held)


def test_a_cycle_that_is_longer_than_the_cache_still_hits():
    slots = EvictionPolicy(LAYERS, COUNT, LAYERS + 2)
    for token in range(40):  # Each layer has one favourite, and one that changes. An LRU would never hit.
        hits = sum(step(slots, layer, [0, 1 + token % 7]) for layer in range(LAYERS))
    assert hits >= LAYERS


def test_a_prompt_that_needs_every_expert_does_not_flush_the_favourites():
    slots = EvictionPolicy(LAYERS, COUNT, LAYERS + COUNT)
    for _, layer in np.ndindex(30, LAYERS):
        step(slots, layer, [3])
    for layer in range(LAYERS):
        step(slots, layer, *([token % COUNT] for token in range(800)))
    assert [step(slots, layer, [3]) for layer in range(LAYERS)] == [1] * LAYERS


def test_eviction_adapts_when_other_experts_become_popular():
    slots = EvictionPolicy(LAYERS, COUNT, LAYERS + 1)
    for favourite, tokens in ((0, 500), (5, 20)):
        for _ in range(tokens):
            hits = sum(step(slots, layer, [favourite]) for layer in range(LAYERS))
    assert hits == LAYERS


def test_a_busy_slot_is_never_given_away():
    slots = EvictionPolicy(LAYERS, COUNT, 3)
    first = slots.admit([0, 1, 2], [])
    assert slots.admit([8, 9], first[:2]) == first[2:]
    assert [slots.find(key) for key in (0, 1, 2, 8, 9)] == [*first[:2], None, first[2], None]


def test_only_ranks_that_have_proved_right_are_prefetched():
    policy, keys = PrefetchPolicy(), np.array([[4, 5, 6]], np.int32)
    assert policy.choose(keys, lambda _: True) == []
    for token in range(20):
        policy.record_picks({4, 5} if token % 2 else {4, 7})
        chosen = policy.choose(keys, lambda _: True)
    assert chosen == [4]
    policy.record_picks({4})
    assert policy.choose(keys, lambda key: key != 4) == []
