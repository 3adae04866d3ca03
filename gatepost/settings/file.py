"""Reads and writes the settings file, which has a `name = value` on each line.

No message quotes a line, since a line may hold a password.
"""

import codecs
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from dotenv import dotenv_values
from pydantic import SecretStr

from common.files import make_private_folder, write_private
from common.locks import file_lock
from gatepost.errors import CommandError
from gatepost.settings.fields import ENV_PREFIX, SPECS, Settings, has_type

FILE_NAME = "settings.conf"
OLD_MODEL_FILES = {"model": "model.txt", "large_model": "large-model.txt"}
"""Where earlier releases kept these settings. An old data folder or backup may still have them."""
MAX_FILE_BYTES = 100_000

_LOCK_NAME = ".settings.lock"
_SECRET_NAMES = "|".join(name for name in SPECS if has_type(name, SecretStr))
_CURLY_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")

log = logging.getLogger(__name__)
# It would warn about "line 1" of a value that this module reports with its real line.
logging.getLogger("dotenv.main").setLevel(logging.ERROR)


@dataclass(frozen=True, slots=True)
class SettingLine:
    name: str
    value: str
    line: int


def normalize_name(text: str) -> str:
    """Turns a name such as `Keep-Days` or `export GATEPOST_KEEP_DAYS` into `keep_days`."""
    name = re.sub(r"[\s-]+", "_", text.strip().lower())
    return name.removeprefix("export_").removeprefix(ENV_PREFIX.lower())


def nearest_name(name: str) -> str | None:
    """Returns the setting that a misspelt name most likely means."""
    near = get_close_matches(name, Settings.model_fields, n=1)
    return next(iter(near or [known for known in Settings.model_fields if name in known.split("_")]), None)


def known_name(text: str) -> str:
    """Returns the normalized name, or raises `CommandError` if the file can have no such setting."""
    if (name := normalize_name(text)) == "data":
        raise CommandError("the settings file is in the data folder, so only GATEPOST_DATA can set that")
    if name in ("host", "port", "tls"):
        raise CommandError(
            f"{name} is not a setting; give --{name} to gatepost serve or gatepost service install"
        )
    if name not in Settings.model_fields:
        advice = f"did you mean {near}?" if (near := nearest_name(name)) else "see: gatepost settings list"
        raise CommandError(f"there is no setting named {text.strip()}; {advice}")
    return name


