"""Declares each setting: its type, its default, and how its value may be typed.

A new setting is one field of `Settings`, with a `SettingSpec`. The variable, the line in the file, the
`settings` command, the API and the dashboard's form all follow from that.
"""

import logging
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args, get_origin
from zoneinfo import ZoneInfo, available_timezones

import platformdirs
import tzlocal
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from agent.errors import BadInput
from agent.retention.policy import RetentionLimits
from common.text import MB, format_size
from gatepost.settings.location import read_location
from vlm_engine.config import normalize_kv
from vlm_engine.errors import ModelError

if TYPE_CHECKING:
    from agent.query.calendar import Calendar, WeeklyHours

ENV_PREFIX = "GATEPOST_"
MIN_SIZE_BYTES = 200 * MB
"""Below this, the recorder would stop for lack of space before retention removed anything."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SettingSpec:
    """How a setting is shown, and how it may be changed."""

    group: Literal["General", "Storage", "Models", "Connections", "Folders"]
    label: str
    help: str
    unset: str = ""
    """What having no value means, where the default is not a fixed value."""
    needs_restart: bool = False
    """Whether a change applies only at the next start. Read other settings from `SettingsStore.current`."""
    in_dashboard: bool = False
    """Whether a browser may change it. Leave this off for anything that names a file, a model or another
    machine: a stolen login must not be enough to run code, or to send data elsewhere."""


def default_data() -> Path:
    return platformdirs.user_data_path("gatepost")


def host_zone() -> ZoneInfo | None:
    """Returns this machine's named zone. A fixed offset would be wrong across a clock change."""
    try:
        name = tzlocal.get_localzone_name()
        return ZoneInfo(name) if name else None
    except (LookupError, ValueError, OSError) as error:
        log.debug("Reading this machine's time zone failed: %s", error)
        return None


def _host_zone_or_utc() -> ZoneInfo:
    zone = host_zone()
    if zone is None:
        log.warning(
            "This machine names no time zone, so times are in UTC. Run: gatepost settings set timezone NAME"
        )
    return zone or ZoneInfo("UTC")


def ambiguous_readings(text: str) -> tuple[str, str] | None:
    """Returns a value such as "1.500 GB" as a decimal and as thousands, or None if it reads only one way."""
    if not (found := re.fullmatch(r"\s*([1-9]\d{0,2})[.,](\d{3})(\D*)", text)):
        return None
    whole, fraction, unit = found[1], found[2], found[3].strip()
    # A fourth decimal keeps the decimal reading itself from being ambiguous.
    digits = fraction.rstrip("0") if fraction.endswith("0") else f"{fraction}0"
    return f"{whole}.{digits}{unit}" if digits else f"{whole}{unit}", f"{whole}{fraction}{unit}"


def _with_decimal_point(text: str) -> str:
    """Turns a decimal comma into a point, and refuses a number whose separator can be read two ways."""
    if not (found := re.fullmatch(r"\s*(\d+(?:[.,'\s]\d+)+)\D*", text)):
        return text
    number = found[1]
    if readings := ambiguous_readings(text):
        mark = "point" if "." in number else "comma"
        raise ValueError(
            f"{text.strip()!r} is ambiguous, since the {mark} may separate decimals or thousands; "
            f"write {' or '.join(readings)}"
        )
    if not re.fullmatch(r"\d+[.,]\d+", number):
        raise ValueError(f"{text.strip()!r} has separators between its digits; write it without them")
    return text.replace(",", ".", 1)


def _parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Pydantic reads as far as it can and drops the rest, so "1,500GB" would be one byte.
    pattern = r"\s*(\d{1,18}(?:\.\d+)?|\.\d+)\s*([kmgt]i?b|[kmgtb])?\s*"
    if not re.fullmatch(pattern, size := _with_decimal_point(value), re.IGNORECASE):
        raise ValueError(f"{value!r} is not a size such as 500MB, 6GB or 1.5TB")
    return size


def _check_min_size(size: ByteSize) -> ByteSize:
    # A "500" that was meant as gigabytes must not wipe the recordings.
    if size < MIN_SIZE_BYTES:
        raise ValueError(f"{size:,} bytes is under {format_size(MIN_SIZE_BYTES)}; give a unit, as in 50GB")
    return size


def _parse_days(value: object) -> object:
    if not isinstance(value, str):
        return value
    days = _with_decimal_point(value)
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:d|days?)?\s*", days, re.IGNORECASE)):
        raise ValueError(f"{value!r} is not a number of days, such as 14 or 0.5")
    return float(found[1])


