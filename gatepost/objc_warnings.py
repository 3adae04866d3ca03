"""Hides the two warnings that macOS prints when a process loads both PyAV and OpenCV.

Each wheel has its own FFmpeg, whose libavdevice defines the classes AVFFrameReceiver and AVFAudioReceiver, so
loading the second warns of "mysterious crashes". FFmpeg refers to those classes directly and never looks them
up by name, and Gatepost opens no device with OpenCV. The Objective-C runtime writes straight to stderr, so
stderr is filtered while the second library is imported, and at no other time.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_OTHER_LIBRARY = {"av": "cv2", "cv2": "av"}
_WARNING = r"^objc\[[0-9]+\]: Class AVF(Frame|Audio)Receiver is implemented in both "
_FILTER = ("/usr/bin/grep", "--line-buffered", "-a", "-v", "-E", _WARNING)
_DRAIN_S = 1.0


def hide_duplicate_class_warnings() -> None:
    """Call it before either library is imported. It imports neither."""
    sys.meta_path.insert(0, _SecondLibraryFinder())


class _SecondLibraryFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if _OTHER_LIBRARY.get(name) not in sys.modules:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _FilteringLoader(name, spec.loader.path)
        return spec


class _FilteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _filtered_stderr():
            super().exec_module(module)


@contextmanager
def _filtered_stderr() -> Iterator[None]:
    """The filter is a process, so that it still passes on a crash's message, or a new child's output."""
    try:
        grep = subprocess.Popen(_FILTER, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
    except OSError:  # The warnings are then shown, which does no harm.
        grep = None
    if grep is None or grep.stdin is None:
        yield
        return
    original = os.dup(2)
    os.dup2(grep.stdin.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        grep.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # Such a child keeps it running.
            grep.wait(_DRAIN_S)
