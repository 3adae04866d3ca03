"""The words of a search that are worth looking up."""

from agent.vocabulary import KIND_OF_WORD, split_words

MAX_TERMS = 32
_TOO_COMMON = frozenset(
    """a an and any are as at be been by did do does find for from had has have he her his i in into is it
    its me my of on or our she show some that the their there they this to was were what when where which
    who with""".split()  # noqa: SIM905
)


def search_terms(text: str) -> list[tuple[str, ...]]:
    """Each term lists the words that satisfy it: one that was typed, and the labels that it stands for."""
    terms = []
    for word in dict.fromkeys(split_words(text)):
        if word not in _TOO_COMMON:
            labels = sorted(KIND_OF_WORD[word].labels) if word in KIND_OF_WORD else []
            terms.append((word, *(label.value for label in labels)))
    return terms[:MAX_TERMS]
