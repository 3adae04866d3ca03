"""Who or what a question is about, from the words that are left when all else has been taken out."""

import re

from agent.ask.query import Subject
from agent.ask.reading.places import NAME
from agent.vocabulary import KIND_OF_LABEL, KIND_OF_WORD, NARROWER, Kind, one_of
from camera.labels import Label

PEOPLE = KIND_OF_LABEL[Label.PERSON]

_MOVE = one_of(
    "come,comes,came,coming,go,goes,gone,went,going,walk,walked,walks,drive,drives,drove,driven,pass,passed,"
    "passing,move,moved,get,got,gotten,pull,pulled,head,headed,step,stepped,let"
)
_ALONG = one_of(
    "by,past,through,over,round,around,along,across,inside,in,into,outside,out,home,back,up,to visit,near"
)
_PRESENCE = re.compile(
    rf"\b(?:{_MOVE}(?: down)? {_ALONG}(?: the doors?|(?! (?:a|an|the) (?!house|home)))|{_MOVE} down$"
    r"|(?:stop|stopped|drop|dropped) by|pick(?:ed)? up$|(?:was )?it (?:quiet|busy)|how busy"
    r"|(?:show|shows|showed|shown|turn|turned) up"
    r"|(?:hang|hung|hanging) a?round|in total|in all|at all|so far|get delivered|on average|in view"
    r"|any sign of"
    r"|(?:(?:at|to|near|outside|around|by) )?(?:the|my|our) (?:house|home|property|place|shop|store"
    r"|building|premises)"
    r"|(?:(?:on|in|into|from|of|across|during|by|to) )?(?:(?:the|this|these|my|our|any|all|every) )*"
    r"(?:videos?|clips?|footage|recordings?|files?|cameras?|scene|frame|view))\b"
)
_FILLER = re.compile(
    one_of(
        "any,all,some,there,here,is,are,was,were,be,been,did,do,does,has,have,i,you,we,me,us,please,can,could,"
        "total,altogether,happen,happened,happening,happens,occur,occurred,come,comes,came,coming,visit,"
        "visited,visits,appear,appeared,appears,arrive,arrived,arrives,pass,passed,see,saw,seen,spot,spotted,"
        "detect,detected,record,recorded,captured,caught,catch,present,enter,entered,enters,approach,approached,"
        "crossed,moved,tracked,counted,found,visible,overall,hi,hello,hey,ok,thanks,yet,already,again,still,"
        "stay,stayed,wait,waited,linger,spend,spent,different,delivered,get,got,go,went,gone,exit,exited,"
        "times,time,else,just,even,so,then,also,too,who,that,which,if,whether,outside,inside,home,"
        "use,used,serve,served,roughly,exactly,approximately,unique,separate,individual,trigger,triggered,new,"
        "ever,quiet,busy,empty,okay,fine,alright,anywhere,everywhere,were,being,made,make,set,tell,know,should,what"
    )
)
_EDGE = re.compile(
    one_of("a,an,the,my,our,of,for,in,on,at,to,by,and,or,about,around,with,from,left,leave,had,one,ones,like")
)
EVENT_WORDS = re.compile(
    r"\b(?:events?|activity|movements?|motion|anything|something|everything|traffic|action|updates?|news|detections?|quiet)\b"
)
COLOUR = re.compile(
    rf"\b{one_of('red,blue,green,yellow,black,white,grey,gray,silver,orange,pink,brown,purple')}\b"
)
_OPINION = re.compile(r"unusual|interesting|odd|strange|weird|important|notable|wrong|alerts?")
_SEEABLE = re.compile(r"\w+ing|parked|dressed|in|on|with|by|at|near|under|behind|next|into|without|and|or")
"""How a description goes on after its subject. Any other verb is of something that no still could show."""
_ROLES = re.compile(
    r"\b(?:(?:the|my|our|a|any) )?"
    + one_of(
        "kids,cleaners?,gardener,post ?man,post ?woman,postie,mail ?man,mail carrier,couriers?,plumber,nanny,"
        "delivery (?:driver|guy|man|person)s?,babysitter,carer,builders?,electrician,landlord,"
        "neighbou?rs?,wife,"
        "husband,partner,son,daughter,mum,mom,dad,mother,father,grandma,grandpa,staff,employees?,boss,family,"
        "parents?,driver,officer,"
        "strangers?,intruders?,burglars?,thief,thieves,dog walker,bin ?men"
    )
    + r"\b"
)
_PRESENT = {
    "wore": "wearing", "wear": "wearing", "had": "with", "rode": "riding", "ride": "riding", "sat": "sitting",
    "sit": "sitting", "ran": "running", "run": "running", "stood": "standing", "stand": "standing",
    "held": "holding", "hold": "holding", "carried": "carrying", "carry": "carrying", "brought": "carrying",
    "bring": "carrying", "took": "taking", "take": "taking", "fell": "falling", "fall": "falling",
    "fallen": "falling", "lay": "lying", "left": "leaving", "walk": "walking", "walked": "walking",
    "climb": "climbing", "climbed": "climbing", "opened": "opening", "drove": "driving", "park": "parked",
    "open": "opening", "touch": "touching", "touched": "touching", "drop": "leaving", "dropped": "leaving",
    "leave": "leaving", "lie": "lying", "smoke": "smoking", "jump": "jumping", "jumped": "jumping",
}  # fmt: skip
_AFTER_A_HEAD = re.compile(
    r"\w+(?:ing|ed)|in|on|with|by|at|near|under|behind|next|to|into|and|or|without|from"
)
_PLAIN = {
    "guy": "person",
    "guys": "people",
    "customer": "person",
    "customers": "people",
    "shoppers": "people",
    "footfall": "people",
}


