"""Reads whom a rule should tell, as in "text the night guard" or "on Telegram"."""

from agent.language.sentence import NotUnderstood, Sentence, Tag, Token, use
from agent.language.words import split
from agent.query.reading import KnownNames
from common.text import format_list

_ME = ("me", "us")


class UnknownDestination(NotUnderstood):
    """A sentence says to tell someone whom no destination is named after."""


def take_destinations(sentence: Sentence, names: KnownNames) -> tuple[int, ...]:
    """Returns the ids of the chosen destinations. If it is empty, all of them are told."""
    known = names.destinations
    tokens = sentence.take(Tag.DESTINATION)
    chosen = [each.value for each in tokens]
    verbs = [sentence.before(each, [Tag.ARTICLE]) for each in tokens]
    use([each for each in verbs if each.tag is Tag.REFUSED])  # As the "call" of "call the guard".
    if addressed := _addressed(sentence):
        chosen.append(_named_in_part(addressed, names))
    if not chosen and sentence.find(Tag.NOTIFY, "email"):
        chosen = [name for name in known if name.casefold() == "email"]
    keys = [key for name in chosen for key in known[name]]
    if any(_is_besides_me(sentence, each) for each in tokens):
        if len(others := {key for each in known.values() for key in each} - set(keys)) > 1:
            raise NotUnderstood(f'Say which destination "me" is, of: {format_list(list(known), "or")}.')
        keys += others
    return tuple(dict.fromkeys(keys))


def _addressed(sentence: Sentence) -> list[Token]:
    """Returns the words for whom to tell, or how, that are not the whole name of a destination."""
    found = sentence.find(Tag.CHANNEL)
    for verb in [*found, *sentence.find(Tag.NOTIFY), *sentence.find(Tag.ALERTS), *sentence.find(Tag.REFUSED)]:
        has_object = verb.words[-1] in _ME
        if has_object and sentence.after(verb).tag is not Tag.AND:
            continue
        whom = sentence.after(verb, [Tag.ARTICLE, Tag.AND] if has_object else [Tag.ARTICLE])
        is_person = whom.tag is Tag.ROLE or whom.text == "police"
        is_last = sentence.after(whom).tag is Tag.COMMA and verb is not sentence.first()
        is_place = verb.tag is Tag.CHANNEL and whom.tag is Tag.AREA  # As in "Slack the office".
        if is_place or (is_person and (sentence.has(Tag.WHEN) or is_last)):
            found.append(whom)
    return found


def _named_in_part(tokens: list[Token], names: KnownNames) -> str:
    """Returns the one destination whose name has these words, as "Office email" has "the office"."""
    words = {word for each in tokens for word in each.words} - {"the", "my", "our"}
    found = [name for name in names.destinations if words <= set(split(name))]
    if len(found) != 1:
        known = format_list(list(names.destinations))
        message = f'No destination is called "{tokens[-1].text}".'
        raise UnknownDestination(f"{message} There are: {known}." if known else message, tokens[-1:])
    for token in tokens:
        token.tag, token.is_used = Tag.DESTINATION, True
    return found[0]


def _is_besides_me(sentence: Sentence, destination: Token) -> bool:
    """Whether it is as in "tell me and the guard". In "Telegram me and the guard", "me" has its own."""
    link = sentence.before(destination, [Tag.ARTICLE])
    me = sentence.before(link)
    return link.tag is Tag.AND and me.words[-1:] == ("me",) and sentence.before(me).tag is not Tag.DESTINATION
