"""What an owner draws on a camera's image: zones, counting lines and masks, in relative coordinates."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, model_validator

Fraction = Annotated[float, Field(ge=0, le=1)]
Point = tuple[Fraction, Fraction]
"""(0, 0) is the top left of the upright image, and (1, 1) is its bottom right."""
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]


def _check_has_area(corners: tuple[Point, ...]) -> tuple[Point, ...]:
    edges = zip(corners, corners[1:] + corners[:1], strict=True)
    if abs(sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in edges)) < 1e-6:
        raise ValueError("its corners enclose nothing; give them in order around the outline")
    return corners


Polygon = Annotated[tuple[Point, ...], Field(min_length=3, max_length=64), AfterValidator(_check_has_area)]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Area(_FrozenModel):
    name: Name
    corners: Polygon


class Line(_FrozenModel):
    """A counting line. Facing from `start` to `end` in the image, "in" is the side to the right."""

    name: Name
    start: Point
    end: Point

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if self.start == self.end:
            raise ValueError("its two ends are the same point")
        return self


class Layout(_FrozenModel):
    zones: tuple[Area, ...] = ()
    lines: tuple[Line, ...] = ()
    ignore: tuple[Area, ...] = ()
    """Nothing that stands in these areas is tracked, but they stay visible."""
    privacy: tuple[Area, ...] = ()
    """These areas are blacked out of every image."""
