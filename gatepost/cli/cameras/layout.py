"""Reads typed shapes, and edits one part of a camera's layout."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import ValidationError

from camera.layout import Area, Line, Point
from camera.live.config import CameraConfig
from camera.live.roster import Roster
from camera.names import fold, is_plain_text
from gatepost.cli import terminal
from gatepost.cli.cameras.choices import read_name
from gatepost.cli.cameras.layout_commands import Part
from gatepost.errors import CommandError

Shape = Area | Line


class Shapes:
    """One camera's zones, or its lines, or its masks of one kind."""

    def __init__(self, data: Path, camera: str, part: Part, noun: str) -> None:
        self._roster, self._part, self._noun = Roster(data), part, noun
        self._camera = self._roster.get(read_name(camera))

    def add(self, name: str, typed: Sequence[str]) -> None:
        new = self._read(name, [_read_point(word) for text in typed for word in text.split()])

        def with_new(shapes: list[Shape]) -> list[Shape]:
            if any(fold(shape.name) == fold(name) for shape in shapes):
                raise CommandError(
                    f"{self._camera.name} already has the {self._noun} {new.name}; remove it first"
                )
            return [*shapes, new]

        self._edit(with_new)
        if self._part == "privacy" and not self._camera.mask_recording and not self._camera.is_folder:
            terminal.note("The recording on disk stays whole, unless the camera is set to --mask-recording.")

    def remove(self, name: str) -> None:
        def without(shapes: list[Shape]) -> list[Shape]:
            kept = [shape for shape in shapes if fold(shape.name) != fold(name)]
            if len(kept) == len(shapes):
                others = f"; there are: {', '.join(shape.name for shape in shapes)}" if shapes else ""
                raise CommandError(f"{self._camera.name} has no {self._noun} named {name}{others}")
            return kept

        self._edit(without)

    def show(self, *, as_json: bool) -> None:
        shapes = self._of(self._camera)
        if as_json:
            terminal.show_json({self._part: [shape.model_dump(mode="json") for shape in shapes]})
        elif not shapes:
            terminal.show(terminal.line(f"{self._camera.name} has no {self._noun}s."))
        else:
            for shape in shapes:
                points = shape.corners if isinstance(shape, Area) else (shape.start, shape.end)
                terminal.show(terminal.line(f"{shape.name}  {' '.join(f'{x:g},{y:g}' for x, y in points)}"))

    def _of(self, camera: CameraConfig) -> list[Shape]:
        return list(getattr(camera.layout, self._part))

    def _edit(self, edit: Callable[[list[Shape]], list[Shape]]) -> None:
        def edited(camera: CameraConfig) -> CameraConfig:
            layout = camera.layout.model_copy(update={self._part: tuple(edit(self._of(camera)))})
            return camera.model_copy(update={"layout": layout})

        self._camera = self._roster.change(self._camera.name, edited)

    def _read(self, name: str, points: list[Point]) -> Shape:
        if not is_plain_text(name) or not name.strip():
            raise CommandError(f"the {self._noun}'s name is empty, or is not plain text")
        if not name.strip("0123456789., ") and "," in name:
            raise CommandError(f"give the {self._noun} a name before its points")
        if self._part == "lines" and len(points) != 2:
            raise CommandError(f"a line has two points, its start and its end, not {len(points)}")
        if len(points) < 2:
            raise CommandError(f"the {self._noun} needs three or more corners, or two of a rectangle")
        try:
            if self._part == "lines":
                return Line(name=name, start=points[0], end=points[1])
            return Area(name=name, corners=_rectangle(*points) if len(points) == 2 else tuple(points))
        except ValidationError as error:
            first = error.errors()[0]
            limit = first.get("ctx", {}).get("max_length")
            what = "characters in its name" if first["loc"] == ("name",) else "corners"
            cause = f"it may have at most {limit} {what}" if limit else first["msg"]
            raise CommandError(
                f"cannot add the {self._noun}: {cause.removeprefix('Value error, ')}"
            ) from error


def _rectangle(one: Point, other: Point) -> tuple[Point, ...]:
    return one, (other[0], one[1]), other, (one[0], other[1])


def _read_point(text: str) -> Point:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise CommandError(f"{text!r} is not a point such as 0.25,0.8") from None
    if not (0 <= x <= 1 and 0 <= y <= 1):
        raise CommandError(f"{text} is outside the picture: give fractions from 0 to 1, not pixels")
    return x, y
