from dataclasses import dataclass

from vlm_engine.generation.prefill import PrefixCache

NO_PICTURES = range(0)


@dataclass
class Context:
    """A byte a token."""

    length: int

    @property
    def nbytes(self):
        return self.length

    def shelve(self):
        return self

    def fork(self, length):
        return Context(length)


def keep(cache, key):
    cache.keep(tuple(key), Context(len(key)))


def found(cache, key, pictures=NO_PICTURES):
    context = cache.find(tuple(key), pictures)
    return context.length if context else 0


def test_a_cache_that_rewinds_serves_any_shared_start():
    cache = PrefixCache(1000, rewinds=True)
    keep(cache, "a" * 20 + "b" * 20)
    assert [found(cache, key) for key in ("a" * 20 + "c", "a" * 20 + "b" * 30, "a" * 5)] == [20, 40, 0]


def test_a_checkpoint_serves_only_prompts_that_begin_with_all_of_it():
    cache = PrefixCache(1000, rewinds=False)
    keep(cache, "a" * 20)
    keep(cache, "a" * 20 + "b" * 20)
    assert [found(cache, key) for key in ("a" * 19 + "c", "a" * 20 + "b" * 19 + "c")] == [0, 20]
    assert cache.parting(tuple("a" * 20 + "b" * 19 + "c")) == 39


def test_no_part_of_a_picture_is_served():
    cache = PrefixCache(1000, rewinds=True)
    keep(cache, "a" * 20 + "p" * 10)
    assert found(cache, "a" * 20 + "p" * 30, range(20, 50)) == 20
    assert found(cache, "a" * 20 + "p" * 10 + "q", range(20, 30)) == 30


def test_the_least_recently_used_goes_when_the_bytes_run_out():
    cache = PrefixCache(100, rewinds=True)
    keep(cache, "a" * 40)
    keep(cache, "b" * 40)
    found(cache, "a" * 40)
    keep(cache, "c" * 40)
    keep(cache, "d" * 101)
    assert [found(cache, letter * 40) for letter in "abcd"] == [40, 0, 40, 0]
    assert cache.nbytes == 80


def test_a_start_that_is_kept_already_costs_nothing_more():
    cache = PrefixCache(100, rewinds=True)
    for length in (20, 50, 30):
        keep(cache, "a" * length)
    assert cache.nbytes == 50


def test_a_system_prompt_s_checkpoint_outlasts_the_frames_that_follow_it():
    cache = PrefixCache(100, rewinds=False)
    keep(cache, "s" * 20)
    for frame in "abcdef":
        assert found(cache, "s" * 20 + frame * 11) == 20
        keep(cache, "s" * 20 + frame * 10)
