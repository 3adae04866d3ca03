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
        r"^why\b|\b(?:want(?:ed)?|intend\w*|up to no good|planning|suspicious)\b"
    ),
    "I know only what has happened.": r"\b(?:will|going to|forecast)\b(?! PLACE)",
    "I do not read number plates.": r"\b(?:licen[cs]e|number) plates?\b|\bregistration\b",
    "I have only pictures, and no sound.": r"\b(?:hear|heard|say|said|noise|sound|bark\w*|rang)\b",
    "I cannot follow anyone from one place to another.": r"\bfrom PLACE (?:in)?to PLACE\b",
}
NEGATION = re.compile(
    r"\b(?:not|no|nobody|never|except|excluding|besides|other than|apart from|\w+(?:s|d|re)nt)\b(?<!parent)"
)
_FAULT = (
    r"down|offline|off line|online|recording|working|covered|blocked|frozen|freeze|up|ok|okay|alright"
    r"|fine|dead"
    r"|disconnect\w*|drop(?:ped)? out|cut out|off|healthy?|status|doing"
)
_HEALTH = re.compile(
    rf"^(?!.*\b(?:{_KIND}|who|anything)\b).*(?:\b(?:cameras?|PLACE|system|everything)"
    rf"(?: (?:been|go|gone|went|still|all|ever|not|was|were|is|are|stop|stopped))* (?:{_FAULT})\b"
    r"|\b(?:outages?|gaps?|downtime|uptime|(?:status|health) of)\b)"
)
_UNIT = r"(?:hours?|days?|times?(?: of day)?|cameras?)"
_FORMS = {
    Intent.SIMILAR: (
        r"\b(?:been (?:here|there|seen|around|by) before|seen .*\bbefore$|(?:come|came|been) back)\b",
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
        r"(?:^how many )?\b(?:(?:per|by|each) (?:hour|camera)|(?:per|by) day)\b",
    ),
    Intent.COUNT: (r"\b(?:how many|how often|how busy|number of|count of|count|total of)\b",),
    Intent.FIRST: (r".*?\b(?:we|i) open(?:ed)?(?: up)?$", r"\b(?:first|earliest)\b"),
    Intent.LAST: (
        r".*?\b(?:we|i) (?:closed?|lock(?:ed)?|shut)(?: up)?$",
        r"\b(?:last|latest|most recent(?:ly)?)\b",
    ),
    Intent.SUMMARISE: (
        r"\b(?:summary|summari[sz]e|recap|overview|digest|rundown|report|catch me up|sum up|describe)\b",
        r"^how (?:was|is|did)(?: it| things| my day)?(?: go)?$",
    ),
    Intent.LIST: (
        r"\b(?:what|anything|something)\b(?=.*\b(?:happen(?:ed|ing|s)?|see|seen|show|miss)\b)",
        r"^what (?:is|was)(?=$| there| (?:in|on|at) (?:the|this) )",
        r"^(?:list|show|find|search(?: for)?|look for|pull up|give me|when|what time|where|who)\b",
        rf"^(?:what|which)\b(?= (?:\w+ )?(?:{_KIND}|events|came)\b)",
    ),
    Intent.WHETHER: (
        r"^(?:was|were|is|are|did|has|have|had|any|do you (?:see|have)|can you see|check (?:if|whether))\b",
        r"^(?=anyone|someone|anything)",
    ),
}
"""The first that matches decides, and what it matched is taken out of the question."""
_SPENT = re.compile(r"^(?:what time|when|what|which|who|show|find|list|give me)\b|\b(?:miss|show)$")
_COURTESY = re.compile(
    r"^(?:(?:hi|hey|hello|ok|okay|so|please|(?:can|could|would) you(?! see)"
    r"|tell me(?= (?:how|what|who|when|about))|"
    r"do you know|i (?:want|need|would like) to (?:know|see)|id like to know|i wonder)(?: |$))+"
)
NOW = re.compile(r"\b(?:right now|now|currently|at the moment|at present|still)\b")


def without_courtesy(words: str) -> str:
    words = re.sub(r"^(?:tell me )?about\b|^tell me about\b", "summarise", _COURTESY.sub("", words))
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
