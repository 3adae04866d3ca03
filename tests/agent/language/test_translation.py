"""Spanish, German and French sentences read the same as their English."""

import random
from datetime import UTC, datetime
from pathlib import Path

import pytest

from agent.language.parser import parse
from agent.language.times import read_opening_hours
from agent.language.translation import translate
from agent.language.translation.glossary import LANGUAGES, load_glossary
from agent.query.calendar import Calendar, Location
from agent.query.reading import KnownNames, ParseContext

CAMERAS = ("Front Door", "Shop", "Driveway", "Backyard", "Kitchen")
CALENDAR = Calendar(UTC, Location(48, 2), read_opening_hours("mon-sat 9:00-18:00"))
PAIRS = [
    line.split(" = ")
    for line in Path(__file__).with_name("translations.txt").read_text(encoding="utf-8").splitlines()
    if " = " in line
]
ENGLISH = {"a", "is", "in", "was", "me", "no", "the", "dog", "man", "yard", "person", "did", "come", "today"}


def read(text, cameras=CAMERAS):
    now = datetime(2026, 12, 29, 21, tzinfo=UTC)
    return parse(text, ParseContext(KnownNames(cameras=cameras), now, CALENDAR))


def meaning(text):
    """Returns the status and the form, without the fields that repeat the sentence's own words."""
    parsed = read(text)
    form = parsed.form and parsed.form.model_dump(exclude={"text", "name", "prompt"}, exclude_defaults=True)
    # Only its question mark tells "vino alguien" from "someone came". Both select the same events.
    if form and form.get("intent") == "whether":
        del form["intent"]
    return parsed.status, type(parsed.form), form


def translated(text, *names):
    return translate(text.split(), [name.split() for name in names], ENGLISH.__contains__)


def english(text, *names):
    translation = translated(text, *names)
    assert translation.unknown == ()
    return " ".join(translation.words)


@pytest.mark.slow
def test_each_sentence_reads_the_same_as_its_english():
    meant = {text: meaning(text) for text in {text for _, text in PAIRS}}
    assert [text for text, (status, *_) in meant.items() if status == "unclear"] == []
    assert [foreign for foreign, text in PAIRS if meaning(foreign) != meant[text]] == []


def test_an_unknown_word_is_never_dropped():
    rng = random.Random(20)
    for foreign, _ in rng.sample(PAIRS, 60):
        words = foreign.split()
        words.insert(rng.randint(0, len(words)), "blorpix")
        assert read(" ".join(words)).status != "understood", words


@pytest.mark.parametrize("code", LANGUAGES)
def test_any_order_of_glossary_words_gives_plain_words(code):
    rng, phrases = random.Random(20), sorted(load_glossary(code).phrases)
    for _ in range(150):
        translation = translated(" ".join(word for phrase in rng.sample(phrases, 5) for word in phrase))
        for word in translation.words if translation else ():
            assert word == word.lower() and not set(word) & set("@?|{}\\"), translation


@pytest.mark.parametrize(
    "text",
    [
        "was a dog in teh yard",
        "did a man come hier",
        "dog in the jardin",
        "wen",
        "vann",
        "asdf qwer",
        "er is iemand",
    ],
)
def test_english_and_other_text_is_not_translated(text):
    assert translated(text) is None


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("coches ayer", "es", "cars yesterday"),
        ("furgoneta blanca hace dos horas", "es", "white van 2 hours ago"),
        ("gestern um halb drei", "de", "yesterday at 2:30"),
        ("montagabend kueche", "de", "monday evening kitchen"),
        ("wenn das tor zu ist", "de", "if the gate is closed"),
        ("leute gestren", "de", "people yesterday"),
        ("dans lallee apres 22h30", "fr", "in the driveway after 22:30"),
        ("voitures le 3/4", "fr", "cars on 3 april"),
    ],
)
def test_fragments_are_translated(text, language, expected):
    assert (translated(text).language, english(text)) == (language, expected)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("est ce que martin est venu hier", "martin"),  # One letter from "matin".
        ("vino rosa ayer", "rosa"),  # A name, or "pink".
        ("llego alguien tarde ayer", "tarde"),  # "Late", or "afternoon".
        ("personne dans le jardin apres 22h", "personne"),  # "A person", or "nobody".
        ("wer wollte gestern gestehen", "gestehen"),
        ("hay alguien con un dog", "dog"),
    ],
)
def test_a_doubtful_word_is_asked_about(text, word):
    assert word in translated(text).unknown


def test_the_owners_names_stay_as_typed():
    assert english("coches en puerta roja ayer", "puerta roja") == "cars in puerta roja yesterday"
    assert english("wer war an der tur", "haustur", "garten") == "who was at the haustur"
    assert read("¿cuántos coches hubo en el jardin?", ("Jardín", "Salón")).form.cameras == ("Jardín",)


def test_the_cameras_decide_what_an_ambiguous_place_means():
    assert english("coches en la entrada", "front door", "driveway").endswith("driveway")
    assert english("alguien en la entrada", "front door", "driveway").endswith("door")
    assert english("alguien en la entrada", "driveway").endswith("driveway")


@pytest.mark.parametrize(
    ("text", "camera"),
    [
        ("war jemand im Teilelager", "Parts Store"),
        ("war jemand im Lager", "Parts Store"),
        ("war jemand im Holzschuppen", "Machinery Shed"),
        ("war jemand am Nordzaun", "North Fence"),
        ("hubo alguien en la valla sur", "South Fence"),
        ("quelqu'un près de la boîte à clés", "Key Box"),
        ("quelqu'un sur la terrasse", "Terraza"),
    ],
)
def test_a_camera_is_found_by_its_translated_name(text, camera):
    cameras = ("Shop", "Parts Store", "Machinery Shed", "North Fence", "South Fence", "Key Box", "Terraza")
    parsed = read(text, cameras)
    assert (parsed.status, parsed.form.cameras) == ("understood", (camera,))


def test_an_object_at_a_place_is_not_joined_into_a_name():
    assert english("un camion au portail hier", "truck gate") == "a truck at the gate yesterday"


@pytest.mark.parametrize(
    "text",
    [
        "Bei Personen im Laden den Wachdienst benachrichtigen",
        "si hay alguien en la tienda, avisa al vigilante nocturno",
        "Préviens le veilleur de nuit si quelqu'un est dans le magasin",
    ],
)
def test_a_destination_is_found_by_its_translated_name(text):
    names = KnownNames(cameras=CAMERAS, destinations={"Telegram": (1,), "night guard": (2,)})
    parsed = parse(text, ParseContext(names, datetime(2026, 12, 29, 21, tzinfo=UTC), CALENDAR), "rule")
    assert (parsed.status, parsed.form.destinations) == ("understood", (2,))


def test_an_english_typo_that_is_a_foreign_word_is_not_translated():
    assert 'I read "alertes" as "alerts".' in read("stop alertes 45 min").notes
    assert read("alle cameras ok").status == "unclear"
