"""The one error that callers of the engine need to handle, and its special cases."""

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
    """The fault is in what was asked, so asking again will not help."""


class PromptTooLong(BadRequest):
    pass


class Cancelled(ModelError):
    pass


class EngineBusy(ModelError):
    """The queue is full. The same request may succeed later."""


class DoesNotFit(ModelError):
    """The memory is too small. The message says what would fit."""


class DownloadFailed(ModelError):
    """The network, the hub or the disk stopped a download. The model is not at fault, so try it again."""


class NoDiskSpace(DownloadFailed):
    """A download would leave too little free space."""


class WeightsLost(ModelError):
    """A file of the model failed while it was in use. The next request loads the model afresh."""


@contextmanager
def as_model_error(verb: str, model: str, remedy: str = "") -> Iterator[None]:
    """`remedy` is offered for the failures that a damaged file can cause."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # MLX, mlx-vlm and transformers raise every kind.
        cause = (str(error) or type(error).__name__)[:300]  # Some list every tensor in the model.
        if remedy and (verb == "load" or isinstance(error, FloatingPointError)):
            cause = f"{cause.rstrip('. ')}. It may be damaged. {remedy}"
        raise ModelError(f"Cannot {verb} model {model}: {cause}") from error
