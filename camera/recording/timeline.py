"""Gives a live stream's pictures Unix times: spaced as the camera says, and anchored to the host's clock."""

import math
from collections.abc import Iterable

from camera.clock import Clock
from camera.recording.coding.samples import Timing

_MAX_GAP_S = 30.0
_MAX_REORDER_S = 2.0
_MIN_STEP_S = 0.001
# No picture is taken after it arrives, so a time further ahead than this is wrong.
_MAX_AHEAD_S = 0.5
# The packet that came soonest in a window this long shows the true offset; the others were held up.
_WINDOW_S = 3.0
_TOLERANCE_S = 0.02
# Smaller errors are worked off by playing up to this much faster or slower. Larger ones make a break.
_MAX_SLEW, _MAX_SLEWED_S = 0.1, 1.5


class Timeline:
    """One connection's clock. It only moves on, except at a break, where it follows the host's clock."""

    def __init__(self, step_s: float, opening: Iterable[tuple[float | None, float]]) -> None:
        """`opening` is the source's time and the arrival time of the first packets, yet to be stamped.

        Those often come in a burst, from a buffer, so only the freshest says when the first was taken.
        """
        self._max_gap_s = max(_MAX_GAP_S, 3 * step_s)
        trial, self._clock = Clock(step_s, self._max_gap_s), Clock(step_s, self._max_gap_s)
        times = [(trial.stamp(source_s), now_s) for source_s, now_s in opening]
        self._at_s = min(now_s - elapsed_s for elapsed_s, now_s in times)
        self._elapsed_s = 0.0
        self._now_s = self._window_from_s = times[0][1]
        self._least_lag_s = math.inf
        self._owed_s = 0.0
        # How far the host's clock has stepped since the last keyframe, where alone a segment can start.
        self._stepped_s = 0.0

    def follow(self, decode_s: float | None, show_s: float | None, now_s: float, is_keyframe: bool) -> Timing:
        """Stamps a packet that has the source's timestamps, or some of them."""
        now_s = self._steady(now_s, max_pause_s=math.inf)
        elapsed_s = self._clock.stamp(decode_s)
        gap_s, self._elapsed_s = elapsed_s - self._elapsed_s, elapsed_s
        slew_s = min(max(self._owed_s, -_MAX_SLEW * gap_s), _MAX_SLEW * gap_s)
        self._owed_s -= slew_s
        at_s = self._at_s + gap_s + slew_s
        self._at_s = at_s if at_s <= now_s + _MAX_AHEAD_S else max(now_s, self._at_s + _MIN_STEP_S)
        self._steer(now_s)
        delay_s = 0.0 if decode_s is None or show_s is None else show_s - decode_s
        return self._timing(delay_s if 0 < delay_s < _MAX_REORDER_S else 0.0, is_keyframe)

    def arrive(self, now_s: float, is_keyframe: bool) -> Timing:
        """Stamps a packet of a source that has no timestamps."""
        self._at_s = max(self._steady(now_s, self._max_gap_s), self._at_s + _MIN_STEP_S)
        return self._timing(0.0, is_keyframe)

    def _steady(self, now_s: float, max_pause_s: float) -> float:
        """The host's time, less any step that is still to be followed."""
        passed_s = now_s - self._stepped_s - self._now_s
        if -_MAX_AHEAD_S <= passed_s <= max_pause_s:
            self._now_s += passed_s
        else:
            self._stepped_s += passed_s
        return self._now_s

    def _steer(self, now_s: float) -> None:
        if self._least_lag_s == math.inf:
            self._window_from_s = now_s
        self._least_lag_s = min(self._least_lag_s, now_s - self._at_s - self._owed_s)
        if now_s - self._window_from_s < _WINDOW_S:
            return
        lag_s, self._least_lag_s = self._least_lag_s, math.inf
        if lag_s > _MAX_SLEWED_S:
            self._stepped_s += lag_s
            self._now_s -= lag_s
        elif abs(lag_s) > _TOLERANCE_S:
            self._owed_s += lag_s

    def _timing(self, delay_s: float, is_keyframe: bool) -> Timing:
        is_break = is_keyframe and self._stepped_s != 0
        if is_break:
            self._at_s += self._stepped_s
            self._now_s += self._stepped_s
            self._stepped_s, self._least_lag_s = 0.0, math.inf
        return Timing(self._at_s + delay_s, self._at_s, is_break)
