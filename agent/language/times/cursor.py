"""A position in a list of words, which the grammar's functions move forward."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Concatenate, Generic, ParamSpec, TypeVar

_Value = TypeVar("_Value")
_Arguments = ParamSpec("_Arguments")

_NUMERIC_DATE = re.compile(r"\d{1,4}([./-])\d\d?\1\d{1,4}")
_PIECE = re.compile(r"\d+(?:st|nd|rd|th)(?![a-z])|\d+(?:[:./]\d+)*|[ap]m|[a-z]+|.", re.ASCII)


class Phrases(Generic[_Value]):
    """Phrases and their meanings. Each key lists phrases with "|" between them."""

    def __init__(self, meanings: Mapping[str, _Value]) -> None:
        entries = [(phrase.split(), value) for key, value in meanings.items() for phrase in key.split("|")]
        self.words = frozenset(word for words, _ in entries for word in words)
        self.by_first_word: dict[str, list[tuple[list[str], _Value]]] = {}
        for entry in sorted(entries, key=lambda each: -len(each[0])):
            self.by_first_word.setdefault(entry[0][0], []).append(entry)


@lru_cache(maxsize=512)
def _listed(phrases: str) -> Phrases[str]:
    return Phrases({phrase: phrase for phrase in phrases.split("|")})


def _pieces(word: str) -> list[str]:
    """Splits a word that begins with a figure, as "9:30pm" into "9:30" and "pm". A date stays whole."""
    return _PIECE.findall(word) if word[:1].isdigit() and not _NUMERIC_DATE.fullmatch(word) else [word or "_"]


class Cursor:
    """Reads the pieces of some words from left to right.

    `is_time` says that the words are known to be a time, so "5" or "may" needs nothing around it.
    """

    def __init__(self, words: Sequence[str], *, is_time: bool = False) -> None:
        self.at, self.is_time, self._words = 0, is_time, words
        self._pieces: list[str] = []
        self._word_indexes: list[int] = []
        for index, word in enumerate(words):
            pieces = _pieces(word)
            self._pieces += pieces
            self._word_indexes += [index] * len(pieces)
        self._pieces.append("")  # It marks the end.
        self._word_indexes.append(len(words))

    @property
    def is_done(self) -> bool:
        return not self._pieces[self.at]

    @property
    def word_index(self) -> int:
        return self._word_indexes[self.at]

    @property
    def is_inside_word(self) -> bool:
        return self.at > 0 and self._word_indexes[self.at - 1] == self.word_index

    def peek(self, ahead: int = 0) -> str:
        """Returns a piece near the position, or "" past either end."""
        at = self.at + ahead
        return self._pieces[at] if 0 <= at < len(self._pieces) else ""

    def pick(self, phrases: Phrases[_Value]) -> _Value | None:
        """Moves past the longest of the phrases that is next, and returns its meaning."""
        for words, value in phrases.by_first_word.get(self._pieces[self.at], ()):
            if self._pieces[self.at : self.at + len(words)] == words:
                self.at += len(words)
                return value
        return None

    def take(self, phrases: str) -> str:
        """Moves past the longest of the phrases that is next, and returns it, or "" if none is."""
        listed = _listed(phrases)
        return (self.pick(listed) or "") if self._pieces[self.at] in listed.by_first_word else ""

    def sees(self, phrases: str) -> bool:
        """Whether one of the phrases is next."""
        start = self.at
        found, self.at = self.take(phrases), start
        return bool(found)

    def foresees(self, read: Callable[["Cursor"], object]) -> bool:
        """Whether a grammar function would find something next."""
        start = self.at
        found, self.at = read(self), start
        return bool(found)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Moves past the next piece if the whole of it matches."""
        if found := pattern.fullmatch(self._pieces[self.at]):
            self.at += 1
        return found

    def text_from(self, start: int) -> str:
        """Returns the words from an earlier position up to this one."""
        return " ".join(self._words[self._word_indexes[start] : self._word_indexes[self.at - 1] + 1])


def backtracks(
    read: Callable[Concatenate[Cursor, _Arguments], _Value | None],
) -> Callable[Concatenate[Cursor, _Arguments], _Value | None]:
    """Makes a grammar function leave the cursor where it was, if it returns None."""

    @wraps(read)
    def attempt(cursor: Cursor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value | None:
        start = cursor.at
        if (found := read(cursor, *args, **kwargs)) is None:
            cursor.at = start
        return found

    return attempt
