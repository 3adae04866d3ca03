"""The form that a language model fills in from a sentence, its prompt, and the plain English for it.

Times and lengths stay phrases, and the parser reads the finished sentence. So code still computes every time,
and the owner is shown exactly what will be used.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from agent.language.vocabulary import KIND_OF_WORD
from agent.query.filter import Direction, Mode
from agent.query.question import Grouping
from agent.query.reading import KnownNames
from common.text import format_list

MAX_SENTENCE_CHARS = 300
MAX_LISTED = 6
MAX_NAMES = 64
"""The most places or destinations that the prompt lists, so that it fits the smallest context."""

QUESTION_PATTERNS = {
    "whether": "were there any {what}",
    "list": "show {what}",
    "count": "how many {what}",
    "first": "when did you first see {what}",
    "last": "when did you last see {what}",
    "how_long": "how long were {what}",
    "compare": "compare {what}",
    "busiest": "when is it busiest for {what}",
    "quietest": "when is it quietest for {what}",
    "average": "average number of {what}",
    "usual_time": "what time are there usually {what}",
    "absent": "when were there no {what}",
    "summary": "summary of {what}",
    "now": "right now are there any {what}",
    "outages": "were the cameras down {rest}",
}
RULE_PATTERNS = {
    "alert": "alert me about {what}",
    "alert_if_absent": "alert me if there are no {what}",
    "alert_if_camera_down": "alert me if a camera goes down {rest}",
    "digest": "send me a summary of {what}",
    "mute": "do not alert me about {what}",
}
_PATTERNS = QUESTION_PATTERNS | RULE_PATTERNS
_THINGS = sorted({kind.many for kind in KIND_OF_WORD.values()})
_MODES = {"home": "while I am home", "away": "while I am away"}

_Phrase = Annotated[str, StringConstraints(strip_whitespace=True, max_length=60)]
_Listed = Annotated[tuple[str, ...], Field(max_length=MAX_LISTED)]

_INSTRUCTIONS = """\
The owner of some security cameras says a sentence, in any language. Fill in the form for it, as JSON in \
English. Use only the keys that the sentence needs, and add nothing that it does not say.
english: the whole sentence in the plainest English. Keep names, and words that you do not know, as they are.
kind: for a question, {questions}. For a request about future alerts, {rules}. \
Use none if it is about a particular person, a sound, a place that is not listed, or anything else.
things, except_things: what is seen. Someone or anyone is people.
look: how the thing looks, such as a colour or clothes.
places, except_places: only places that the sentence names.
direction: in or out, across a counting line.
when, except_when, versus: times, in words. versus is the other time of a comparison.
per: what the counts are grouped by.
at_once: how many together. lasting: how long. mode: whether the owner is home or away.
cooldown: the shortest time between alerts. until: when a rule ends. tell: who gets the alerts.

Places: ["Porch", "Yard", "Shed"]
Sentence: "Hvor mange biler var der i gården i går?"
{{"english": "How many cars were in the yard yesterday?", "kind": "count", "things": ["cars"], \
"places": ["Yard"], "when": "yesterday"}}
Sentence: "any rugrats in blue caps scampering about"
{{"english": "Were there any children in blue caps?", "kind": "whether", "things": ["people"], \
"look": "child in a blue cap"}}
Sentence: "Anunță-mă dacă e cineva la magazie după ora 21"
{{"english": "Alert me if someone is at the shed after 21:00.", "kind": "alert", "things": ["people"], \
"places": ["Shed"], "when": "after 21:00"}}
Sentence: "did Ingrid pop round on friday"
{{"english": "Did Ingrid come on Friday?", "kind": "none"}}
Sentence: "Oliko kuistilla ketään tiistaina?"
{{"english": "Was anyone at the porch on Tuesday?", "kind": "whether", "things": ["people"], \
"places": ["Porch"], "when": "on Tuesday"}}
Sentence: "whens the most recent sighting of a mutt"
{{"english": "When was a dog last seen?", "kind": "last", "things": ["dogs"]}}
Sentence: "Szólj, ha 5 órán át senki sincs az udvaron"
{{"english": "Alert me if nobody is in the yard for 5 hours.", "kind": "alert_if_absent", \
"things": ["people"], "places": ["Yard"], "lasting": "5 hours"}}
Sentence: "spare me the chatter about lorries until 6pm"
{{"english": "Do not alert me about trucks until 6pm.", "kind": "mute", "things": ["trucks"], "until": "6pm"}}

""".format(questions=", ".join(QUESTION_PATTERNS), rules=", ".join(RULE_PATTERNS))
"""It comes first and never changes, so the engine's prefix cache keeps it."""


