"""The agent's errors. Each message is one line that names the cause, and can be shown to the owner."""


class AgentError(Exception):
    """The base of every error that the agent raises on purpose."""


class BadInput(AgentError):
    """A file, name, time or text that cannot be used."""


class NotFound(BadInput):
    """The event, camera, user or file that was asked for does not exist."""


class StoreError(AgentError):
    """The data folder or its database cannot be used."""


class FolderBusy(StoreError):
    """Another process holds the data folder's lock."""