def _parse_fraction(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace(",", ".")  # No fraction is in the thousands, so a comma can only be decimal.
    percent = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", text)
    return float(percent[1]) / 100 if percent else text


def _parse_hosts(value: object) -> object:
    if not isinstance(value, str):
        return value
    hosts = value.lower().replace(",", " ").split()
    if not all(re.fullmatch(r"[\w.-]+:[1-9]\d{0,4}", host) for host in hosts):
        raise ValueError("give each as HOST:PORT, as in homeassistant.local:8123")
    return hosts


def _parse_zone(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return ZoneInfo(value)
    except (LookupError, ValueError, OSError):
        known = {zone.lower(): zone for zone in available_timezones()}
        if spelling := known.get(value.strip().lower()):
            return ZoneInfo(spelling)
        raise ValueError(f"{value!r} is not a time zone; use a name such as Europe/London") from None


def _check_location(text: str | None) -> str | None:
    return text and ", ".join(f"{degrees:.4f}" for degrees in read_location(text))


@lru_cache(maxsize=4)
def _read_opening_hours(text: str | None) -> tuple["WeeklyHours", ...]:
    if not text:
        return ()
    from agent.language.times import read_opening_hours  # Slow to import.

    try:
        hours = read_opening_hours(text)
    except BadInput as error:
        raise ValueError(str(error)) from error
    if not hours:
        raise ValueError("give the days and hours when you are open, such as: mon-fri 9-17, sat 10-14")
    return hours


def _check_opening_hours(text: str | None) -> str | None:
    _read_opening_hours(text)
    return text


def _check_broker_url(url: SecretStr | None) -> SecretStr | None:
    pattern = r"rediss?://(?:[^@/?#\s]*@)?(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?(?:/\d*)?(?:\?ssl_\S+)?"
    if url and not re.fullmatch(pattern, url.get_secret_value()):
        raise ValueError("give one such as redis://:PASSWORD@HOST:6379/0, with the password percent-encoded")
    return url


def _check_kv(value: str) -> str:
    try:
        return normalize_kv(value)
    except ModelError as error:
        raise ValueError(str(error)) from error


def _resolve_path(path: Path | None) -> Path | None:
    try:
        return path and path.expanduser().resolve()
    except (RuntimeError, OSError) as error:
        # The path is left out, since a viewer can read this in the health report.
        raise ValueError("this path starts with an unknown ~user, or its links cannot be followed") from error


_LOWER_CASE = BeforeValidator(lambda word: word.strip().lower())
_DEFAULT_LIMITS = RetentionLimits()

_Size = Annotated[ByteSize, BeforeValidator(_parse_size), AfterValidator(_check_min_size)]
_Days = Annotated[float, Field(gt=0, le=36_500), BeforeValidator(_parse_days)]
_Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_fraction)]
_OptionalPath = Annotated[Path | None, AfterValidator(_resolve_path)]


