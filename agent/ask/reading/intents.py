"""What sort of answer a question wants, and which questions are out of reach."""

import re

from agent.ask.query import Intent
from agent.vocabulary import KIND_OF_WORD, NARROWER, one_of

_KIND = one_of([*KIND_OF_WORD, *NARROWER])
_ORDERS = one_of(
    "delete,remove,erase,wipe,turn,switch,set,change,unlock,lock,open,close,call,send,email,text,notify,alert,"
    "remind,warn,disable,enable,add,stop,start,mute,arm,disarm,ignore,forget,run,restart,let me know"
)
_REFUSALS = {
    "Asking only reads: it changes nothing, and sends nothing.": (
        rf"^{_ORDERS}\b|\bsend me\b|^tell me (?:if|when|whenever) .*\b(?:is|are|comes|arrives)\b"
    ),
    "I can say what was seen, but not why, or what anyone meant by it.": (
        r"^why\b|\b(?:(?<!i )want(?:ed)?|intend\w*|up to no good|planning|suspicious)\b"
    ),
    "I know only what has happened.": r"\b(?:will|going to|forecast)\b(?! PLACE)",
    "I do not read number plates.": r"\b(?:licen[cs]e|number) plates?\b|\bregistration\b",
    "I have only pictures, and no sound.": r"\b(?:hear|say|said|noises?|sounds?|bark\w*|rang)\b",
    "Ask one thing at a time.": r"\w and how many\b",
    "I cannot follow anyone from one place to another.": r"\bfrom PLACE (?:in)?to PLACE\b",
}
NEGATION = re.compile(
    r"\b(?:not|no|nobody|never|except|excluding|besides|other than|apart from"
    r"|(?:is|was|were|are|did|does|do|has|have|had)nt)\b"
)
_FAULT = (
    r"down|offline|off line|online|recording|working|frozen|freeze|disconnect\w*|drop(?:ped)? out|cut out"
)
_CAMERA_FAULT = rf"{_FAULT}|covered|blocked|up|on$|off|ok|okay|alright|fine|dead|healthy?|status|doing"
"""Of a place, "blocked" and "ok" are about what happened there."""
_BEEN = r"(?: (?:been|go|gone|went|still|all|ever|not|was|were|is|are|stop|stopped))*"
_HEALTH = re.compile(
    rf"^(?!.*\b(?:{_KIND}|who|anything)\b).*\b(?:(?:cameras?|system){_BEEN} (?:{_CAMERA_FAULT})"
    rf"|(?:PLACE|everything){_BEEN} (?:{_FAULT})|outages?|gaps?|downtime|uptime|(?:status|health) of"
    r"|(?:lose|lost|missing)(?: any)? (?:footage|video|recordings?))\b"
)
_UNIT = r"(?:hours?|days?|times?(?: of day)?|cameras?)"
_FORMS = {
    Intent.SIMILAR: (
        r"\b(?:been (?:here|there|seen|around|by) before|seen .*\bbefore$|(?<=IT )(?:come|came|been) back)\b",
        r"\b(?:similar(?: to)?|look ?alikes?|(?:more|others?|else|anything) like)\b",
    ),
    Intent.INSPECT: (
        r"^what (?:colou?r\b|(?=.*\b(?:wearing|wear|doing|carrying|carry|holding|hold|look like)$))",
        r"^what (?=did .* do$)",
    ),
    Intent.HOW_LONG: (r"\b(?:for )?how (?:long|much time|many (?:minutes|seconds|hours))\b",),
    Intent.BUSIEST: (
        rf"(?:^(?:what|which|when) )?(?:\b{_UNIT} )?(?:\b(?:is|was|were|has|had|saw|sees|gets?|got|it) )*"
        r"(?:the )?\b(?:busiest|quietest|peak|fewest|(?:most(?! recent)|(?<!at )least)(?: active| busy)?)"
        rf"(?: {_UNIT})?\b",
        r"(?:^how many\b(?=.*\b(?:per|by) (?:hour|camera|day)\b))|\b(?:per|by) (?:hour|camera|day)\b",
    ),
    Intent.COUNT: (r"\b(?:how many|how often|how busy|number of|count of|count|total of|(?=footfall))\b",),
    Intent.FIRST: (r"^.*?\b(?:we|i|did) open(?:ed)?(?: up)?$", r"\b(?:first|earliest)\b"),
    Intent.LAST: (
        r"^.*?\b(?:we|i|did) (?:closed?|lock(?:ed)?|shut)(?: up)?$",
        r"\b(?:last(?: out$)?|latest|most recent(?:ly)?)\b",
    ),
    Intent.SUMMARISE: (
        r"\b(?:summary|summari[sz]e|recap|overview|digest|rundown|report|catch me up|sum up|describe)\b",
        r"^how (?:was|is|did)(?: it| things| my day)?(?: go| doing)?$|^(?:(?:is|was) )?everything "
        r"(?:ok|okay|fine|alright)$",
    ),
    Intent.LIST: (
        r"\b(?:what|anything|something)\b(?=.*\b(?:happen(?:ed|ing|s)?|see|seen|show|miss|triggered|new)\b)",
        r"^what (?:is|was)(?=$| there| (?:in|on|at) (?:the|this) )",
        r"^(?:list|show|find|search(?: for)?|look for|pull up|give me|when|what time|where|who)\b",
        rf"^(?:what|which)\b(?= (?:\w+ )?(?:{_KIND}|events|came)\b)",
    ),
    Intent.WHETHER: (
        r"^(?:was|were|is|are|did|has|have|had|any|do you (?:see|have)|can you see|check (?:if|whether))\b",
        r"^(?=anyone|someone|anything)|(?<= )(?:was|were|did)(?= anyone| there)",
    ),
}
"""The first that matches decides, and what it matched is taken out of the question."""
_SPENT = re.compile(
    r"^(?:what time|when|what|which|who|show|find|list|give me)\b"
    r"|\b(?:miss|show|(?:per|by) (?:hour|camera|day))$"
)
_COURTESY = re.compile(
    r"^(?:(?:hi|hey|hello|ok|okay|so|sorry|please|quick question|good (?:morning|afternoon|evening)|roughly"
    r"|about(?= how)|(?:can|could|would) you(?! see)|tell me(?= (?:how|what|who|when))|do you know|i wonder"
    r"|(?:i want|i need|i would like|id like)(?: to (?:know|see))?|i heard (?:an? \w+|something))(?: |$))+"
    r"| (?:thank you|thanks|and if so \w+(?: \w+)?)$"
)
NOW = re.compile(r"\b(?:right now|now|currently|at the moment|at present|still)\b")


