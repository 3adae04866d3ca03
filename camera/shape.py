"""The true shape of a picture whose pixels are not square. Files and live cameras both use it."""

from fractions import Fraction

# Recorders that store half of each row ("1080N", "5M-N", "4K-N") often do not say so in the stream.
_HALF_WIDTH_SIZES = frozenset(
    {
        *((640, 720), (944, 1080), (960, 1080), (960, 1088)),
        *((1024, 1536), (1280, 1440), (1344, 1520), (1280, 1920), (1280, 1944), (1296, 1944), (1920, 2160)),
    }
)
_MAX_STRETCH = 4
# Sizes are rounded to whole blocks, so 896 x 512 and 1920 x 1088 both count as 16:9.
_SAME_SHAPE = 0.02


def pixel_aspect(width: int, height: int, declared: Fraction | float | None) -> float:
    """A pixel's width divided by its height, given the stored size and the ratio that the stream declares.

    Encoders declare square pixels by default, so the known half-width sizes are widened in spite of that.
    """
    if declared and declared != 1 and 1 / _MAX_STRETCH <= declared <= _MAX_STRETCH:
        return float(declared)
    return 2.0 if (width, height) in _HALF_WIDTH_SIZES else 1.0


def substream_pixel_aspect(width: int, height: int, own: float, main_shape: float | None) -> float:
    """The pixel aspect that gives a substream its main stream's shape (shown width divided by height).

    Cameras squeeze the whole of a 16:9 picture into 640 x 480 or 704 x 576, and do not say so.
    """
    if not main_shape:
        return own
    needed = main_shape * height / width
    is_different = abs(needed / own - 1) > _SAME_SHAPE
    return needed if is_different and 1 / _MAX_STRETCH <= needed <= _MAX_STRETCH else own
