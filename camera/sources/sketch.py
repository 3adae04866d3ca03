"""Draws a camera's layout and a grid of coordinates over its picture, for placing zones by."""

import math

from PIL import Image, ImageDraw, ImageFont

from camera.layout import Layout, Line, Point
from camera.masks import black_out
from camera.video.frame import Frame

_LEAST_WIDTH_PX = 960  # Smaller, and the labels would hide the scene.
_GRID, _ZONE, _LINE, _IGNORE, _PRIVACY = "#ffffff60", "#30e070", "#ffd030", "#ff6050", "#80b0ff"


def sketch(frame: Frame, layout: Layout) -> Image.Image:
    image = Image.fromarray(black_out(frame.rgb().copy(), layout.privacy))
    if image.width < _LEAST_WIDTH_PX and image.height < _LEAST_WIDTH_PX:
        image = image.resize((_LEAST_WIDTH_PX, max(round(image.height * _LEAST_WIDTH_PX / image.width), 1)))
    pen = _Pen(image)
    for tenth in (step / 10 for step in range(1, 10)):
        pen.stroke([(tenth, 0), (tenth, 1)], _GRID, thin=True)
        pen.stroke([(0, tenth), (1, tenth)], _GRID, thin=True)
        pen.write((tenth, 0.02), f"{tenth:g}", "white")
        pen.write((0.02, tenth), f"{tenth:g}", "white")
    for areas, colour in ((layout.zones, _ZONE), (layout.ignore, _IGNORE), (layout.privacy, _PRIVACY)):
        for area in areas:
            pen.stroke([*area.corners, area.corners[0]], colour)
            pen.write(_middle(area.corners), area.name, colour)
    for line in layout.lines:
        middle, inside = _middle((line.start, line.end)), _inside_of(line, image.width / image.height)
        pen.stroke([line.start, line.end], _LINE)
        pen.stroke([middle, inside], _LINE, thin=True)
        pen.write(inside, f"{line.name}: in", _LINE)
    return image


class _Pen:
    """Draws in relative coordinates."""

    def __init__(self, image: Image.Image) -> None:
        self._draw = ImageDraw.Draw(image, "RGBA")
        self._width, self._height = image.size
        self._unit = max(max(image.size) // 480, 1)
        self._font = ImageFont.load_default(8 * self._unit)

    def stroke(self, points: list[Point], colour: str, *, thin: bool = False) -> None:
        self._draw.line([self._pixel(point) for point in points], colour, 1 if thin else self._unit)

    def write(self, point: Point, text: str, colour: str) -> None:
        self._draw.text(
            self._pixel(point), text, colour, self._font, "mm", stroke_width=2, stroke_fill="black"
        )

    def _pixel(self, point: Point) -> tuple[float, float]:
        return point[0] * self._width, point[1] * self._height


def _middle(points: tuple[Point, ...]) -> Point:
    return sum(x for x, _ in points) / len(points), sum(y for _, y in points) / len(points)


def _inside_of(line: Line, aspect: float) -> Point:
    """A little to the right of the line's middle, for someone who walks along it."""
    x, y = _middle((line.start, line.end))
    dx, dy = (line.end[0] - line.start[0]) * aspect, line.end[1] - line.start[1]
    reach = 0.08 / math.hypot(dx, dy)
    return x - dy * reach / aspect, y + dx * reach
