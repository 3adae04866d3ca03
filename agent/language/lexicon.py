"""The parser's vocabulary: loads the phrases in `phrases/*.toml`, and finds the longest one at a word.

In those files a table is a `Tag`, a key is the value that its phrases have, and commas separate the phrases.
If two entries have the same phrase, the first wins. A phrase can use:

    (a|b)   either one
    [a|b]   either one, or nothing
    come*   every form of a verb
    dog+    a noun and its plural
    {name}  an entry of `phrases/shared.toml`
"""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from agent.language.sentence import Tag

_FILES = ("requests", "things", "grammar")
_IRREGULAR_PAST = {
    "bend": "bent", "break": "broke broken", "bring": "brought", "catch": "caught", "come": "came",
    "creep": "crept", "cut": "cut", "dig": "dug", "drink": "drank drunk", "drive": "drove driven",
    "eat": "ate eaten", "fall": "fell fallen", "fight": "fought", "freeze": "froze", "get": "got gotten",
    "go": "went gone", "hang": "hung", "have": "had", "hear": "heard", "hide": "hid hidden", "hold": "held",
    "kneel": "knelt", "leave": "left", "lie": "lay lain", "lose": "lost", "put": "put", "quit": "quit",
    "ride": "rode ridden", "ring": "rang rung", "run": "ran", "see": "saw seen", "send": "sent", "set": "set",
    "show": "showed shown", "shut": "shut", "sit": "sat", "sleep": "slept", "sneak": "sneaked snuck",
    "spend": "spent", "stand": "stood", "steal": "stole stolen", "stick": "stuck", "sweep": "swept",
    "swim": "swam", "swing": "swung", "take": "took taken", "tell": "told", "throw": "threw thrown",
    "wake": "woke", "wear": "wore worn",
}  # fmt: skip
_GROUP = re.compile(r"\(([^()\[\]]*)\)|\[([^()\[\]]*)\]")
_SHORT_SYLLABLE = re.compile(r"(?:[^aeiou]*|qu)[aeiou][^aeiouwxy]")


@dataclass(frozen=True, slots=True)
class LexiconEntry:
    tag: Tag
    value: str
    base: str
    """The phrase with its nouns in the singular and its verbs in the -ing form."""
    is_past: bool


@dataclass(frozen=True, slots=True)
class Lexicon:
    phrases: Mapping[tuple[str, ...], LexiconEntry]
    longest: Mapping[str, int]
    """The length of the longest phrase that begins with each word."""

    def match(self, words: Sequence[str], at: int) -> tuple[LexiconEntry, int] | None:
        """Returns the longest phrase that starts at a word, and the index after it."""
        for end in range(min(len(words), at + self.longest.get(words[at], 0)), at, -1):
            if entry := self.phrases.get(tuple(words[at:end])):
                return entry, end
        return None


@cache
def load_lexicon() -> Lexicon:
    phrases: dict[tuple[str, ...], LexiconEntry] = {}
    shared = read_phrase_file("shared")
    for name in _FILES:
        for tag, table in read_phrase_file(name).items():
            for value, patterns in table.items():
                for pattern in patterns.format_map(shared).split(","):
                    for phrase in _alternatives(pattern):
                        for words, base, is_past in _inflections(phrase.split()):
                            phrases.setdefault(words, LexiconEntry(Tag(tag), value, " ".join(base), is_past))
    longest = {words[0]: len(words) for words in sorted(phrases, key=len)}
    return Lexicon(phrases, longest)


def read_phrase_file(name: str) -> dict[str, Any]:
    return tomllib.loads((files("agent.language") / "phrases" / f"{name}.toml").read_text("utf-8"))


def _alternatives(pattern: str) -> list[str]:
    if not (group := _GROUP.search(pattern)):
        return [pattern]
    options = group[1].split("|") if group[1] else [*group[2].split("|"), ""]
    before, after = pattern[: group.start()], pattern[group.end() :]
    return list(dict.fromkeys(each for option in options for each in _alternatives(before + option + after)))


def _inflections(words: Sequence[str]) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], bool]]:
    """Yields each form of a phrase, with its base form and whether it is in the past tense."""
    if not words:
        yield (), (), False
        return
    stem = words[0].rstrip("*+")
    base, present, past = stem, [stem], []
    if words[0].endswith("+"):
        present.append(_with_s(stem))
    elif words[0].endswith("*"):
        base, past = _participle(stem), _past(stem)
        present += ["has" if stem == "have" else _with_s(stem), base]
    for rest, rest_base, is_past in _inflections(words[1:]):
        for form in (*present, *past):
            yield (form, *rest), (base, *rest_base), is_past or form not in present


def _with_s(word: str) -> str:
    if word.endswith(("s", "x", "z", "ch", "sh")) or word == "go":
        return f"{word}es"
    return f"{word[:-1]}ies" if re.search("[^aeiou]y$", word) else f"{word}s"


def _participle(verb: str) -> str:
    if verb.endswith("ie"):
        return f"{verb[:-2]}ying"
    if verb.endswith("e") and not verb.endswith("ee"):
        return f"{verb[:-1]}ing"
    return f"{verb}{verb[-1]}ing" if _SHORT_SYLLABLE.fullmatch(verb) else f"{verb}ing"


def _past(verb: str) -> list[str]:
    if verb in _IRREGULAR_PAST:
        return _IRREGULAR_PAST[verb].split()
    if verb.endswith("e"):
        return [f"{verb}d"]
    if re.search("[^aeiou]y$", verb):
        return [f"{verb[:-1]}ied"]
    return [f"{_participle(verb).removesuffix('ing')}ed"]
