"""The settings file: a `name = value` on each line. No message quotes a line, which may hold a password."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from dotenv.parser import parse_stream

from common.files import make_private_folder, write_private
from gatepost.errors import CommandError
from gatepost.settings.fields import ENV_PREFIX, Settings

FILE_NAME = "settings.conf"
MAX_FILE_BYTES = 100_000
_CURLY_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")


@dataclass(frozen=True, slots=True)
class SettingLine:
    name: str
    value: str
    line: int


def normalize_name(typed: str) -> str:
    """`Keep-Days` and `export GATEPOST_KEEP_DAYS` are both `keep_days`."""
    return (
        re.sub(r"[\s-]+", "_", typed.strip().lower()).removeprefix("export_").removeprefix(ENV_PREFIX.lower())
    )


def nearest_name(name: str) -> str | None:
    near = get_close_matches(name, Settings.model_fields, n=1)
    return next(iter(near or [known for known in Settings.model_fields if name in known.split("_")]), None)


def known_name(typed: str) -> str:
    if (name := normalize_name(typed)) == "data":
        raise CommandError("the file lies in the data folder, so only GATEPOST_DATA can name that")
    if name in ("host", "port", "tls"):
        raise CommandError(
            f"{name} is no setting; give --{name} to gatepost serve or gatepost service install"
        )
    if name not in Settings.model_fields:
        advice = f"did you mean {near}?" if (near := nearest_name(name)) else "see: gatepost settings list"
        raise CommandError(f"there is no setting named {typed.strip()}; {advice}")
    return name


class SettingsFile:
    def __init__(self, data: Path) -> None:
        self.path = data / FILE_NAME

    def entries(self) -> dict[str, SettingLine]:
        """A name with no value counts as unset."""
        found: dict[str, SettingLine] = {}
        for entry in self._parse():
            if (first := found.setdefault(entry.name, entry)).value != entry.value:
                raise self.error_at(entry.line, f"{entry.name} has another value on line {first.line}")
        return {name: entry for name, entry in found.items() if entry.value}

    def mentions(self, name: str) -> bool:
        """Whether or not that is a setting's name."""
        return any(_name_on(line) == name for line in self._lines())

    def change(self, values: Mapping[str, str | None]) -> None:
        """None removes a setting. Other lines stay as they are, even those that make no sense."""
        owed = {name: f"{name} = {_quoted(value)}" for name, value in values.items() if value}
        lines = []
        for line in self._lines():
            if (name := _name_on(line)) not in values:
                lines.append(line)
            elif name in owed:
                lines.append(owed.pop(name))
        try:
            make_private_folder(self.path.parent)
            write_private(self.path, "".join(f"{line}\n" for line in (*lines, *owed.values())).encode())
        except OSError as error:
            raise CommandError(f"cannot write {self.path}: {error.strerror}") from error

    def find_misnamed(self) -> Path | None:
        """Editors add `.txt` unasked."""
        if os.path.lexists(self.path) or not os.access(self.path.parent, os.R_OK):
            return None
        return min(self.path.parent.glob("[Ss]ettings*"), default=None)

    def error_at(self, line: int, cause: str) -> CommandError:
        return CommandError(f"{self.path}, line {line}: {cause}")

    def _parse(self) -> Iterator[SettingLine]:
        for number, line in enumerate(self._lines(), 1):
            if not line.strip() or line.lstrip().startswith(("#", ";")):
                continue
            typed, equals, rest = line.partition("=")
            if not (equals and re.fullmatch(r"[\w\s-]+", typed) and typed.strip()):
                raise self.error_at(number, "write it as NAME = VALUE, or begin it with # for a comment")
            try:
                yield SettingLine(known_name(typed), _unquoted(rest), number)
            except CommandError as error:
                raise self.error_at(number, str(error)) from error

    def _lines(self) -> list[str]:
        try:
            with self.path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise CommandError(f"{self.path} is over {MAX_FILE_BYTES:,} bytes, so it is no settings file")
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


def _unquoted(typed: str) -> str:
    if typed.lstrip().startswith(("\u201c", "\u2018")):  # As TextEdit makes them.
        typed = typed.translate(_CURLY_QUOTES)
    binding = next(parse_stream(io.StringIO(f"name={typed}")))
    if binding.error:
        raise CommandError("a quote is not closed, or something follows it")
    return binding.value or ""


def _quoted(value: str) -> str:
    if not value.isprintable():
        raise CommandError("a setting must be one line of plain text")
    if re.fullmatch(r"[\w/~.:,@%+-]+( [\w/~.:,@%+-]+)*", value):
        return value
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
