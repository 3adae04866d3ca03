"""Ends a growing text at the first of some strings."""

from collections.abc import Sequence


class Stopper:
    """It holds back what may be the start of one, so that no part of it is ever passed on."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [each for each in stops if each]
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str) -> str:
        if self.found:
            return ""
        text = self._held + piece
        if hit := min(((text.find(each), each) for each in self._stops if each in text), default=None):
            self._held, self.found = "", hit[1]
            return text[: hit[0]]
        starts = (at for at in range(len(text)) if any(each.startswith(text[at:]) for each in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
