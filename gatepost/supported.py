"""Tells whether Gatepost can be installed here. `make` and setup.py run it before anything is downloaded.

It has to run on Python 3.8, with nothing installed.
"""

import platform
import sys

MIN_PYTHON, MAX_PYTHON = (3, 11), (3, 14)
"""Some dependencies have no wheels for later versions. pyproject.toml states the same range."""
MIN_MACOS = 14
"""MLX has no wheels for earlier versions."""


def why_unsupported(system: str, machine: str, macos: str, python: "tuple[int, int]") -> "str | None":
    """Returns what rules this machine out and what to do about it, or None."""
    if system == "Darwin":
        if machine != "arm64":
            return (
                "Gatepost needs a Mac with Apple Silicon (M1 or later), and this Python is for Intel. "
                "If this Mac has Apple Silicon, install an arm64 Python, and run Terminal without Rosetta."
            )
        # A Python that was built for an old macOS reports 10.16 for any version since 11.
        if macos and macos != "10.16" and int(macos.split(".")[0]) < MIN_MACOS:
            return (
                f"Gatepost needs macOS {MIN_MACOS} or later, and this Mac has {macos}. "
                "Update it in System Settings, under General and Software Update."
            )
    elif system != "Linux":
        return f"Gatepost runs on macOS and Linux, and this is {system}."
    if not MIN_PYTHON <= python <= MAX_PYTHON:
        return (
            "Gatepost needs Python {}.{} to {}.{}, and this is {}.{}. Install Python 3.13 and use that. "
            "To name it to make: make PYTHON=/path/to/python3.13"
        ).format(*MIN_PYTHON, *MAX_PYTHON, *python)
    return None


if __name__ == "__main__":
    if obstacle := why_unsupported(
        platform.system(), platform.machine(), platform.mac_ver()[0], sys.version_info[:2]
    ):
        sys.exit(obstacle)
