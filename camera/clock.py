"""Turns a source's unreliable timestamps into a clock that starts at zero and only moves on."""

_JITTER_S = 1.0


class Clock:
    """Follows the source's timestamps while they make sense, and counts frames where they do not.

    `step_s` is the usual time between frames. A gap of up to `max_gap_s` is time that really passed.
    A longer one, like a step back, is a jump of the source's clock, and takes one step on this one.
    """

    def __init__(self, step_s: float, max_gap_s: float) -> None:
        self._step_s = step_s
        self._max_gap_s = max_gap_s
        self._last_s: float | None = None
        self._offset_s: float | None = None
        self._was_late = False
        self.jumps = 0

    def stamp(self, source_s: float | None) -> float:
        """The time of the next frame, given the source's timestamp for it if it has one."""
        counted_s = 0.0 if self._last_s is None else self._last_s + self._step_s
        at_s = counted_s if source_s is None else self._follow(source_s, counted_s)
        self._last_s = at_s
        return round(at_s, 6)

    def _follow(self, source_s: float, counted_s: float) -> float:
        if self._last_s is not None and self._offset_s is not None:
            gap_s = source_s + self._offset_s - self._last_s
            was_late, self._was_late = self._was_late, gap_s < 1e-5
            if not -_JITTER_S <= gap_s <= self._max_gap_s:
                self.jumps += 1
            elif not self._was_late:
                return source_s + self._offset_s
            elif not was_late:
                # One stray timestamp: half a step leaves room for the next frame, so nothing drifts.
                return self._last_s + self._step_s / 2
        self._offset_s = counted_s - source_s
        return counted_s
