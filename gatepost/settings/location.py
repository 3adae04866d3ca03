"""Reads a latitude and a longitude, in the forms in which maps show them."""

import re
import unicodedata

_NUMBER = r"\d{1,3}(?:[.,]\d{1,20})?"
_ANGLE = rf"([-+]?)({_NUMBER})\s*(?:°\s*(?:({_NUMBER})\s*'\s*(?:({_NUMBER})\s*(?:\"|'')\s*)?)?)?"
_COORDINATES = re.compile(rf"{_ANGLE}([NS]?)(?:\s*[,;/]\s*|\s+|(?<=[NS])){_ANGLE}([EW]?)", re.IGNORECASE)
_IN_LINK = re.compile(r"(?:@|geo:|[?&](?:ll|q|coordinate)=|#map=\d+/)(-?[\d.]+)(?:[,/]|%2C)(-?[\d.]+)")
_PLAIN_MARKS = str.maketrans("\u2212\u2032\u2019\u2033\u201d\u00ba", "-''\"\"°")
MAX_CHARS = 2000


def read_location(text: str) -> tuple[float, float]:
    """Returns the latitude and longitude in degrees. Raises `ValueError` with the cause."""
    text = " ".join(unicodedata.normalize("NFKC", text[:MAX_CHARS].translate(_PLAIN_MARKS)).split()).strip(
        "()"
    )
    if in_link := _IN_LINK.search(text):
        text = ", ".join(in_link.groups())
    # "51,5" is more likely half of a location with a decimal comma than two whole numbers.
    if re.fullmatch(r"-?\d+,\d+", text) or not (found := _COORDINATES.fullmatch(text)):
        raise ValueError("give the latitude and then the longitude, as a map shows them: 51.5074, -0.1278")
    return _degrees("latitude", 90, *found.groups("")[:5]), _degrees("longitude", 180, *found.groups("")[5:])


def _degrees(name: str, limit: int, sign: str, whole: str, minutes: str, seconds: str, side: str) -> float:
    degrees, *parts = (float(each.replace(",", ".") or 0) for each in (whole, minutes, seconds))
    if max(parts) >= 60:
        raise ValueError(f"the {name} has 60 or more minutes or seconds")
    if sign and side:
        raise ValueError(f"the {name} has both a sign and the letter {side}; give one of them")
    degrees += parts[0] / 60 + parts[1] / 3600
    if degrees > limit:
        raise ValueError(f"a {name} is at most {limit} degrees, not {degrees:g}; the latitude comes first")
    return -degrees if sign == "-" or side.upper() in ("S", "W") else degrees
