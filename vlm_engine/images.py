"""Opens image files that are held as bytes."""

import io
from collections.abc import Sequence

from PIL import Image

from vlm_engine.errors import BadRequest

SAFE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
"""The formats accepted from untrusted callers. Some of Pillow's other readers run external programs."""


class LazyImages(Sequence[Image.Image]):
    """Opens an image each time it is asked for, so that only one at a time need be decoded."""

    def __init__(self, encoded: Sequence[bytes], formats: tuple[str, ...] | None = None) -> None:
        self._encoded, self._formats = encoded, formats

    def __len__(self) -> int:
        return len(self._encoded)

    def __getitem__(self, index: int) -> Image.Image:  # type: ignore[override]
        try:
            return Image.open(io.BytesIO(self._encoded[index]), formats=self._formats)
        except Image.DecompressionBombError as error:
            raise BadRequest(f"Picture {index + 1} has far more than 8192 x 8192 pixels") from error
        except (OSError, ValueError) as error:
            formats = ", ".join(self._formats or SAFE_FORMATS)
            raise BadRequest(
                f"Picture {index + 1} is in no format that can be read, such as {formats}"
            ) from error
