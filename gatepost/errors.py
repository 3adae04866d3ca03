"""Failures that a command reports in one line, and the exit status of each."""

from agent.errors import AgentError
from camera.errors import CameraConfigError

FAILED = 1
BAD_INPUT = 2

OPENCV_REMEDY = "pip install --force-reinstall --no-deps opencv-python-headless"


class CommandError(Exception):
    """A failure that the owner can fix. The message is one line that names the cause."""

    def __init__(self, message: str, status: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.status = status


def explain(error: Exception) -> CommandError:
    """Returns the message and exit status for any failure."""
    from vlm_engine import DoesNotFit, ModelError  # Here, because it would add a quarter to `--help`.

    if isinstance(error, CommandError):
        return error
    if cause := opencv_failure(error):
        return CommandError(f"OpenCV cannot be loaded ({cause}). Run: {OPENCV_REMEDY}", FAILED)
    if isinstance(error, AgentError | CameraConfigError | DoesNotFit):
        return CommandError(str(error))
    if isinstance(error, ModelError | OSError):
        return CommandError(str(error), FAILED)
    return CommandError(
        f"Unexpected {type(error).__name__}: {error} (set GATEPOST_LOG=debug for details)", FAILED
    )


def opencv_failure(error: BaseException | None) -> ImportError | None:
    """Finds a failure to import OpenCV among the causes, since each library wraps it in its own error."""
    while error is not None:
        if isinstance(error, ImportError) and error.name == "cv2":
            return error
        error = error.__cause__ or error.__context__
    return None
