"""Declares each setting: its type, its default, and how its value may be typed."""

import logging
import re
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, available_timezones

import platformdirs
import tzlocal
from pydantic import ByteSize, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from agent.retention.policy import GB, RetentionLimits
from vlm_engine.config import normalize_kv
from vlm_engine.errors import ModelError

ENV_PREFIX = "GATEPOST_"
MIN_SIZE_BYTES = GB // 5
"""Below this, the recorder would stop for want of space before anything was removed to make some."""

Days = Annotated[float, Field(gt=0, le=36_500)]

log = logging.getLogger(__name__)


def default_data() -> Path:
    return platformdirs.user_data_path("gatepost")


def host_zone() -> ZoneInfo | None:
    """The named zone, not today's offset, so that dates across a clock change come out right."""
    try:
        name = tzlocal.get_localzone_name()
        return ZoneInfo(name) if name else None
    except (LookupError, ValueError, OSError) as error:
        log.debug("Reading this machine's time zone failed: %s", error)
        return None


def _host_zone_or_utc() -> ZoneInfo:
    zone = host_zone()
    if zone is None:
        log.warning("This machine names no time zone, so times are in UTC. Set GATEPOST_TIMEZONE.")
    return zone or ZoneInfo("UTC")


def ambiguous_readings(typed: str) -> tuple[str, str] | None:
    """Return a value such as "1.500 GB" as a decimal and as thousands, or None if it reads only one way."""
    if not (found := re.fullmatch(r"\s*([1-9]\d{0,2})[.,](\d{3})(\D*)", typed)):
        return None
    whole, fraction, unit = found[1], found[2], found[3].strip()
    # A fourth decimal keeps the decimal reading itself from being ambiguous.
    digits = fraction.rstrip("0") if fraction.endswith("0") else f"{fraction}0"
    return f"{whole}.{digits}{unit}" if digits else f"{whole}{unit}", f"{whole}{fraction}{unit}"


def _with_decimal_point(typed: str) -> str:
    """Turn a decimal comma into a point, and refuse a number whose separator can be read two ways."""
    if not (found := re.fullmatch(r"\s*(\d+(?:[.,'\s]\d+)+)\D*", typed)):
        return typed
    number = found[1]
    if readings := ambiguous_readings(typed):
        mark = "point" if "." in number else "comma"
        raise ValueError(
            f"{typed.strip()!r} is ambiguous, since the {mark} may separate decimals or thousands; "
            f"write {' or '.join(readings)}"
        )
    if not re.fullmatch(r"\d+[.,]\d+", number):
        raise ValueError(f"{typed.strip()!r} has separators between its digits; write it without them")
    return typed.replace(",", ".", 1)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    data: Path = Field(default_factory=default_data)
    timezone: ZoneInfo = Field(default_factory=_host_zone_or_utc)
    memory: ByteSize | None = None
    model: str | None = None
    large_model: str | None = None
    draft_model: str | None = None
    kv: str = "auto"
    detector: Path | None = None
    decode_share: float = Field(default=0.25, ge=0, le=1)
    keep_days: Days = RetentionLimits().quiet_days
    keep_event_days: Days = RetentionLimits().event_days
    max_storage: ByteSize | None = None
    min_free: ByteSize = ByteSize(RetentionLimits().min_free_bytes)
    picture_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    kernels: Literal["auto", "avx512", "avx2", "neon", "portable", "off"] = "auto"
    cache: Path | None = None
    footage: Path | None = None
    log: Literal["debug", "info", "warning"] = "warning"

    @property
    def database(self) -> str | None:
        return self.database_url.get_secret_value() if self.database_url else None

    @property
    def retention(self) -> RetentionLimits:
        return RetentionLimits(self.keep_days, self.keep_event_days, self.max_storage, self.min_free)

    @field_validator("memory", "max_storage", "min_free", mode="before")
    @classmethod
    def _read_size(cls, typed: object) -> object:
        # Pydantic reads as far as it can and drops the rest, so "1,500GB" would be one byte.
        shape = r"\s*(\d{1,18}(?:\.\d+)?|\.\d+)\s*([kmgt]i?b|[kmgtb])?\s*"
        if not isinstance(typed, str):
            return typed
        if not re.fullmatch(shape, size := _with_decimal_point(typed), re.IGNORECASE):
            raise ValueError(f"{typed!r} is not a size such as 500MB, 6GB or 1.5TB")
        return size

    @field_validator("memory", "max_storage", "min_free")
    @classmethod
    def _refuse_tiny(cls, size: ByteSize | None) -> ByteSize | None:
        # A "500" that was meant as gigabytes must not wipe the recordings.
        if size is not None and size < MIN_SIZE_BYTES:
            raise ValueError(f"{size:,} bytes is under {MIN_SIZE_BYTES // 10**6}MB; give a unit, as in 50GB")
        return size

    @field_validator("keep_days", "keep_event_days", mode="before")
    @classmethod
    def _read_days(cls, typed: object) -> object:
        if not isinstance(typed, str):
            return typed
        days = _with_decimal_point(typed)
        if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:d|days?)?\s*", days, re.IGNORECASE)):
            raise ValueError(f"{typed!r} is not a number of days, such as 14 or 0.5")
        return float(found[1])

    @field_validator("decode_share", mode="before")
    @classmethod
    def _read_percent(cls, typed: object) -> object:
        if not isinstance(typed, str):
            return typed
        share = typed.replace(",", ".")  # No share is in the thousands, so a comma can only be decimal.
        found = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", share)
        return float(found[1]) / 100 if found else share

    @field_validator("log", "kernels", "kv", mode="before")
    @classmethod
    def _ignore_case(cls, word: str) -> str:
        return word.strip().lower()

    @field_validator("picture_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, typed: object) -> object:
        hosts = typed.lower().replace(",", " ").split() if isinstance(typed, str) else None
        if not all(re.fullmatch(r"[\w.-]+:[1-9]\d{0,4}", each) for each in hosts or ()):
            raise ValueError("give each as HOST:PORT, as in homeassistant.local:8123")
        return typed if hosts is None else hosts

    @field_validator("broker_url")
    @classmethod
    def _check_broker(cls, url: SecretStr | None) -> SecretStr | None:
        shape = r"rediss?://(?:[^@/?#\s]*@)?(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?(?:/\d*)?(?:\?ssl_\S+)?"
        if url and not re.fullmatch(shape, url.get_secret_value()):
            raise ValueError(
                "give one such as redis://:PASSWORD@HOST:6379/0, with the password percent-encoded"
            )
        return url

    @field_validator("kv")
    @classmethod
    def _check_kv(cls, setting: str) -> str:
        try:
            return normalize_kv(setting)
        except ModelError as error:
            raise ValueError(str(error)) from error

    @field_validator("data", "detector", "cache", "footage")
    @classmethod
    def _make_absolute(cls, path: Path | None) -> Path | None:
        try:
            return path and path.expanduser().resolve()
        except (RuntimeError, OSError) as error:
            raise ValueError(f"{path}: {error}") from error

    @field_validator("timezone", mode="before")
    @classmethod
    def _find_zone(cls, name: object) -> object:
        if not isinstance(name, str):
            return name
        try:
            return ZoneInfo(name)
        except (LookupError, ValueError, OSError):
            known = {zone.lower(): zone for zone in available_timezones()}
            if spelling := known.get(name.strip().lower()):
                return ZoneInfo(spelling)
            raise ValueError(f"{name!r} is not a time zone; use a name such as Europe/London") from None


class WorkerSettings(Settings):
    """Of a process that runs only the models, so that its plan keeps no room for cameras."""
