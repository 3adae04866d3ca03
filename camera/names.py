"""Camera names. Those that differ only in letter case or spacing are the same camera."""

import hashlib
import re
import unicodedata

# Letters and symbols that draw nothing: the Hangul fillers and the blank Braille pattern.
_FILLERS = "\u115f\u1160\u3164\uffa0\u2800"


def fold(name: str) -> str:
    """Returns the form in which names are compared: normalised, in lower case and with single spaces."""
    readable = name.encode(errors="replace").decode()
    return " ".join(unicodedata.normalize("NFKC", readable).casefold().split())


def camera_key(name: str) -> str:
    """Returns the camera's id in paths and URLs, made of a-z, 0-9 and "-": "front-door-5f1c09a2"."""
    folded = fold(name)
    hint = "-".join(re.findall(r"[a-z0-9]+", folded))[:32].strip("-")
    return f"{hint or 'camera'}-{hashlib.sha256(folded.encode()).hexdigest()[:8]}"


def is_plain_text(text: str) -> bool:
    """Whether the text is printable. The two zero-width joiners count, since Persian and emoji use them."""
    return re.sub("[\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}]", "", text).isprintable()


def is_blank(text: str) -> bool:
    """Whether the text shows nothing: it has only spaces, invisible characters and marks with no letter."""
    return all(
        each.isspace() or each in _FILLERS or unicodedata.category(each) in ("Cf", "Mn") for each in text
    )
