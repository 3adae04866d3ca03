"""What can go wrong. Each message is one line that names the cause, fit to show an owner."""


class AgentError(Exception):
    """The base of every error that the agent raises on purpose."""


class BadInput(AgentError):
    """A file, name, time or text that cannot be used."""


class NotFound(BadInput):
    """An event, or a file of one, that is not there."""


class StoreError(AgentError):
    """The data folder or its database cannot be used."""


class FolderBusy(StoreError):
    """Another process holds the data folder's lock."""