class Draft(BaseModel):
    """A model's reading of a sentence. Nothing in it is trusted."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    english: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_SENTENCE_CHARS)]
    """The sentence in plain English. Writing it first makes the other fields more often right."""
    kind: str
    things: _Listed = ()
    except_things: _Listed = ()
    look: _Phrase = ""
    places: _Listed = ()
    except_places: _Listed = ()
    direction: Direction | None = None
    when: _Phrase = ""
    except_when: _Phrase = ""
    versus: _Phrase = ""
    per: Grouping | None = None
    at_once: _Phrase = ""
    lasting: _Phrase = ""
    mode: Mode | None = None
    cooldown: _Phrase = ""
    until: _Phrase = ""
    tell: _Listed = ()
    severity: Literal["info", "critical"] | None = None

    def as_sentence(self) -> str:
        """Writes the fields as one sentence for the parser."""
        things = format_list(self.things, "or") or "events"
        if self.look:
            # "Child in a blue cap" names its own subject, and "red" does not.
            things = self.look if " " in self.look else f"{self.look} {things}"
        what = f"{self.at_once} {things} at once" if self.at_once else things
        rest = " ".join(self._qualifiers())
        sentence = _PATTERNS[self.kind].format(what=f"{what} {rest}", rest=rest)
        return " ".join(sentence.split()).replace(" ,", ",")

    def _qualifiers(self) -> Iterator[str]:
        phrases = (
            ("going {}", self.direction),
            ("at {}", format_list(self.places, "or")),
            ("for {}", self.lasting.removeprefix("for ")),
            ("per {}", self.per),
            ("{}", self.when),
            ("versus {}", self.versus),
            ("{}", self.mode and _MODES[self.mode]),
            ("until {}", self.until.removeprefix("until ")),
            (", except {}", format_list(self.except_things)),
            (", except at {}", format_list(self.except_places)),
            (", except {}", self.except_when),
            (", at most once every {}", self.cooldown),
            (", send to {}", format_list(self.tell)),
            (", {}", self.severity),
        )
        return (pattern.format(words) for pattern, words in phrases if words)


@dataclass(frozen=True, slots=True)
class DraftForm:
    """The form for one site: its prompt, its schema, and the check of a reply."""

    names: KnownNames
    expect: Literal["question", "rule", "either"]

    def prompt(self, text: str) -> str:
        lines = {"Places": self._choices["places"], "Can be told": self._choices["tell"], "Sentence": text}
        return _INSTRUCTIONS + "\n".join(f"{name}: {quote(value)}" for name, value in lines.items() if value)

    def schema(self) -> dict[str, Any]:
        properties = {}
        for name, field in Draft.model_json_schema()["properties"].items():
            # A key that is not needed is left out, so it need not be null.
            field = {key: value for key, value in field.get("anyOf", [field])[0].items() if key in _KEYWORDS}
            if (options := self._choices.get(name)) is None:
                properties[name] = field
            elif options:
                listed = {"type": "string", "enum": list(options)}
                properties[name] = field | {"items": listed} if field["type"] == "array" else listed
        return object_schema(properties, required=["english", "kind"])

    def read(self, reply: str) -> Draft:
        """Raises `ValueError` if the reply does not fit the schema, which a remote model may ignore."""
        draft = Draft.model_validate_json(reply)
        for name, options in self._choices.items():
            chosen = getattr(draft, name)
            if not set([chosen] if isinstance(chosen, str) else chosen) <= set(options):
                raise ValueError(f"it gave a value for {name} that was not offered")
        return draft

    @property
    def _choices(self) -> dict[str, Sequence[str]]:
        kinds = {"question": QUESTION_PATTERNS, "rule": RULE_PATTERNS, "either": _PATTERNS}[self.expect]
        places = list_places(self.names)
        return {
            "kind": [*kinds, "none"],
            "things": _THINGS,
            "except_things": _THINGS,
            "places": places,
            "except_places": places,
            "tell": list(self.names.destinations)[:MAX_NAMES] if self.expect == "rule" else [],
        }


_KEYWORDS = ("type", "enum", "maxLength", "maxItems")


def list_places(names: KnownNames) -> list[str]:
    return list(dict.fromkeys((*names.cameras, *names.zones, *names.lines)))[:MAX_NAMES]


def object_schema(properties: dict[str, Any], required: Sequence[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def quote(value: object) -> str:
    """Writes the owner's text as JSON, so that it cannot pass for a line of the prompt."""
    return json.dumps(value, ensure_ascii=False)
