"""Chooses the language of a sentence, and glosses it phrase by phrase."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from agent.language.translation.glossary import LANGUAGES, Glossary, Phrase, Piece, load_glossary
from agent.language.translation.names import join_names
from agent.language.translation.spelling import correct_typo, load_dictionary, one_letter_away, respell

MAX_TYPOS = 4
"""The most words of one sentence that are looked up as typing mistakes."""

_ONLY_ENGLISH = frozenset(
    {"the", "is", "did", "any", "anyone", "someone", "when", "if", "how", "what", "were", "at", "of", "there"}
)
"""Words that settle most English sentences before any glossary is loaded."""
_NUMBER = re.compile(r"\d+(?:[-:./,]\d+)*|[-,]")
_VEHICLE = re.compile(r"\b(?:car|van|truck|vehicle|motorcycle|bicycle|bus|suv|taxi|tractor)(?:e?s)?\b")


@dataclass(frozen=True, slots=True)
class Translation:
    """A sentence as English words. It can be relied on only if `unknown` is empty."""

    language: str
    """A key of `LANGUAGES`, such as "es"."""
    words: tuple[str, ...]
    unknown: tuple[str, ...]
    """The words that the glossary lacks, or whose meaning the sentence leaves open."""


def load_glossaries() -> None:
    """Builds every table now, so that no sentence has to wait for one."""
    for code in LANGUAGES:
        _ = load_glossary(code).rewrites, load_dictionary(code)


def translate(
    words: Sequence[str], names: Iterable[Sequence[str]], is_english: Callable[[str], bool]
) -> Translation | None:
    """Translates a sentence, or returns None if it is in English or in no language that has a glossary.

    `words` and the owner's `names` are in lower case, without accents or apostrophes. Names stay as typed.
    """
    known_names = frozenset(tuple(name) for name in names if name)
    name_words = {word for name in known_names for word in name}
    telling = [word for word in words if word.isalpha() and word not in name_words]
    foreign = [word for word in telling if not is_english(word)]
    if len(foreign) <= sum(word in _ONLY_ENGLISH for word in telling):
        return None
    glossary = _choose_glossary(telling, set(foreign))
    if not glossary or _is_english_typo(telling, foreign, is_english):
        return None
    spelled = [
        part
        for word in words
        if word
        for part in ((word,) if word in name_words else respell(word, glossary))
    ]
    mistyped = [word for word in spelled if word not in glossary.words and word in foreign]
    corrected = {word: correct_typo(word, glossary) for word in mistyped[:MAX_TYPOS]}
    pieces = list(_split(tuple(corrected.get(word, word) for word in spelled), glossary, known_names))
    return _gloss(list(join_names(pieces, glossary, known_names)), glossary, known_names)


def _is_english_typo(words: Sequence[str], foreign: Sequence[str], is_english: Callable[[str], bool]) -> bool:
    """Whether the one foreign word among English ones is a letter from English, as in "stop alertes"."""
    has_english = any(len(word) > 3 and word not in foreign for word in words)
    return len(foreign) == 1 and has_english and any(map(is_english, one_letter_away(foreign[0])))


def _choose_glossary(words: Sequence[str], foreign: set[str]) -> Glossary | None:
    """Returns the glossary that knows the most words, if it explains them better than English does."""

    def known_words(glossary: Glossary) -> list[str]:
        return [word for word in words if respell(word, glossary)[-1] in glossary.words]

    glossary = max(map(load_glossary, LANGUAGES), key=lambda each: len(known_words(each)))
    known = known_words(glossary)
    evidence = foreign.intersection(known)
    only_english = set(words) - set(known) - foreign
    if 2 * len(evidence) < len(foreign) and len(evidence) < 3:
        return None
    if len(evidence) > 1:
        return glossary if len(evidence) > 2 * len(only_english) else None
    # One short word is as likely to be an English typing mistake, such as "wen" or "mit".
    (word,) = evidence
    is_telling = len(known) >= 3 or len(word) >= (4 if word in glossary.words else 6)
    is_telling |= word == words[0] == "und"  # As in the follow-up "und im Lager?".
    return glossary if is_telling and not only_english else None


def _split(words: Phrase, glossary: Glossary, names: frozenset[Phrase]) -> Iterator[Piece]:
    """Yields the pieces of a sentence. The longest wins, and a name wins over a phrase that cuts into it."""
    lengths = sorted({len(name) for name in names}, reverse=True)
    name_at = [
        next((words[at : at + length] for length in lengths if words[at : at + length] in names), ())
        for at in range(len(words))
    ]
    at = 0
    while at < len(words):
        phrase = glossary.longest_phrase(words, at)
        while cut := [
            inner
            for inner in range(1, len(phrase))
            if name_at[at + inner]
            and inner + len(name_at[at + inner]) + _is_channel(phrase, glossary) > len(phrase)
        ]:
            phrase = glossary.longest_phrase(words[: at + cut[0]], at)
        is_english_channel = _is_channel(phrase, glossary) and glossary.phrases[phrase].english == phrase[0]
        if len(phrase) + is_english_channel > len(name_at[at]):
            piece = Piece(phrase, glossary.phrases[phrase])
        else:
            piece = Piece(name_at[at] or words[at : at + 1], is_name=bool(name_at[at]))
        yield piece
        at += len(piece.words)


def _is_channel(phrase: Phrase, glossary: Glossary) -> bool:
    return bool(phrase) and glossary.phrases[phrase].section == "channel"


def _gloss(pieces: Sequence[Piece], glossary: Glossary, names: frozenset[Phrase]) -> Translation:
    name_words = {word for name in names for word in name}
    is_about_vehicles = any(piece.gloss and _VEHICLE.search(piece.gloss.english) for piece in pieces)
    places = {name: _gloss_name(name, glossary.code) for name in sorted(names)}
    kept: dict[str, Phrase] = {}
    sources: dict[str, Phrase] = {}
    unknown: list[str] = []
    english = []
    for piece in pieces:
        gloss: str | Phrase
        if piece.gloss and piece.gloss.section == "place":
            gloss = _choose_place(piece.words, piece.gloss.english.split("|"), places, is_about_vehicles)
        elif piece.gloss:
            gloss = piece.gloss.english
        elif _NUMBER.fullmatch(piece.words[0]) and len(piece.words) == 1:
            gloss = piece.words[0]
        elif piece.words[0].endswith("-"):  # Of a compound that is no name, only the last part counts.
            continue
        elif piece.is_name or piece.words[0] in name_words:
            gloss = piece.words
        else:
            unknown += piece.words
            continue
        if isinstance(gloss, tuple):
            # No rewrite may change a name, so a placeholder stands for it.
            kept[f"@{len(kept)}"], gloss = gloss, f"@{len(kept)}"
        sources |= dict.fromkeys(gloss.split(), piece.words)
        english.append(gloss)

    text = " ".join(" ".join(english).split())
    for rewrite in glossary.rewrites:
        text = rewrite.apply(text)

    words: list[str] = []
    for word in text.split():
        if word.isupper() or word.startswith("?"):
            unknown += sources.get(word.lstrip("?"), (word.lstrip("?").lower(),))
        else:
            words += kept.get(word, (word,))
    return Translation(glossary.code, tuple(words), tuple(dict.fromkeys(unknown)))


@lru_cache(maxsize=1024)
def _gloss_name(name: Phrase, language: str) -> frozenset[str]:
    """Returns the English words for the places in a name, such as "front" and "door" for "Haustür".

    The name may be in another language than the sentence, whose own is tried first.
    """
    for glossary in map(load_glossary, dict.fromkeys((language, *LANGUAGES))):
        spelled = tuple(part for word in name for part in respell(word, glossary))
        glosses = [piece.gloss for piece in _split(spelled, glossary, frozenset())]
        if places := [each.english.partition("|")[0] for each in glosses if each and each.section == "place"]:
            return frozenset(" ".join(places).split())
    return frozenset()


def _choose_place(
    typed: Phrase, meanings: list[str], names: dict[Phrase, frozenset[str]], is_about_vehicles: bool
) -> str | Phrase:
    """Returns the first meaning of a place that the owner has: its English, or the owner's name for it."""
    if is_about_vehicles:
        meanings = sorted(meanings, key=lambda meaning: not meaning.startswith("drive"))
    for meaning in meanings:
        wanted = set(meaning.split())
        if having := [name for name in names if wanted <= set(name)]:
            # A later meaning may be another place by itself, as the "store" of "Parts Store" is.
            return having[0] if len(having) == 1 and meaning != meanings[0] else meaning
        same = [name for name, english in names.items() if wanted == english or name == (f"{meaning}s",)]
        matching = same or [name for name, english in names.items() if wanted <= english]
        if len(matching) == 1:
            return matching[0]
    having = [name for name in names if set(typed) <= set(name)]  # As "Cour arrière" has "cour".
    return having[0] if len(having) == 1 else meanings[0]
