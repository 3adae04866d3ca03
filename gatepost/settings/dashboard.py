"""Shows the settings in the dashboard and the health report, and saves the changes that a browser makes."""

from collections.abc import Iterator, Mapping

from pydantic import SecretStr

from agent.errors import BadInput
from agent.health.report import Problem
from common.text import as_sentence, format_list
from gatepost.errors import CommandError
from gatepost.settings.fields import SPECS, Settings, choices_of, describe_reading, format_value, has_type
from gatepost.settings.file import FILE_NAME
from gatepost.settings.store import SettingsState, SettingsStore, variable_name
from web.context import SettingInfo, SettingsListing


class DashboardSettings:
    """Implements the dashboard's `SettingsService`."""

    def __init__(self, store: SettingsStore) -> None:
        self._store = store

    def listing(self) -> SettingsListing:
        state = self._store.state()
        return SettingsListing(settings=[self._describe(name, state) for name in SPECS], error=state.error)

    def change(self, changes: Mapping[str, str | None]) -> None:
        for name in changes:
            if name not in SPECS:
                raise BadInput(f"there is no setting named {name[:40]}")
            if not SPECS[name].in_dashboard:
                raise BadInput(f"for safety, {name} can be changed only on Gatepost's own machine")
        try:
            self._store.save(changes)
        except CommandError as error:
            raise BadInput(str(error)) from error

    def picture_hosts(self) -> tuple[str, ...]:
        return self._store.current.picture_hosts

    def _describe(self, name: str, state: SettingsState) -> SettingInfo:
        spec, field, source = SPECS[name], Settings.model_fields[name], self._store.source(name)
        is_secret = has_type(name, SecretStr)
        default = getattr(state.current, name) if field.default_factory else field.default
        return SettingInfo(
            name=name,
            group=spec.group,
            label=spec.label,
            help=f"{spec.help} {describe_reading(name, getattr(state.current, name))}".rstrip(),
            value=None if is_secret else self._store.variables.get(name) or state.file_values.get(name),
            default=spec.unset or format_value(default),
            choices=list(choices_of(name)),
            source=source,
            variable=variable_name(name),
            secret=is_secret,
            in_dashboard=spec.in_dashboard,
            needs_restart=spec.needs_restart,
            pending_restart=name in state.pending_restart,
        )


def settings_problems(store: SettingsStore) -> Iterator[Problem]:
    """Reports saved settings that are not in force."""
    state = store.state()
    if state.error:
        yield Problem(
            component="service",
            kind="settings_invalid",
            level="warning",
            summary="The settings file cannot be used",
            detail=f"{as_sentence(state.error.replace(f'{state.current.data}/', ''))} "
            "The last valid settings stay in force only until Gatepost restarts.",
            remedy=f"Correct {FILE_NAME} in the data folder before the next restart.",
        )
    if state.pending_restart:
        yield Problem(
            component="service",
            kind="settings_need_restart",
            level="notice",
            summary="A changed setting needs a restart",
            detail=f"Not yet in force: {format_list(state.pending_restart)}.",
            remedy="Restart Gatepost. If it is a service, run: gatepost service restart",
        )
