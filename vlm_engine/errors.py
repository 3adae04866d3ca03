"""`ModelError`, the one error that callers of the engine need to handle, and its subclasses."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """A model could not be fetched, loaded or run. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        # Causes quoted from libraries often span several lines.
        super().__init__(" ".join(message.split()))
        self.raised_at_s = time.time()


class BadRequest(ModelError):
    """The request itself is wrong, so repeating it will not help."""


class PromptTooLong(BadRequest):
    """The prompt leaves no room for an answer in the model's context."""


class Cancelled(ModelError):
    """The request was cancelled."""


class EngineBusy(ModelError):
    """The queue is full. The same request may succeed later."""


class DoesNotFit(ModelError):
    """There is too little memory for the model. The message says what would fit."""


class DownloadFailed(ModelError):
    """The network, the hub or the disk stopped a download. The model may be fine, so try it again."""


class NoDiskSpace(DownloadFailed):
    """A download would leave too little free space."""


class WeightsLost(ModelError):
    """A file of the model became unreadable while in use. The next request loads the model again."""


@contextmanager
def as_model_error(verb: str, model: str, advice: str = "") -> Iterator[None]:
    """Turns any other exception into a `ModelError`, adding `advice` if a damaged file may be the cause."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # MLX, mlx-vlm and transformers raise every kind.
        cause = (str(error) or type(error).__name__)[:300]  # Some list every tensor in the model.
        if advice and (verb == "load" or isinstance(error, FloatingPointError)):
            cause = f"{cause.rstrip('. ')}. It may be damaged. {advice}"
        raise ModelError(f"Cannot {verb} model {model}: {cause}") from error
