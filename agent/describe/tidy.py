"""Reduces a model's short answer to one plain phrase, or to nothing."""

import re

THINKING = re.compile(r"<think>.*?(?:</think>|$)|^.*</think>", re.DOTALL | re.IGNORECASE)
PLAIN = re.compile(r"[a-z][a-z ,'-]*")
"""No quotation, figure or markup: what a small model reads off a sign is seldom right, and never trusted."""
GUESS = re.compile(
    r",?\s*\b(?:and |who |which |but )?(?:possibly|probably|perhaps|maybe|likely|presumably|apparently"
    r"|seemingly|suggesting|indicating|as if|in order to|trying|attempting|preparing|waiting"
    r"|ready to|about to|seems?|appears?|might|may|could)\b.*"
)
"""From the first of these words on, the model is guessing at motives."""
EVASION = re.compile(
    r"\b(?:i|you|not|no|sorry|cannot|unable|nothing|image|picture|photo|video|camera|frame)\b"
)
DANGLING = re.compile(r"\b(?:a|an|the|and|or|of|to|in|on|at|with|is|are|what)$")
ACTION = re.compile(r"^(?:.*?\b(?:is|are) )?(\w+ing\b.*?)(?:,| and | with | while | in the background|$)")
"""Only the main clause: a small model invents more the longer it goes on."""
GARMENT = re.compile(
    r"\b(?:\w*shirt|top|blouse|sweater|jumper|cardigan|hoodie|jacket|\w*coat|vest|dress|skirt|\w*suit"
    r"|uniform|robe|overalls|apron|pants|trousers|jeans|shorts|leggings|hat|cap|helmet"
    r"|clothes|clothing|outfit)\b"
)
COLOUR = re.compile(
    r"\b(?:white|black|gr[ae]y|silver|red|blue|green|yellow|orange|brown|beige|purple|pink)\b"
)
MOST_WORDS = 14


def action_in(reply: str) -> str | None:
    """Such as "sweeping the floor"."""
    sentence = _first_sentence(reply)
    found = ACTION.match(sentence)
    return _sound(found[1]) if found and not EVASION.search(sentence[: found.end()]) else None


def clothing_in(reply: str) -> str | None:
    """The first two garments named, such as "a grey cardigan and black pants"."""
    listing = re.sub(r"^.*?\b(?:wearing|wears|dressed in) ", "", _first_sentence(reply))
    garments = [garment for item in _items(listing) if (garment := _garment(item))]
    return _sound(" and ".join(garments[:2]))


def colour_in(reply: str) -> str | None:
    sentence = _first_sentence(reply)
    colours = COLOUR.findall(sentence)
    return colours[0] if len(colours) == 1 and _sound(sentence) else None


def _items(listing: str) -> list[str]:
    """Splits a list, but not "red and black jacket"."""
    items: list[str] = []
    for part in re.split(r",? and |, ", listing):
        if items and COLOUR.fullmatch(items[-1].rpartition(" ")[2]):
            items[-1] += f" and {part}"
        else:
            items.append(part)
    return items


def _garment(item: str) -> str | None:
    ends = [found.end() for found in GARMENT.finditer(item)]
    name = re.sub(r"^an? ", "", item[: ends[-1]]) if ends else ""
    if not 2 <= len(name.split()) <= 5:
        return None
    is_mass = name.endswith(("s", "clothing")) and not name.endswith("dress")
    return name if is_mass else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def _first_sentence(reply: str) -> str:
    """Empty if the reply loops. One that ran out of tokens loses its last, unfinished clause."""
    text = " ".join(THINKING.sub("", reply).lower().split())
    words = re.findall(r"\w+", text)
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    if len(set(runs)) < len(runs) or len(set(words)) <= len(words) / 2:
        return ""
    sentence, stop, _ = text.replace("!", ".").partition(".")
    if not stop and len(words) > MOST_WORDS:
        sentence = sentence.rpartition(",")[0]
    return GUESS.sub("", sentence).strip()


def _sound(phrase: str) -> str | None:
    is_sound = PLAIN.fullmatch(phrase) and len(phrase.split()) <= MOST_WORDS
    return phrase if is_sound and not EVASION.search(phrase) and not DANGLING.search(phrase) else None
