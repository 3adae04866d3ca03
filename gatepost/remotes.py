"""Opens the owner's remote engines from the settings, without the store."""

from agent.inference.engines import EngineRegistry
from gatepost.settings import Settings
from vlm_engine.remote import RemoteEngine


def engine_registry(settings: Settings) -> EngineRegistry:
    return EngineRegistry(settings.data, lambda: settings.timezone)


def open_remote(settings: Settings, name: str) -> RemoteEngine:
    """Returns the named engine. Its requests count towards its cap. An unknown name raises `BadInput`."""
    return engine_registry(settings).open(name)


def needs_local_model(settings: Settings) -> bool:
    """Returns False if every task goes to the workers, or to a remote engine with no fallback."""
    return settings.broker_url is None and engine_registry(settings).effective_config().needs_local_model