def without_courtesy(words: str) -> str:
    words = re.sub(r"^tell me about\b", "summarise", _COURTESY.sub("", words))
    words = re.sub(r"^what (?:was that(?= at| around)|set off|went down)", "what happened", words)
    words = re.sub(
        r"^how long (?:ago|(?:has it been |is it )?since)(?:(?: was)? the last)?\b", "when last", words
    )
    words = re.sub(r"^(?:was|were) (.+) empty\b", r"who was at \1", words.replace("slowest", "quietest"))
    words = re.sub(r"^(?:tell me )?(?:if|whether)\b(?=.*\b(?:was|were|came|\w+ed)\b)", "was", words)
    return re.sub(
        r"\b(?:(?:been )?(?:going|went|gone) on|(?:takes?|took|taken) place|new$)\b", "happening", words
    )


def refusal(words: str) -> str | None:
    return next((reason for reason, pattern in _REFUSALS.items() if re.search(pattern, words)), None)


def is_about_health(words: str) -> bool:
    return bool(_HEALTH.search(words))


def take_intent(words: str) -> tuple[str, Intent | None]:
    """The words have lost their times and places."""
    for intent, patterns in _FORMS.items():
        for pattern in patterns:
            rest, is_found = re.subn(pattern, " ", words, count=1)
            if is_found:
                return _SPENT.sub("", " ".join(rest.split())).strip(), intent
    return words, None
