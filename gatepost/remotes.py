"""The owner's other engines, for commands that use one directly."""

from agent.engines.book import Engines
from gatepost.settings import Settings
from vlm_engine.remote import RemoteEngine


def engines_of(settings: Settings) -> Engines:
    return Engines(settings.data, settings.timezone)


def remote_names(settings: Settings) -> list[str]:
    return list(engines_of(settings).choices().engines)


def open_remote(settings: Settings, name: str) -> RemoteEngine:
    """Its requests count against its cap. An unknown name is `BadInput`."""
    return engines_of(settings).open(name)


def needs_local_model(settings: Settings) -> bool:
    """False if every task goes to another engine, with no fallback, or to the workers."""
    return settings.broker_url is None and engines_of(settings).in_force().needs_local_model
