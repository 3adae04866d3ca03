"""Keeps a model's thinking out of its answer."""

REASONING_TAGS = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
"""What opens a thought, and what closes it: Qwen's and most others', Gemma 4's, and Mistral's."""


def close_open_reasoning(prompt: str) -> str:
    """Some templates begin the answer with an open thought, whatever they are told."""
    for opener, closer in REASONING_TAGS.items():
        if prompt.rstrip().endswith(opener):
            return f"{prompt}{closer}\n\n"
    return prompt


class ReasoningFilter:
    """Takes text as it comes, and passes on what is outside thoughts, with no space at either end.

    Unless it `trims`, only the space at the start goes, since a stop string may be a line's end.
    """

    def __init__(self, *, trims: bool = True) -> None:
        self._trims = trims
        self._held = ""
        self._closer: str | None = None
        self._has_begun = False
        self._space = ""

    def add(self, text: str) -> str:
        self._held += text
        passed = ""
        while found := min(
            ((self._held.find(m), m) for m in self._awaited() if m in self._held), default=None
        ):
            at, marker = found
            passed += "" if self._closer else self._held[:at]
            self._held, self._closer = self._held[at + len(marker) :], REASONING_TAGS.get(marker)
        safe = len(self._held) - self._unfinished_marker()
        passed += "" if self._closer else self._held[:safe]
        self._held = self._held[safe:]
        return self._trim(passed)

    def finish(self) -> str:
        return "" if self._closer else self._trim(self._held)

    def _awaited(self) -> list[str]:
        return [self._closer] if self._closer else [*REASONING_TAGS, *REASONING_TAGS.values()]

    def _unfinished_marker(self) -> int:
        starts = (marker[:size] for marker in self._awaited() for size in range(1, len(marker)))
        return max((len(start) for start in starts if self._held.endswith(start)), default=0)

    def _trim(self, text: str) -> str:
        text = self._space + text if self._has_begun else text.lstrip()
        words = text.rstrip() if self._trims else text
        self._space, self._has_begun = text[len(words) :], self._has_begun or bool(words)
        return words


def strip_reasoning(text: str) -> str:
    """A whole answer. Here even a thought that was never opened can be told, by its end."""
    for opener, closer in REASONING_TAGS.items():
        before, found, after = text.partition(closer)
        text = after if found and opener not in before else text
    sieve = ReasoningFilter()
    return sieve.add(text) + sieve.finish()
