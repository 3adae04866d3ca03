"""Turns text into a `Sentence`: every word becomes part of one tagged phrase, or is tagged as unknown."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from agent.language.amounts import AMOUNT_WORDS, read_amount
from agent.language.exceptions import mark_exceptions
from agent.language.lexicon import load_lexicon
from agent.language.places import NameIndex
from agent.language.remarks import set_remarks_aside
from agent.language.senses import settle_muting
from agent.language.sentence import SMALL, NotUnderstood, Sentence, Tag, Token
from agent.language.times import TIME_WORDS, find_time_phrases
from agent.language.translation import translate
from agent.language.words import MAX_CORRECTIONS, SpellingCorrector, is_abbreviation, write_out

_CLAIMED = "_"
_QUOTE = "quote0x"
"""Followed by a number, it stands for words in quotation marks, which describe how something looks."""
_STOP = "stop0x"
"""It stands for the end of a sentence, until the words have been corrected."""
_FULL_STOP = re.compile(r"(?:(?<=[a-z]{4})\.|[!?])[.!?]* +(?=[^\W\d])|(?<=\w\w)\. +(?=[A-Z])")
_GREETING = re.compile(
    r"^\s*(?:morning|afternoon|evening)(?:[.!] +|, +(?=(?:was|were|is|are|did|any\w*|how|what|can)\b))", re.I
)
_QUOTED = re.compile('["\u201c\u201d\u201e\u00ab]([^"\u201c\u201d\u00bb]+)["\u201c\u201d\u00bb]')
_BEFORE_TIMES = {
    Tag.MODE, Tag.OPENING, Tag.NOW, Tag.WHEN, Tag.TOPIC, Tag.AT_ONCE, Tag.ASK, Tag.PER, Tag.OPEN_UP, Tag.NOUN,
    Tag.FILLER,
}  # fmt: skip
"""A phrase of several words with one of these tags is not a time, as "good morning" and "per day" are not."""
_OPENING_WORDS = {
    "early": ("before", "opening"),
    "closed": ("after", "closing"),
    "open": ("during", "opening", "hours"),
}
_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
_POSITIONS = {word: n for n, name in enumerate(_ORDINALS) for word in (name, f"{n + 1}{name[-2:]}")}
_POSITIONS |= {"last": -1, "latest": -1}
_CONTINUES_A_TIME = TIME_WORDS - {"in", "on", "at", "of", "and", "the"}
"""Before one of these, "last one" is a time, as in "the last one hour"."""
_BEFORE_NO_JOINT = ("compare", "like", "want", "busier", "more")
_OWNERS = (Tag.ROLE, Tag.AREA, Tag.COURIER, Tag.SITE, Tag.KIND)
_UNLIKELY = (Tag.NOUN, Tag.DOING, Tag.SUBTYPE, Tag.ROLE, Tag.REFUSED)
"""A typing mistake is less likely to mean a word with one of these tags."""


def tag_sentence(text: str, names: NameIndex, *, corrects: bool = True) -> Sentence:
    """Tags a sentence. With `corrects`, it is translated and respelt, and loses greetings and remarks."""
    sentence = Sentence([])
    text, quotes = _take_quotes(text, names)
    capitalised = _capitalised_words(text)
    if corrects:
        text = _FULL_STOP.sub(f" {_STOP} ", _GREETING.sub("", text))
        words = _to_english(names.split(text), names, sentence, capitalised)
    else:
        words = names.split(text)
    sentence.tokens = _tag_words(words, names, quotes)
    for token in sentence.find(Tag.OPENING):
        token.tag, token.words = Tag.TIME, _OPENING_WORDS[token.value]
    for token in sentence.tokens:
        token.is_capitalised = token.text in capitalised
    names.resolve_areas(sentence)
    if corrects:
        settle_muting(sentence)
        set_remarks_aside(sentence)
    mark_exceptions(sentence)
    return sentence


def _capitalised_words(text: str) -> set[str]:
    """Returns the words that have a capital inside a sentence, unless most words do."""
    found = re.findall(r"(?<=[a-z,] )[A-Z][a-z]+", text.replace("'", ""))
    return {word.lower() for word in found} if 2 * len(found) < len(text.split()) else set()


def _take_quotes(text: str, names: NameIndex) -> tuple[str, list[str]]:
    """Replaces each quotation with a placeholder, unless it is a name or the whole text."""
    quotes: list[str] = []

    def placeholder(match: re.Match[str]) -> str:
        words = names.split(match[1])
        name = names.match(["the", *words, "camera"], 1) if words else None
        if not words or match[0] == text.strip() or (name and len(name.words) == len(words)):
            return f" {match[1]} "
        quotes.append(" ".join(match[1].split()))
        return f" {_QUOTE}{len(quotes) - 1} "

    return text if names.has_quotation_marks(text) else _QUOTED.sub(placeholder, text), quotes


@cache
def spelling_corrector() -> SpellingCorrector:
    """Returns a corrector to the vocabulary, in which words that describe looks are the least likely."""
    ranks = dict.fromkeys((*TIME_WORDS, *AMOUNT_WORDS, *_POSITIONS), 0)
    for words, entry in load_lexicon().phrases.items():
        rank = 1 if entry.tag in _UNLIKELY or len(words) > 1 else 0
        for word in words:
            ranks[word] = min(rank, ranks.get(word, rank))
    return SpellingCorrector(ranks)


def _is_known(word: str) -> bool:
    return word in spelling_corrector().ranks or is_abbreviation(word) or _possessive(word) is not None


def _to_english(words: list[str], names: NameIndex, sentence: Sentence, capitalised: set[str]) -> list[str]:
    """Translates the words if they are not English, writes out abbreviations, and corrects mistakes."""
    if translation := translate(_without_stops(words), names.phrases, _is_known):
        if translation.unknown:
            raise NotUnderstood("", [Token(Tag.UNKNOWN, (word,)) for word in translation.unknown])
        words = list(translation.words)
    words = write_out(words, names.words)
    corrections = _corrections(words, names, capitalised)
    sentence.notes += [f'I read "{word}" as "{meant}".' for word, meant in corrections.items()]
    return [part for word in words for part in corrections.get(word, word).split()]


def _corrections(words: Sequence[str], names: NameIndex, capitalised: set[str]) -> dict[str, str]:
    """Returns what each typing mistake meant, or nothing if the text is another language or nonsense."""
    own = {*names.words, *("".join(each) for each in names.phrases)}
    unknown = [
        word for word in dict.fromkeys(words) if word.isalpha() and not _is_known(word) and word not in own
    ]
    if len(unknown) > MAX_CORRECTIONS:
        return {}
    found = {word: meant for word in unknown if (meant := spelling_corrector().correct(word, own))}
    if 2 * (len(unknown) - len(found)) >= len(words):
        return {}
    corrections = {}
    for word, meant in found.items():
        is_someones_name = word in capitalised and meant not in own and meant not in TIME_WORDS
        if word != f"{meant}s" and not is_someones_name:
            corrections[word] = meant
    return corrections


def _tag_words(words: Sequence[str], names: NameIndex, quotes: Sequence[str]) -> list[Token]:
    """Tags every word. Each step sees only the words that the steps before it have left."""
    stops = [at for at, word in enumerate(words) if word == _STOP]
    words = _without_stops(words)
    claims: dict[int, Token] = {}
    for read in (names.match, _reference, read_amount, _phrase_before_times):
        _claim(words, claims, read)
    _claim_comparison(words, claims)
    for span in find_time_phrases(_masked(words, claims)):
        claims[span.start] = Token(Tag.TIME, tuple(words[span.start : span.stop]))
    _claim(words, claims, _phrase)
    _claim(words, claims, lambda rest, at: _other_word(rest[at], quotes))
    for at in claims.keys() & stops:
        claims[at].value = "stop"
    return [claims[at] for at in sorted(claims)]


def _without_stops(words: Sequence[str]) -> list[str]:
    return ["," if word == _STOP else word for word in words]


def _masked(words: Sequence[str], claims: dict[int, Token]) -> list[str]:
    masked = list(words)
    for at, token in claims.items():
        masked[at : at + len(token.words)] = [_CLAIMED] * len(token.words)
    return masked


def _claim(
    words: Sequence[str], claims: dict[int, Token], read: Callable[[list[str], int], Token | None]
) -> None:
    """Tags the phrases that `read` finds among the words that have no tag yet."""
    masked, at = _masked(words, claims), 0
    while at < len(masked):
        token = None if masked[at] == _CLAIMED else read(masked, at)
        if token:
            claims[at] = token
        at += len(token.words) if token else 1


def _phrase(words: Sequence[str], at: int) -> Token | None:
    if not (found := load_lexicon().match(words, at)):
        return None
    entry, end = found
    return Token(entry.tag, tuple(words[at:end]), entry.value, entry.base, is_past=entry.is_past)


def _phrase_before_times(words: Sequence[str], at: int) -> Token | None:
    """Reads a phrase such as "per day", whose words would otherwise be taken for a time."""
    token = _phrase(words, at)
    if not token or token.tag not in _BEFORE_TIMES:
        return None
    if len(token.words) < 2 or TIME_WORDS.isdisjoint(token.words):
        return None
    end = at + len(token.words)
    if _is_part_of_time(token, words[:at], words[end:]) or _overlaps_earlier_phrase(words, at, end):
        return None
    return token


def _is_part_of_time(token: Token, earlier: Sequence[str], later: Sequence[str]) -> bool:
    """Whether a phrase is as in "a week ago", "since I left at 8" or "from 9 until now"."""
    first = token.words[0]
    if token.tag is Tag.FILLER and first not in ("good", "whole", "the"):
        return True
    if token.tag is Tag.PER and first in ("a", "an") and len(token.words) == 2:
        return True
    if first == "since" and "at" in later[:1]:
        return True
    return token.is_a(Tag.NOW, "today") and not {"from", "between", "since"}.isdisjoint(earlier)


def _overlaps_earlier_phrase(words: Sequence[str], at: int, end: int) -> bool:
    found = filter(None, (load_lexicon().match(words, start) for start in range(max(0, at - 3), at)))
    return any(at < stop and (stop >= end or entry.tag not in SMALL) for entry, stop in found)


def _reference(words: Sequence[str], at: int) -> Token | None:
    """Reads "event 12", "the second one" or "number 2"."""
    first, second, third = [*words[at : at + 3], "", ""][:3]
    if first == "event" and second in ("event", "number") and re.fullmatch(r"[0-9]{1,18}", third):
        return Token(Tag.REFER, (first, second, third), "event", base=third)
    if first == "event" and re.fullmatch(r"[0-9]{1,18}", second):
        return Token(Tag.REFER, (first, second), "event", base=second)
    if first == "number" and re.fullmatch(r"[1-9][0-9]?", second):
        return Token(Tag.REFER, (first, second), "position", number=int(second) - 1)
    if first in _POSITIONS and second in ("one", "match", "result") and third not in _CONTINUES_A_TIME:
        return Token(Tag.REFER, (first, second), "position", number=_POSITIONS[first])
    return None


def _claim_comparison(words: Sequence[str], claims: dict[int, Token]) -> None:
    """Tags the "and" of "compare Monday and Tuesday", which would otherwise join them into one time."""
    masked = _masked(words, claims)
    for joint in _comparison_joints(words, set(masked)):
        found = [
            at for at, word in enumerate(masked) if word == joint and masked[at - 1] not in _BEFORE_NO_JOINT
        ]
        if found:
            claims[found[-1]] = Token(Tag.VERSUS, (joint,))
            return


def _comparison_joints(words: Sequence[str], untagged: set[str]) -> tuple[str, ...]:
    """Returns the words that may part the two sides of a comparison that has no "vs", the likeliest first."""
    if untagged & {"vs", "versus", "than", "compared", "against"}:
        return ()
    if untagged & {"compare", "comparison", "difference"}:
        return "with", "to", "and", "or"
    if "as many" in (text := " ".join(words)) or "as busy" in text:
        return ("as",) if words.count("as") > 1 else ()
    is_graded = untagged & {"busier", "quieter", "more", "fewer", "slower"} or "more busy" in text
    if is_graded and "less" not in untagged:
        return "or", "as"
    return ()


def _possessive(word: str) -> Token | None:
    """Reads a word such as "postmans", whose apostrophe has been removed."""
    owner = _phrase([word[:-1]], 0) if word.endswith("s") and len(word) > 3 else None
    return replace(owner, words=(word,)) if owner and owner.tag in _OWNERS else None


def _other_word(word: str, quotes: Sequence[str]) -> Token:
    if word == ",":
        return Token(Tag.COMMA, (word,))
    for number, quote in enumerate(quotes):
        if word == f"{_QUOTE}{number}":
            return Token(Tag.NOUN, (word,), "quoted", quote)
    return _possessive(word) or Token(Tag.UNKNOWN, (word,))
