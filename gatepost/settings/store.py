"""Loads, saves and follows the settings. A variable overrides the file, which overrides the default.

A command calls `load_settings` once. Code that keeps running reads `SettingsStore.current` each time
it needs a value. Every process follows the file by itself, so a change reaches all of them whether it
came from a command, the dashboard or an editor.
"""

import logging
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from agent.retention.policy import RetentionLimits
from gatepost.errors import CommandError
from gatepost.settings.fields import ENV_PREFIX, SPECS, Settings, default_data, has_type
from gatepost.settings.file import FILE_NAME, SettingsFile, nearest_name
from vlm_engine import process_settings

SETTLE_S = 0.2
"""How long a changed file must stay the same before it is read. An editor may save in several steps,
and an empty or missing file would reset every setting."""
LOWER_LIMIT_DELAY_S = 30.0
"""How long it must stay the same before retention may delete more. A save can stall half-way, as over a
network, and a deletion cannot be undone."""

SettingSource = Literal["environment", "file", "default"]

log = logging.getLogger(__name__)


class _FileVersion(NamedTuple):
    inode: int
    size_bytes: int
    changed_ns: int


def load_settings() -> Settings:
    """Reads the environment and the file, and writes nothing. An invalid value raises `CommandError`."""
    file, variables = SettingsFile(data_folder()), from_environment()
    if misnamed := file.find_misnamed():
        log.warning("%s is not read. The settings file is named %s.", misnamed, FILE_NAME)
    for name in variables.keys() - SPECS.keys():
        if near := nearest_name(name):
            log.warning("%s is not a setting. Did you mean %s?", variable_name(name), variable_name(near))
    values = from_file(file)
    try:
        return Settings(**{name: value for name, value in values.items() if name not in variables})
    except ValidationError as error:
        name, cause = next(iter(_causes(error).items()))
        raise CommandError(f"{variable_name(name)}: {cause}") from None


def save_settings(data: Path, changes: Mapping[str, str | None]) -> None:
    """Validates the changes and writes all or none of them. None restores a default.

    It works on a file that has an invalid line, so that it can correct one.
    """
    for name, value in changes.items():
        if value and (cause := validation_error(name, value)):
            raise CommandError(f"{name}: {cause}")
    file = SettingsFile(data)
    file.migrate_model_files()
    file.change(changes)


def configure_engine(settings: Settings) -> None:
    """Gives `vlm_engine` its settings. Call it in each process that uses a model."""
    process_settings.configure(cache=settings.cache, kernels=settings.kernels)


@dataclass(frozen=True, slots=True)
class SettingsState:
    """What a `SettingsStore` found when it last read the file."""

    current: Settings
    file_values: Mapping[str, str]
    earlier_retention: RetentionLimits
    """The limits that applied before the file last changed."""
    pending_restart: tuple[str, ...] = ()
    """The settings whose saved value applies only after a restart."""
    error: str | None = None
    """Why the file cannot be used now. The other fields are from the last version that could."""
    file_version: _FileVersion | None = None
    """It changes whenever the file is saved, even with the same content."""
    read_at_s: float = field(default_factory=time.monotonic)

    @property
    def retention(self) -> RetentionLimits:
        """The limits to delete by. A higher one applies at once, and a lower one after a delay."""
        earlier, saved = self.earlier_retention, self.current.retention
        if not self.error and time.monotonic() - self.read_at_s >= LOWER_LIMIT_DELAY_S:
            return saved
        return RetentionLimits(
            max(earlier.quiet_days, saved.quiet_days),
            max(earlier.event_days, saved.event_days),
            max(earlier.max_bytes, saved.max_bytes) if earlier.max_bytes and saved.max_bytes else None,
            min(earlier.min_free_bytes, saved.min_free_bytes),
        )


