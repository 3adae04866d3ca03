"""Loads the glossary of a language. `glossaries/english.toml` describes the format."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from itertools import product
from typing import Any

LANGUAGES = {"es": "Spanish", "fr": "French", "de": "German"}
"""The name of each language, by its code. If two fit a sentence equally well, the earlier is chosen."""

Phrase = tuple[str, ...]

_CHOICE = re.compile(r"(\([^)]*\)|\[[^]]*\])")
_MACRO = re.compile(r"\{([A-Za-z_]+)\}")


@dataclass(frozen=True, slots=True)
class Gloss:
    english: str
    section: str


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of a sentence: a phrase with its gloss, a name, a number, or one unknown word."""

    words: Phrase
    gloss: Gloss | None = None
    is_name: bool = False


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Changes the order or the form of glossed words."""

    pattern: re.Pattern[str]
    replacement: str
    condition: re.Pattern[str] | None

    def apply(self, text: str) -> str:
        if self.condition and not self.condition.search(text):
            return text
        return " ".join(self.pattern.sub(self.replacement, text).split())


class Glossary:
    """The phrases of one language with their English, and the rewrites that put the English in order."""

    def __init__(self, code: str) -> None:
        self.code = code
        self._data = _read(code)
        self.elisions: list[str] = self._data.get("elisions", [])
        self.compound_endings: list[str] = self._data.get("compound_endings", [])
        self.place_endings: list[str] = self._data.get("place_endings", [])
        self.spellings: dict[str, str] = self._data.get("spellings", {})
        self.phrases = self._read_phrases()
        self.name_words = self._read_name_words()
        self.words = frozenset(word for phrase in self.phrases for word in phrase).union(self.name_words)
        self.max_phrase_words = max(map(len, self.phrases))

    def _read_phrases(self) -> dict[Phrase, Gloss]:
        written: dict[Phrase, Gloss] = {}
        inflected: dict[Phrase, Gloss] = {}
        clashes = []
        for section, entries in self._data["words"].items():
            for english, patterns in entries.items():
                gloss = Gloss(english, section)
                for pattern in patterns.split(","):
                    table = inflected if "{" in pattern else written
                    for phrase in _expand(_fill(pattern, self._data["endings"])):
                        if (other := table.setdefault(phrase, gloss)).english != english:
                            clashes.append(f"{' '.join(phrase)} ({other.english}, {english})")
        if clashes:
            raise ValueError(f"{self.code}.toml gives two meanings to: {'; '.join(clashes)}")
        return inflected | written

    def _read_name_words(self) -> dict[str, frozenset[str]]:
        """Returns the English words that each word can stand for in one of the owner's names."""
        found: dict[str, frozenset[str]] = {}
        for english, patterns in self._data["name_words"].items():
            for pattern in patterns.split(","):
                for (word,) in _expand(_fill(pattern, self._data["endings"])):
                    found[word] = found.get(word, frozenset()).union(english.split())
        return found

    @cached_property
    def rewrites(self) -> list[Rewrite]:
        shared = _read("english")
        macros = {
            section.upper(): "|".join(sorted(filter(None, entries), key=len, reverse=True))
            for section, entries in self._data["words"].items()
        }
        macros = {name: f"(?:{pattern})" for name, pattern in (macros | shared["patterns"]).items()}

        def whole_words(pattern: str) -> re.Pattern[str]:
            return re.compile(rf"(?<!\S)(?:{_fill(pattern, macros)})(?!\S)")

        return [
            Rewrite(whole_words(pattern), replacement, whole_words(condition[0]) if condition else None)
            for pattern, replacement, *condition in shared["first"] + self._data["rewrites"] + shared["last"]
        ]

    def longest_phrase(self, words: Phrase, start: int) -> Phrase:
        """Returns the longest phrase that begins at `start`, which is empty if there is none."""
        ends = range(min(len(words), start + self.max_phrase_words), start, -1)
        return next((words[start:end] for end in ends if words[start:end] in self.phrases), ())


@cache
def load_glossary(code: str) -> Glossary:
    return Glossary(code)


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "glossaries" / f"{name}.toml").read_text(encoding="utf-8"))


def _fill(pattern: str, macros: Mapping[str, str]) -> str:
    return _MACRO.sub(lambda match: _fill(macros[match[1]], macros), pattern)


def _expand(pattern: str) -> Iterator[Phrase]:
    """Yields each phrase that a pattern such as "[el] (coche|carro)[s]" stands for."""
    parts = [
        part[1:-1].split("|") + ([""] if part[0] == "[" else []) if part[0] in "([" else [part]
        for part in _CHOICE.split(pattern)
        if part
    ]
    for chosen in product(*parts):
        if phrase := tuple("".join(chosen).split()):
            yield phrase