class SettingsFile:
    def __init__(self, data: Path) -> None:
        self.path = data / FILE_NAME

    @cached_property
    def _lock(self) -> AbstractContextManager[object]:
        return file_lock(self.path.with_name(_LOCK_NAME))

    def entries(self) -> dict[str, SettingLine]:
        """Returns the lines that set something. A name with no value counts as unset."""
        found: dict[str, SettingLine] = {}
        for entry in self._parse():
            if (first := found.setdefault(entry.name, entry)).value != entry.value:
                raise self.error_at(entry.line, f"{entry.name} has another value on line {first.line}")
        return {name: entry for name, entry in found.items() if entry.value}

    def mentions(self, name: str) -> bool:
        """Returns whether a line has this name, which need not be a real setting's."""
        return any(_name_on(line) == name for line in self._lines())

    def change(self, values: Mapping[str, str | None]) -> None:
        """Sets all the values in one step. None removes a setting. Other lines stay, even invalid ones."""
        new_lines = {name: f"{name} = {_quote(value)}" for name, value in values.items() if value}
        try:
            make_private_folder(self.path.parent)
            with self._lock:
                lines = []
                for line in self._lines():
                    if (name := _name_on(line)) not in values:
                        lines.append(line)
                    elif name in new_lines:
                        lines.append(new_lines.pop(name))
                # It always ends in a newline, because an empty file looks like an editor's failed save.
                write_private(self.path, "\n".join([*lines, *new_lines.values()]).encode() + b"\n")
        except OSError as error:
            raise CommandError(f"cannot write {self.path}: {error.strerror}") from error

    def old_model_choices(self) -> dict[str, str]:
        """Returns the models that `OLD_MODEL_FILES` name, by setting."""
        choices = {}
        for name, file_name in OLD_MODEL_FILES.items():
            path = self.path.with_name(file_name)
            try:
                choices[name] = _decode_model_choice(path.read_bytes())
            except OSError as error:
                if os.path.lexists(path):
                    log.warning("%s is ignored, since it cannot be read: %s", path, error.strerror)
        return choices

    def migrate_model_files(self) -> None:
        """Moves the choices in `OLD_MODEL_FILES` into this file.

        A model that this file already names stays, because that is the one that was in use. A failure is
        only a warning, since a full disk must not stop `serve` from starting.
        """
        for name, model in self.old_model_choices().items():
            old = self.path.with_name(OLD_MODEL_FILES[name])
            try:
                with self._lock:
                    if os.path.lexists(old):  # Otherwise another process has just moved it.
                        self._migrate_model_file(old, name, model)
            except (CommandError, OSError) as error:
                log.warning("The model in %s could not be moved into %s: %s", old, FILE_NAME, error)

    def _migrate_model_file(self, old: Path, name: str, model: str) -> None:
        entry = self.entries().get(name)
        if model and entry and entry.value != model:
            old.replace(unused := old.with_name(f"{old.name}.unused"))
            log.warning(
                "%s was not in use, since %s sets %s. It is now %s.", old, FILE_NAME, name, unused.name
            )
            return
        if model and not entry:
            self.change({name: model})
        old.unlink()

    def find_misnamed(self) -> Path | None:
        """Returns a file that was probably meant to be this one, as when an editor adds `.txt`."""
        if os.path.lexists(self.path) or not os.access(self.path.parent, os.R_OK):
            return None
        return min(self.path.parent.glob("[Ss]ettings*"), default=None)

    def error_at(self, line: int, cause: str) -> CommandError:
        return CommandError(f"{self.path}, line {line}: {cause}")

    def _parse(self) -> Iterator[SettingLine]:
        for number, line in enumerate(self._lines(), 1):
            if not line.strip() or line.lstrip().startswith(("#", ";")):
                continue
            name, equals, value = line.partition("=")
            if not (equals and re.fullmatch(r"[\w\s-]+", name) and name.strip()):
                raise self.error_at(number, "write it as NAME = VALUE, or begin it with # for a comment")
            try:
                yield SettingLine(known_name(name), _unquote(value), number)
            except CommandError as error:
                raise self.error_at(number, str(error)) from error

    def _lines(self) -> list[str]:
        try:
            with self.path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise CommandError(
                    f"{self.path} is over {MAX_FILE_BYTES:,} bytes, so it is not a settings file"
                )
            return [line.rstrip("\n") for line in io.StringIO(content.decode("utf-8-sig"), newline=None)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CommandError(f"cannot read {self.path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise self.error_at(line, "this is not UTF-8; save the file as plain text in UTF-8") from None


def _name_on(line: str) -> str:
    return normalize_name(line.partition("=")[0])


def _unquote(text: str) -> str:
    if text.lstrip().startswith(("\u201c", "\u2018")):  # TextEdit types curly quotes.
        text = text.translate(_CURLY_QUOTES)
    parsed = dotenv_values(stream=io.StringIO(f"value={text}"), interpolate=False)
    if "value" not in parsed:
        raise CommandError("a quote is not closed, or something follows it")
    value = parsed["value"] or ""
    # Appending to a file that has no last line break joins two lines, and a value is shown in messages.
    if secret := re.search(rf"({_SECRET_NAMES})\s*=", value, re.IGNORECASE):
        raise CommandError(f"{secret[1]} must be on a line of its own")
    return value


def _quote(value: str) -> str:
    if any(unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") for letter in value):
        raise CommandError("a setting must be one line of plain text")
    if re.fullmatch(r"[\w/~.:,@%+-]+( [\w/~.:,@%+-]+)*", value):
        return value
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _decode_model_choice(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        text = os.fsdecode(content.removeprefix(codecs.BOM_UTF8))
    line = text.strip("\r\n")
    is_folder = line.startswith("/") and os.access(line, os.F_OK)  # Its name may end in a space.
    return line if is_folder else line.strip()
