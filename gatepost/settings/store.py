"""Reads the settings from the environment and the settings file."""

import logging
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gatepost.errors import CommandError
from gatepost.settings.fields import ENV_PREFIX, Settings, default_data
from gatepost.settings.file import FILE_NAME, SettingsFile, nearest_name

PATHS = ("detector", "cache", "footage")

log = logging.getLogger(__name__)


def load_settings() -> Settings:
    file, variables = SettingsFile(data_folder()), from_environment()
    if other := file.find_misnamed():
        log.warning("%s is not read. The settings file is named %s.", other, FILE_NAME)
    for name in variables.keys() - Settings.model_fields.keys():
        if near := nearest_name(name):
            log.warning("%s is not a setting. Did you mean %s?", variable_name(name), variable_name(near))
    values = from_file(file)
    try:
        return Settings(**{name: value for name, value in values.items() if name not in variables})
    except ValidationError as error:
        name, cause = next(iter(_causes(error).items()))
        raise CommandError(f"{variable_name(name)}: {cause}") from None


def data_folder() -> Path:
    """It is known even when the file in it is wrong."""
    try:
        return Path(from_environment().get("data") or default_data()).expanduser().resolve()
    except (RuntimeError, OSError) as error:
        raise CommandError(f"GATEPOST_DATA: {error}") from error


def from_environment() -> dict[str, str]:
    ours = {key.upper(): value for key, value in os.environ.items() if key.upper().startswith(ENV_PREFIX)}
    return {key.removeprefix(ENV_PREFIX).lower(): value for key, value in ours.items() if value}


def from_file(file: SettingsFile) -> dict[str, Any]:
    """Even a line that a variable overrides is checked, since a service starts without that variable."""
    values = {}
    for name, entry in file.entries().items():
        is_relative = _is_relative_path(name, entry.value)
        values[name] = str(file.path.parent / entry.value) if is_relative else entry.value
        if cause := validation_error(name, values[name]):
            raise file.error_at(entry.line, f"{name}: {cause}")
    return values


def validation_error(name: str, value: str) -> str | None:
    given: dict[str, Any] = {"timezone": "UTC", name: value}
    try:
        Settings(**given)
    except ValidationError as error:
        return _causes(error).get(name)
    return None


def with_absolute_path(name: str, value: str) -> str:
    """A path that was typed in a shell, in a form that means the same anywhere."""
    return str(Path(value).absolute()) if _is_relative_path(name, value) else value


def variable_name(name: str) -> str:
    return ENV_PREFIX + name.upper()


def pass_to_engine(settings: Settings) -> None:
    """`vlm_engine` is also a library, which reads these two from the environment."""
    for name in settings.model_fields_set & {"cache", "kernels"}:
        os.environ[variable_name(name)] = str(getattr(settings, name))


def _is_relative_path(name: str, value: str) -> bool:
    """A model's name has a slash too, so only a leading dot makes it a path."""
    is_path = name in PATHS or (name.endswith("model") and value.startswith("."))
    return is_path and not value.startswith(("/", "~"))


def _causes(error: ValidationError) -> dict[str, str]:
    return {str(each["loc"][0]): each["msg"].removeprefix("Value error, ") for each in error.errors()}
