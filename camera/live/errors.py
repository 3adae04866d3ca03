"""The roster's error, apart from it so that the command line can name it without loading pydantic."""


class RosterError(Exception):
    """The message is one line that names the cause, and holds no password."""
