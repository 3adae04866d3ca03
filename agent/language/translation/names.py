"""Finds the owner's English names where a sentence says them in its own language.

"La valla norte" means the camera "North Fence", and "Sicherheitsdienst" the destination "security service".
"""

from collections.abc import Collection, Iterator, Sequence

from agent.language.translation.glossary import Glossary, Phrase, Piece

_NOT_IN_A_NAME = frozenset({"the", "my", "our", "of", "cam", "camera"})
_LINKS = frozenset(
    {
        "OF",
        "OF EL",
        "OF LE",
        "OF the",
        "ZU the",
        "the",
        "EL",
        "LOS",
        "LAS",
        "LE",
        "LES",
        "some",
        "A",
        "AT LES",
    }
)
"""The glosses that can come between two words of a name, as in "boîte à clés"."""


def join_names(pieces: Sequence[Piece], glossary: Glossary, names: Collection[Phrase]) -> Iterator[Piece]:
    """Yields the pieces, with one piece for each run of them that translates a name."""
    wanted = {
        name: words
        for name in sorted(names)
        if (words := [_singular(word) for word in name if word not in _NOT_IN_A_NAME])
    }
    meanings = [_meanings(piece, glossary) for piece in pieces]
    at = 0
    while at < len(pieces):
        ends = {name: _end_of_name(words, pieces, meanings, at) for name, words in wanted.items()}
        end = max(ends.values(), default=at)
        if end > at + 1:
            found = [name for name in wanted if ends[name] == end]
        else:
            end, found = at + 1, _names_of_one_piece(pieces[at], glossary, wanted)
        yield from [Piece(found[0], is_name=True)] if len(found) == 1 else pieces[at:end]
        at = end


def _singular(word: str) -> str:
    return word.removesuffix("s")


def _name_words(piece: Piece, glossary: Glossary) -> set[str]:
    is_one_word = piece.words[:-1] in ((), ("la",))  # Some nouns are glossed with their article.
    return set(
        map(_singular, glossary.name_words.get(piece.words[-1].rstrip("-"), ()) if is_one_word else ())
    )


def _meanings(piece: Piece, glossary: Glossary) -> set[str]:
    """Returns every word of a name that a piece can stand for."""
    typed = tuple(word.rstrip("-") for word in piece.words)
    gloss = glossary.phrases.get(typed)
    english = gloss.english.replace("|", " ").split() if gloss else []
    return _name_words(piece, glossary).union(map(_singular, (*english, *typed)))


def _end_of_name(name: list[str], pieces: Sequence[Piece], meanings: Sequence[set[str]], start: int) -> int:
    """Returns the index after the pieces that say every word of a name, or `start` if they do not."""
    missing = set(name)
    for at in range(start, min(len(pieces), start + 3 * len(name))):
        gloss = pieces[at].gloss
        if not missing.isdisjoint(meanings[at]):
            missing -= meanings[at]
            if not missing:
                return at + 1
        # A link follows the main word. "Un camion à la porte" is not the "Truck Gate".
        elif not (gloss and gloss.english in _LINKS and name[-1] in meanings[start]):
            break
    return start


def _names_of_one_piece(piece: Piece, glossary: Glossary, names: dict[Phrase, list[str]]) -> list[Phrase]:
    """Returns the names that one word is all of, or else those of which it is the main word."""
    if piece.is_name or piece.words[0].endswith("-"):
        return []
    meanings = _name_words(piece, glossary)
    if piece.gloss and piece.gloss.section != "role":
        is_whole = piece.gloss.section == "thing"
        return [name for name, words in names.items() if is_whole and meanings.issuperset(words)]
    whole = [name for name, words in names.items() if meanings.issuperset(words)]
    return whole or [name for name, words in names.items() if words[-1] in meanings]
