"""Reduces a model's reply to one plain statement, or to nothing."""

import re

THINKING = re.compile(r"<think>.*?(?:</think>|$)|^.*</think>", re.DOTALL | re.IGNORECASE)
NOT_PROSE = re.compile(r"[`{}\[\]<>|*#=_\\/@\"“”]|[\x00-\x1f\x7f]")
"""Quotation marks too: what a small model reads off a sign is seldom right, and is never to be trusted."""
FIRST_SENTENCE = re.compile(r"(.+?)[.!](?:\s|$)")
PREAMBLE = re.compile(
    r"^(?:(?:in|from) (?:the|this) (?:\w+ )?(?:image|picture|photo|scene|video),? (?:(?:we|i) can see )?"
    r"|(?:the|this) (?:\w+ )?(?:image|picture|photo|scene|video) (?:shows|depicts|features|captures|is of) "
    r"|(?:an? )(?:[\w-]+ ){0,4}(?:image|picture|photo|view) (?:of|shows) )",
    re.IGNORECASE,
)
GUESS = re.compile(
    r"[,;]?\s+(?:(?:and|who|which|that|but)\s+)?(?:(?:he|she|it|they)\s+)?(?:(?:is|are)\s+)?"
    r"(?:possibly|probably|perhaps|maybe|likely|presumably|apparently|seemingly|suggesting|indicating|as if"
    r"|in order to|trying|attempting|preparing|waiting|ready to|about to|seems?|appears?|might|may|could)\b.*",
    re.IGNORECASE,
)
"""From the first of these words on, the model is guessing at motives."""
NOT_A_STATEMENT = re.compile(
    r"\b(?:i|you|sorry|cannot|unable|no one|nobody|nothing|image|photo|photograph|video|screenshot)\b|\?",
    re.IGNORECASE,
)
DANGLING = re.compile(r"\b(?:a|an|the|and|or|of|to|in|on|with|is|are|what)$", re.IGNORECASE)
LEAST_WORDS, MOST_WORDS = 3, 35


def tidy(reply: str) -> str | None:
    """The reply's first sentence without its guesses; None if it is empty, cut short, looping or not prose."""
    first = FIRST_SENTENCE.match(" ".join(THINKING.sub("", reply).split()))
    if first is None:
        return None
    text = GUESS.sub("", PREAMBLE.sub("", first[1])).strip(" ,;")
    words = re.findall(r"[\w']+", text.lower())
    if not LEAST_WORDS <= len(words) <= MOST_WORDS or _loops(words):
        return None
    if NOT_PROSE.search(text) or NOT_A_STATEMENT.search(text) or DANGLING.search(text):
        return None
    return f"{text[0].upper()}{text[1:]}."


def _loops(words: list[str]) -> bool:
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return len(set(runs)) < len(runs) or len(set(words)) <= len(words) / 2