class SettingsStore:
    """The settings of a running process: those that it started with, plus later changes to the file."""

    def __init__(self, initial: Settings) -> None:
        self._initial = initial
        self._file = SettingsFile(initial.data)
        self.variables = {name: value for name, value in from_environment().items() if name in SPECS}
        """The values that the environment fixes for as long as the process runs."""
        self._state: SettingsState | None = None
        self._had_content = False
        self._lock = threading.Lock()

    @property
    def current(self) -> Settings:
        """The values in force now. While the file is unchanged, this costs one `stat`."""
        return self.state().current

    def state(self) -> SettingsState:
        with self._lock:
            version = self._file_version()
            if self._state is None:
                self._state = self._read(version, SettingsState(self._initial, {}, self._initial.retention))
            elif version != self._state.file_version:
                self._state = self._read(self._wait_until_settled(version), self._state)
            return self._state

    def source(self, name: str) -> SettingSource:
        if name in self.variables:
            return "environment"
        return "file" if name in self.state().file_values else "default"

    def check_not_fixed(self, name: str) -> None:
        """Raises `CommandError` if a variable would override a change to the setting."""
        if name in self.variables:
            raise CommandError(
                f"{name} is fixed by the variable {variable_name(name)}; "
                "to change it here, start Gatepost without that variable"
            )

    def save(self, changes: Mapping[str, str | None]) -> None:
        """Like `save_settings`, but refuses a change that a variable would override."""
        for name in changes:
            self.check_not_fixed(name)
        self._check_not_emptied(self.state().file_version)  # The save would keep none of the other lines.
        save_settings(self._initial.data, changes)

    def _check_not_emptied(self, version: _FileVersion | None) -> None:
        """Raises `CommandError` if the file has lost all its content, as when an editor's save fails."""
        if self._had_content and not (version and version.size_bytes):
            raise CommandError(
                f"{FILE_NAME} is now empty or missing; put it back, or restart Gatepost to use the defaults"
            )

    def _file_version(self) -> _FileVersion | None:
        try:
            status = self._file.path.stat()
        except OSError:  # Reading the file reports the cause, unless it is just missing.
            return None
        return _FileVersion(status.st_ino, status.st_size, status.st_ctime_ns)

    def _wait_until_settled(self, version: _FileVersion | None) -> _FileVersion | None:
        for _ in range(10):  # Bounded, so that a file that never stops changing cannot block the readers.
            time.sleep(SETTLE_S)
            previous, version = version, self._file_version()
            if version == previous:
                break
        return version

    def _read(self, version: _FileVersion | None, previous: SettingsState) -> SettingsState:
        initial = self._initial
        try:
            file_values = from_file(self._file)
            self._check_not_emptied(version)
        except CommandError as error:
            return replace(
                previous, earlier_retention=previous.retention, error=str(error), file_version=version
            )
        self._had_content = bool(version and version.size_bytes)
        values = file_values | {name: getattr(initial, name) for name in ("data", *self.variables)}
        if "timezone" not in initial.model_fields_set:  # Looking it up again would repeat its warning.
            values.setdefault("timezone", initial.timezone)
        saved = type(initial)(**values)
        pending = {
            name: getattr(initial, name)
            for name, spec in SPECS.items()
            if spec.needs_restart and getattr(saved, name) != getattr(initial, name)
        }
        current = saved.model_copy(update=pending)
        return SettingsState(current, file_values, previous.retention, tuple(pending), file_version=version)


def data_folder() -> Path:
    """Returns the data folder without reading the settings file, which may be invalid."""
    try:
        return Path(from_environment().get("data") or default_data()).expanduser().resolve()
    except (RuntimeError, OSError) as error:
        raise CommandError(f"GATEPOST_DATA: {error}") from error


def from_environment() -> dict[str, str]:
    """Returns the GATEPOST_* variables that have a value, by setting name."""
    variables = {
        key.upper(): value for key, value in os.environ.items() if key.upper().startswith(ENV_PREFIX)
    }
    return {key.removeprefix(ENV_PREFIX).lower(): value for key, value in variables.items() if value}


def from_file(file: SettingsFile) -> dict[str, Any]:
    """Returns the file's values, validated. A relative path starts from the file's folder.

    Even a line that a variable overrides is validated, since a service starts without that variable.
    """
    # An old model file is still there until `serve` starts or a setting is saved.
    values = {name: model for name, model in file.old_model_choices().items() if model}
    for name, entry in file.entries().items():
        is_relative = _is_relative_path(name, entry.value)
        values[name] = str(file.path.parent / entry.value) if is_relative else entry.value
        if cause := validation_error(name, values[name]):
            raise file.error_at(entry.line, f"{name}: {cause}")
    return values


def validation_error(name: str, value: str) -> str | None:
    """Returns why the setting cannot have this value, or None if it can."""
    values: dict[str, Any] = {"timezone": "UTC", name: value}
    try:
        Settings(**values)
    except ValidationError as error:
        return _causes(error).get(name)
    return None


def with_absolute_path(name: str, value: str) -> str:
    """Makes a path that was typed in a shell absolute. Any other value is returned unchanged."""
    return str(Path(value).absolute()) if _is_relative_path(name, value) else value


def variable_name(name: str) -> str:
    return ENV_PREFIX + name.upper()


def _is_relative_path(name: str, value: str) -> bool:
    # A model's name has a slash too, so only a leading dot makes it a path.
    is_path = has_type(name, Path) or (name.endswith("model") and value.startswith("."))
    return is_path and not value.startswith(("/", "~"))


def _causes(error: ValidationError) -> dict[str, str]:
    return {str(each["loc"][0]): each["msg"].removeprefix("Value error, ") for each in error.errors()}
