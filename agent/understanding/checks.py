"""Decides whether a model could help with a sentence, and checks a model's reading against that sentence."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from agent.query.filter import Filter
from agent.query.question import Intent, Question
from agent.query.reading import Form, Parsed
from agent.understanding.draft import MAX_SENTENCE_CHARS

MAX_GLOSSED_WORDS = 24
MAX_UNKNOWN_IN_KNOWN_LANGUAGE = 2

_FOREIGN_WORDS = frozenset(
    """
    el los las del una que hay hubo cuando alguien ayer hoy le les des une est qui quand hier dans sur
    der das den dem ein eine ist wenn jemand wie viele wann gestern heute und
    il gli di della nel nella sul se un che ci sono stato quando quante quanti qualcuno ieri oggi
    os na houve tem teve quantos quantas ontem hoje het een er op als iemand hoeveel wanneer gisteren vandaag
    det var om hur hvor hvis nogen noen och og jest czy ile gdy kiedy wczoraj je byl kolik kdy
    fost cineva daca bir ada yang apakah berapa kemarin onko oliko jos
    """.split()  # noqa: SIM905
)
"""Common words of other languages that are written in plain Latin letters."""
_WORD = re.compile(r"[^\W\d_]+(?:['\N{RIGHT SINGLE QUOTATION MARK}-][^\W\d_]+)*")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{4}")
"""Thai, Japanese and Chinese have no spaces between words."""
_KEYBOARD_MASH = re.compile(r"[^aeiouy]{4,}|.*(?:[^aeiouy]{6}|(.)\1\1).*")
_PLACE = re.compile(r"\b(?:in|into|inside|at|on|by|near|behind|outside) (?:the|my|our) (\w+)")
_ALIKE = {Intent.WHETHER: Intent.LIST}
"""Both kinds of answer say whether there were any, and show them."""


@dataclass(frozen=True, slots=True)
class UnclearSentence:
    """A sentence that the parser did not understand, with what it did read."""

    text: str
    partial: Parsed
    parse: Callable[[str], Parsed]
    """Reads another sentence in this one's place."""

    @property
    def words(self) -> list[str]:
        return _WORD.findall(self.text.lower())

    @property
    def is_foreign(self) -> bool:
        """Whether it seems to be in another language. An accent in one word, as in "café", is not enough."""
        words, unknown = self.words, len(self.partial.unknown_words)
        signs = sum(word in _FOREIGN_WORDS or not word.isascii() for word in words)
        has_signs = signs > 1 or (signs == 1 and unknown > 1)
        return bool(_UNSPACED.search(self.text)) or (len(words) > 1 and has_signs)

    @property
    def is_nonsense(self) -> bool:
        """Whether it is too long for one sentence, or is neither mostly known words nor another language."""
        if len(self.text) > MAX_SENTENCE_CHARS or not self.words:
            return True
        is_mashed = any(map(_KEYBOARD_MASH.fullmatch, self._unknown))
        return not self.is_foreign and (is_mashed or 2 * len(self._unknown) > len(self.words))

    @property
    def names_unknown_place(self) -> bool:
        """Whether it names a place that the site lacks. A model could only guess which one is meant."""
        return not self.is_foreign and not self._unknown.isdisjoint(_PLACE.findall(self.text.lower()))

    @property
    def _unknown(self) -> set[str]:
        return {word for phrase in self.partial.unknown_words for word in _WORD.findall(phrase.lower())}

    def check(self, rewording: str) -> Parsed | None:
        """Reads a model's sentence. Returns None unless it is understood and keeps what the owner said."""
        if not rewording.isprintable() or not _has_same_numbers(self.text, rewording):
            return None
        parsed = self.parse(rewording)
        is_understood = parsed.status == "understood" and parsed.form is not None
        return parsed if is_understood and _keeps(parsed.form, self._surely_read()) else None

    def _surely_read(self) -> Form | None:
        """In a language that the parser does not know, it can misread any word but the owner's own names."""
        form = self.partial.form
        if form and self.is_foreign and len(self.partial.unknown_words) > MAX_UNKNOWN_IN_KNOWN_LANGUAGE:
            return Question(cameras=form.cameras, zones=form.zones, lines=form.lines)
        return form

    def words_to_gloss(self) -> list[str]:
        """Lists the words that a model must explain one by one, or none if there are too many."""
        # A foreign word may be spelt like an English one, so each of them is explained.
        unknown = self._unknown
        words = [word for word in self.words if self.is_foreign or unknown & set(re.split(r"\W", word))]
        return list(dict.fromkeys(words)) if len(words) <= MAX_GLOSSED_WORDS else []

    def is_explained_by(self, glosses: Mapping[str, str], form: Form) -> bool:
        """Whether putting each word's gloss in its place gives exactly this form.

        The parser accounts for every word of that sentence. So no word was dropped, and nothing was invented.
        """

        def gives_form(meanings: Mapping[str, str]) -> bool:
            glossed = _WORD.sub(lambda word: meanings.get(word[0].lower(), word[0]), self.text)
            parsed = self.parse(glossed)
            return parsed.status == "understood" and is_same_form(parsed.form, form)

        if not all(map(_WORD.search, glosses.values())) or not gives_form(glosses):
            return False
        # In an English sentence, to explain an unknown word as one that changes nothing is to ignore it.
        return self.is_foreign or not any(gives_form({**glosses, word: ""}) for word in glosses)


def is_same_form(first: Form | None, second: Form | None) -> bool:
    def normalised(form: Form | None) -> Form | None:
        if isinstance(form, Question):
            return form.model_copy(update={"intent": _ALIKE.get(form.intent, form.intent)})
        return form

    return normalised(first) == normalised(second)


def _keeps(form: Form | None, partial: Form | None) -> bool:
    """Whether a form has everything that the parser did read. Unknown words can only add to that."""
    if partial is None:
        return True
    # An unknown word may be what makes the sentence a rule, and a rule has no periods.
    names = type(form).model_fields if type(form) is type(partial) else set(Filter.model_fields) - {"periods"}
    for name in names:
        read, found = getattr(partial, name), getattr(form, name)
        if read == type(partial).model_fields[name].default:
            continue
        if name == "intent":
            is_kept = _ALIKE.get(read, read) in (Intent.LIST, found)
        elif name in ("condition", "prompt"):
            is_kept = set(_content_words(read)) <= set(_content_words(found))
        elif isinstance(read, tuple) and name not in ("hours", "periods"):
            is_kept = set(read) <= set(found)
        else:
            is_kept = read == found
        if not is_kept:
            return False
    return True


def _content_words(question: str) -> Sequence[str]:
    return [word for word in _WORD.findall(question.lower()) if word not in ("is", "are", "there", "a", "an")]


def _has_same_numbers(text: str, rewording: str) -> bool:
    """Whether no number was lost or made up. A sentence with no digits may have its numbers in words."""

    def numbers(sentence: str) -> set[int]:
        found = [int(each) for each in re.findall(r"\d+", re.sub(r"(?<=\d)[:.h]00\b", "", sentence))]
        return {number % 12 if number <= 24 else number for number in found}  # 23:00 is 11pm.

    return not numbers(text) or numbers(text) == numbers(rewording)
