from dataclasses import dataclass

from vlm_engine.generation.prefill import PrefixCache

NO_IMAGES = range(0)


@dataclass
class FakeKVCache:
    """Takes one byte for each token."""

    length: int

    @property
    def nbytes(self):
        return self.length

    def snapshot(self):
        return self

    def fork(self, length):
        return FakeKVCache(length)


def put(cache, key):
    cache.put(tuple(key), FakeKVCache(len(key)))


def found(cache, key, image_span=NO_IMAGES):
    kv = cache.find(tuple(key), image_span)
    return kv.length if kv else 0


def test_a_cache_that_can_rewind_serves_any_common_prefix():
    cache = PrefixCache(1000, can_rewind=True)
    put(cache, "a" * 20 + "b" * 20)
    assert [found(cache, key) for key in ("a" * 20 + "c", "a" * 20 + "b" * 30, "a" * 5)] == [20, 40, 0]


def test_a_checkpoint_serves_only_prompts_that_begin_with_all_of_it():
    cache = PrefixCache(1000, can_rewind=False)
    put(cache, "a" * 20)
    put(cache, "a" * 20 + "b" * 20)
    assert [found(cache, key) for key in ("a" * 19 + "c", "a" * 20 + "b" * 19 + "c")] == [0, 20]
    assert cache.longest_match(tuple("a" * 20 + "b" * 19 + "c")) == 39


def test_a_prefix_never_ends_inside_an_image():
    cache = PrefixCache(1000, can_rewind=True)
    put(cache, "a" * 20 + "p" * 10)
    assert found(cache, "a" * 20 + "p" * 30, range(20, 50)) == 20
    assert found(cache, "a" * 20 + "p" * 10 + "q", range(20, 30)) == 30


def test_the_least_recently_used_is_evicted_when_the_cache_is_full():
    cache = PrefixCache(100, can_rewind=True)
    put(cache, "a" * 40)
    put(cache, "b" * 40)
    found(cache, "a" * 40)
    put(cache, "c" * 40)
    put(cache, "d" * 101)
    assert [found(cache, letter * 40) for letter in "abcd"] == [40, 0, 40, 0]
    assert cache.nbytes == 80


def test_a_prefix_of_a_stored_prompt_takes_no_more_memory():
    cache = PrefixCache(100, can_rewind=True)
    for length in (20, 50, 30):
        put(cache, "a" * length)
    assert cache.nbytes == 50


def test_a_system_prompt_s_checkpoint_outlasts_the_frames_that_follow_it():
    cache = PrefixCache(100, can_rewind=False)
    put(cache, "s" * 20)
    for frame in "abcdef":
        assert found(cache, "s" * 20 + frame * 11) == 20
        put(cache, "s" * 20 + frame * 10)