def read_subject(words: str, name: str | None) -> Subject:
    words = _PRESENCE.sub("", words.replace(NAME, ""))
    role = _ROLES.search(words)
    listed = [
        _PLAIN.get(word, word) for word in _ROLES.sub("person", words).split() if not _FILLER.fullmatch(word)
    ]
    listed = _trimmed([word for word in listed if not EVENT_WORDS.fullmatch(word) or word.endswith("thing")])
    listed = _trimmed(listed[1:]) if listed and listed[0].endswith("thing") and len(listed) < 2 else listed
    opinions, listed = (
        [w for w in listed if _OPINION.fullmatch(w)],
        [w for w in listed if not _OPINION.fullmatch(w)],
    )
    listed = [] if len(listed) == 1 and listed[0].endswith("thing") else listed
    if (
        len(listed) > 1
        and listed[0] in KIND_OF_WORD
        and listed[1] not in KIND_OF_WORD
        and _is_unseeable(listed)
    ):
        listed, opinions = listed[:1], opinions + listed[1:]
    joints = {"and", "or", "a", "an", "the", "my", "our"}
    if all(word in KIND_OF_WORD or word in joints for word in listed):
        kinds = tuple(dict.fromkeys(KIND_OF_WORD[word] for word in listed if word in KIND_OF_WORD))
        return Subject(
            kinds, name=name, role=role and role[0], ignored=" ".join(opinions), needs_all="and" in listed
        )
    return described(listed, name, role and role[0])


def _is_unseeable(listed: list[str]) -> bool:
    """As "anyone steal my bike", but not "cat flap"."""
    is_a_doer = KIND_OF_WORD[listed[0]] is PEOPLE or listed[0].endswith("s") or listed[1].endswith("ed")
    return (
        is_a_doer
        and not _SEEABLE.fullmatch(_PRESENT.get(listed[1], listed[1]))
        and not COLOUR.search(" ".join(listed))
    )


def described(listed: list[str], name: str | None = None, role: str | None = None) -> Subject:
    """As a phrase in the singular that could caption a picture."""
    for at, word in enumerate(listed):
        kind: Kind | None = KIND_OF_WORD.get(word) or (NARROWER[word][1] if word in NARROWER else None)
        rest = [_PRESENT.get(listed[at + 1], listed[at + 1]), *listed[at + 2 :]] if listed[at + 1 :] else []
        if kind and (not rest or _AFTER_A_HEAD.fullmatch(rest[0])):  # Not as in "cat flap".
            one = NARROWER[word][0] if word in NARROWER else kind.one
            return Subject((kind,), " ".join([*listed[:at], one, *rest]), name, role)
    return Subject((), " ".join(listed), name, role)


def _trimmed(words: list[str]) -> list[str]:
    while words and _EDGE.fullmatch(words[-1]):
        words = words[:-1]
    while words and _EDGE.fullmatch(words[0]):
        words = words[1:]
    return words
