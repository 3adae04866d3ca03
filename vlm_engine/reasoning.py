"""Removes a model's reasoning, the text between tags such as `<think>`, from its answer."""

REASONING_TAGS = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
"""Each start tag and its end tag: for Qwen and most others, for Gemma 4, and for Mistral."""


def close_open_reasoning(prompt: str) -> str:
    """Adds the end tag if the prompt ends in a start tag, as some templates' do even with thinking off."""
    for start_tag, end_tag in REASONING_TAGS.items():
        if prompt.rstrip().endswith(start_tag):
            return f"{prompt}{end_tag}\n\n"
    return prompt


class ReasoningFilter:
    """Removes reasoning from a stream of text, and white space from its start and end.

    With `strips_end` off, white space at the end is kept, since a stop string may be a newline.
    """

    def __init__(self, *, strips_end: bool = True) -> None:
        self._strips_end = strips_end
        self._held = ""
        self._end_tag: str | None = None  # Set while inside reasoning.
        self._has_text = False
        self._held_space = ""

    def add(self, text: str) -> str:
        """Returns the text that is now known to be part of the answer."""
        self._held += text
        answer = ""
        while found := [(self._held.find(tag), tag) for tag in self._next_tags() if tag in self._held]:
            at, tag = min(found)
            answer += "" if self._end_tag else self._held[:at]
            self._held, self._end_tag = self._held[at + len(tag) :], REASONING_TAGS.get(tag)
        safe = len(self._held) - self._partial_tag_length()
        answer += "" if self._end_tag else self._held[:safe]
        self._held = self._held[safe:]
        return self._strip(answer)

    def finish(self) -> str:
        """Returns the text that was held back."""
        return "" if self._end_tag else self._strip(self._held)

    def _next_tags(self) -> list[str]:
        return [self._end_tag] if self._end_tag else [*REASONING_TAGS, *REASONING_TAGS.values()]

    def _partial_tag_length(self) -> int:
        starts = (tag[:size] for tag in self._next_tags() for size in range(1, len(tag)))
        return max((len(start) for start in starts if self._held.endswith(start)), default=0)

    def _strip(self, text: str) -> str:
        text = self._held_space + text if self._has_text else text.lstrip()
        stripped = text.rstrip() if self._strips_end else text
        self._held_space, self._has_text = text[len(stripped) :], self._has_text or bool(stripped)
        return stripped


def strip_reasoning(text: str) -> str:
    """Removes reasoning from a whole answer, even reasoning that has an end tag and no start tag."""
    for start_tag, end_tag in REASONING_TAGS.items():
        before, found, after = text.partition(end_tag)
        if found and start_tag not in before:
            text = after
    reasoning_filter = ReasoningFilter()
    return reasoning_filter.add(text) + reasoning_filter.finish()
