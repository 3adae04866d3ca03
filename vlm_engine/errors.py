"""The one error that callers of the engine need to handle."""


class ModelError(Exception):
    """A model could not be fetched, loaded or run. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        # Causes quoted from libraries often span several lines.
        super().__init__(" ".join(message.split()))
