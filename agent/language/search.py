"""Reads the text of a search, in which any words can describe what to look for."""

from pydantic import ValidationError

from agent.errors import BadInput
from agent.language import selection
from agent.language.nouns import labels_of
from agent.language.places import NameIndex
from agent.language.sentence import NotUnderstood, Sentence, Tag, Token
from agent.language.tagger import tag_sentence
from agent.language.times import read_past
from agent.query.calendar import Period
from agent.query.filter import Filter
from agent.query.reading import ParseContext

_BEFORE_A_FILTER = (
    Tag.ARTICLE, Tag.PREPOSITION, Tag.AND, Tag.OR, Tag.CAMERA, Tag.EXCEPT, Tag.NOT, Tag.BUT, Tag.NO,
    Tag.WITHOUT,
)  # fmt: skip


def parse_search(text: str, context: ParseContext) -> tuple[Filter, str]:
    """Takes the places, days, exceptions and named object from the text, and returns them and the rest.

    With no day, "at night" stays in the text. Raises `BadInput` for a time or places that cannot be used.
    """
    sentence = tag_sentence(text, NameIndex(context.names), corrects=False)
    sentence.take(Tag.AREA)
    try:
        chosen = selection.take_places(sentence, Filter(), context.names)
    except NotUnderstood as error:
        raise BadInput(str(error)) from error
    except ValidationError as error:
        raise BadInput("every camera that the search names is also excepted") from error
    excepted = [each for each in sentence.find(Tag.KIND) if each.is_excepted and sentence.has(Tag.EXCEPT)]
    chosen = chosen.changed(
        names=[each.value for each in sentence.take(Tag.THING)],
        except_labels=[label for each in excepted for label in labels_of(each)],
    )
    filters = [*excepted, *(each for each in sentence.tokens if each.tag in (Tag.PLACE, Tag.THING))]
    times = sentence.find(Tag.TIME)
    phrases, left_out = selection.time_phrases(sentence)
    asked = read_past(phrases, left_out, context).times
    daily = read_past([*phrases, ("every", "day")], left_out, context).times
    if daily.changed(hours=None) not in (Filter(), Filter(periods=(Period(),))):
        chosen = selection.with_times_of(chosen, asked)
        filters += times
    rest = _without(sentence, filters) if filters else ""
    return chosen, rest or text


def _without(sentence: Sentence, filters: list[Token]) -> str:
    """Returns a sentence without the phrases that became filters, or the small words around those."""
    kept: list[Token] = []
    for token in sentence.tokens:
        ends_a_place = token.tag is Tag.CAMERA and sentence.before(token) in filters
        if token in filters:
            while kept and kept[-1].tag in _BEFORE_A_FILTER:
                kept.pop()
        elif token.tag is not Tag.COMMA and not ends_a_place:
            kept.append(token)
    return " ".join(each.wording for each in kept)