class Settings(BaseSettings):
    """The value of every setting at one moment."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    timezone: Annotated[
        ZoneInfo,
        BeforeValidator(_parse_zone),
        SettingSpec(
            "General",
            "Time zone",
            "Times are shown and read in this zone, such as America/Chicago.",
            unset="This machine's zone",
            in_dashboard=True,
        ),
    ] = Field(default_factory=_host_zone_or_utc)
    location: Annotated[
        str | None,
        AfterValidator(_check_location),
        SettingSpec(
            "General",
            "Location",
            "Latitude and longitude from a map, such as 51.5074, -0.1278. Sunrise and sunset are computed "
            "from it, on this machine.",
            unset="Sunrise at 06:00, sunset at 18:00",
            in_dashboard=True,
        ),
    ] = None
    opening_hours: Annotated[
        str | None,
        AfterValidator(_check_opening_hours),
        SettingSpec(
            "General",
            "Opening hours",
            'Such as mon-fri 9-17:30, sat 10-14. Rules and questions can then say "after closing".',
            in_dashboard=True,
        ),
    ] = None
    decode_share: Annotated[
        _Fraction,
        SettingSpec(
            "General",
            "Share of the processor for decoding",
            "From 0 to 1, or a percentage. Above it, idle cameras are checked on keyframes only.",
            in_dashboard=True,
        ),
    ] = 0.25
    log: Annotated[
        Literal["debug", "info", "warning"],
        _LOWER_CASE,
        SettingSpec("General", "Log level", "How much is logged. Debug adds tracebacks.", in_dashboard=True),
    ] = "warning"

    keep_days: Annotated[
        _Days,
        SettingSpec(
            "Storage",
            "Days to keep footage without events",
            "If a lower limit would delete much footage, the deletion first waits on the System page.",
            in_dashboard=True,
        ),
    ] = _DEFAULT_LIMITS.quiet_days
    keep_event_days: Annotated[
        _Days,
        SettingSpec(
            "Storage", "Days to keep events", "Protected events are never deleted.", in_dashboard=True
        ),
    ] = _DEFAULT_LIMITS.event_days
    max_storage: Annotated[
        _Size | None,
        SettingSpec(
            "Storage",
            "Storage limit",
            "The most that recordings and events may fill, such as 500GB.",
            unset="No limit",
            in_dashboard=True,
        ),
    ] = None
    min_free: Annotated[
        _Size,
        SettingSpec(
            "Storage",
            "Disk space to keep free",
            "The oldest footage is deleted to keep this much free.",
            in_dashboard=True,
        ),
    ] = ByteSize(_DEFAULT_LIMITS.min_free_bytes)

    memory: Annotated[
        _Size | None,
        SettingSpec(
            "Models",
            "Memory to plan for",
            "Models are chosen and sized to fit a machine with this much, such as 6GB.",
            unset="This machine's memory",
            in_dashboard=True,
        ),
    ] = None
    kv: Annotated[
        str,
        _LOWER_CASE,
        AfterValidator(_check_kv),
        SettingSpec(
            "Models", "KV cache compression", "One of auto, off, or widths such as k4v4.", in_dashboard=True
        ),
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "avx512", "avx2", "neon", "portable", "off"],
        _LOWER_CASE,
        SettingSpec(
            "Models",
            "CPU kernels",
            "Which kernels run models on Linux.",
            needs_restart=True,
            in_dashboard=True,
        ),
    ] = "auto"
    model: Annotated[
        str | None,
        SettingSpec(
            "Models", "Model", "It describes events. You can choose it on the System page.", unset="Automatic"
        ),
    ] = None
    large_model: Annotated[
        str | None,
        SettingSpec("Models", "Large model", "It answers questions. You can choose it on the System page."),
    ] = None
    draft_model: Annotated[
        str | None, SettingSpec("Models", "Draft model", "A small model for speculative decoding on a Mac.")
    ] = None
    detector: Annotated[
        _OptionalPath,
        SettingSpec("Models", "Detector", "Your own ONNX file.", unset="Built in", needs_restart=True),
    ] = None

    picture_hosts: Annotated[
        tuple[str, ...],
        NoDecode,
        BeforeValidator(_parse_hosts),
        SettingSpec("Connections", "Picture hosts", "The hosts from which a chat's pictures may be fetched."),
    ] = ()
    database_url: Annotated[
        SecretStr | None,
        SettingSpec("Connections", "Database", "A PostgreSQL address.", unset="SQLite", needs_restart=True),
    ] = None
    broker_url: Annotated[
        SecretStr | None,
        AfterValidator(_check_broker_url),
        SettingSpec("Connections", "Broker", "A Redis or Valkey address, for workers.", needs_restart=True),
    ] = None

    data: Annotated[
        Path,
        AfterValidator(_resolve_path),
        SettingSpec("Folders", "Data folder", "Only GATEPOST_DATA can set it.", needs_restart=True),
    ] = Field(default_factory=default_data)
    cache: Annotated[
        _OptionalPath,
        SettingSpec(
            "Folders",
            "Cache folder",
            "It holds files that are built from models.",
            unset="Your user's cache folder",
            needs_restart=True,
        ),
    ] = None
    footage: Annotated[
        _OptionalPath, SettingSpec("Folders", "Sample clips", "They are used by the demo and by benchmarks.")
    ] = None

    @property
    def database(self) -> str | None:
        return self.database_url.get_secret_value() if self.database_url else None

    @property
    def calendar(self) -> "Calendar":
        from agent.query.calendar import Calendar, Location  # Slow to import.

        location = Location(*read_location(self.location)) if self.location else None
        return Calendar(self.timezone, location, _read_opening_hours(self.opening_hours))

    @property
    def plan_key(self) -> tuple[object, ...]:
        """The values that decide which models are loaded, and how. A change calls for a new plan."""
        return self.model, self.large_model, self.draft_model, self.kv, self.memory

    @property
    def retention(self) -> RetentionLimits:
        return RetentionLimits(self.keep_days, self.keep_event_days, self.max_storage, self.min_free)


class WorkerSettings(Settings):
    """The settings of a process that runs only models, so that its memory plan has no cameras."""


SPECS = {
    name: next(each for each in field.metadata if isinstance(each, SettingSpec))
    for name, field in Settings.model_fields.items()
}


def has_type(name: str, kind: type) -> bool:
    """Returns whether the setting's value, when it has one, is of this type."""
    annotation = Settings.model_fields[name].annotation
    return kind in (annotation, *get_args(annotation))


def choices_of(name: str) -> tuple[str, ...]:
    """Returns the only values that the setting can have, or nothing if there is no such list."""
    annotation = Settings.model_fields[name].annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def describe_reading(name: str, value: str | None) -> str:
    """Says how a valid value was read, for a setting that takes free text. For any other, returns ""."""
    if name == "opening_hours" and value:
        return f"Open {'; '.join(map(str, _read_opening_hours(value)))}."
    return ""


def format_value(value: object) -> str:
    """Formats a setting's value for people. A secret becomes asterisks."""
    match value:
        case None | ():
            return "none"
        case ByteSize():
            return value.human_readable(decimal=True)
        case float():
            return f"{value:g}"
        case tuple():
            return ", ".join(value)
    return str(value)
