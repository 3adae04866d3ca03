"""Realistic names with characters that are special in a path, a URL, an MQTT topic or a pattern."""

import unicodedata


def as_macos_writes(name):
    return unicodedata.normalize("NFD", name)


FOLDER = as_macos_writes('Zoë\'s "vidéos" 100%41 #1? [a]: Дом 家 بيت 🏠')
CAMERAS = (
    'Bob\'s "gate" #2: 100% shut?',
    "Гараж 玄関 الباب",
    as_macos_writes("Entrée café"),
    "मुख्य द्वार",
    "🐕",
    "👨\N{ZERO WIDTH JOINER}🌾",
    "Shed 🐓",
    "Shed 🐈",
    "Dash cam A/B + 50%25",
)
