"""The owner's other engines, for commands that use one directly."""

from agent.inference.engines import EngineRegistry
from gatepost.settings import Settings
from vlm_engine.remote import RemoteEngine


def engine_registry(settings: Settings) -> EngineRegistry:
    return EngineRegistry(settings.data, lambda: settings.timezone)


def remote_names(settings: Settings) -> list[str]:
    return list(engine_registry(settings).config().engines)


def open_remote(settings: Settings, name: str) -> RemoteEngine:
    """Its requests count against its cap. An unknown name is `BadInput`."""
    return engine_registry(settings).open(name)


def needs_local_model(settings: Settings) -> bool:
    """False if every task goes to another engine, with no fallback, or to the workers."""
    return settings.broker_url is None and engine_registry(settings).effective_config().needs_local_model
