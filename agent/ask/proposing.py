"""Shows the rule or schedule that a sentence asks for, and stores it only at the owner's next word."""

import re
import shlex
from datetime import timedelta

from agent.alerts.compiling import is_an_order
from agent.alerts.rulebook import RuleBook
from agent.ask.manner import Manner
from agent.errors import BadInput
from agent.jobs.executor import Executor
from agent.results import Answer
from agent.site import Site
from agent.store.turns import latest_turn
from agent.vocabulary import split_words

STANDS_FOR = timedelta(minutes=15)
_YES = re.compile(
    r"(?:yes|yep|yeah|y|ok|okay|confirm|do it|go ahead|save it|add it)(?: please| do it| thanks)?"
)
_NO = re.compile(r"no|nope|n|cancel|never mind|no thanks")
_OFFER = "I can add this"


def as_order(
    site: Site, executor: Executor, text: str, conversation: str | None, manner: Manner
) -> Answer | None:
    """None for a question. A yes confirms the owner's own last sentence, and nothing from an answer."""
    if manner.about is not None:
        return None
    if not manner.may_order:
        return Answer(answer="Only an admin can add a rule or a schedule.") if is_an_order(text) else None
    book, words = RuleBook(site, executor), " ".join(split_words(text))
    try:
        if is_an_order(text):
            proposal = book.propose(text)
            how = (
                'Say "yes" to save it.'
                if conversation
                else f"To save it: gatepost rule add {shlex.quote(proposal.text)}"
            )
            lines = [
                f"{_OFFER} {'rule' if proposal.rule else 'schedule'}.",
                *proposal.understood,
                *proposal.not_understood,
                how,
            ]
            return Answer(answer="\n".join(lines), intent="propose", notes=proposal.not_understood)
        if conversation is None or not (_YES.fullmatch(words) or _NO.fullmatch(words)):
            return None
        with site.database.read() as session:
            last = latest_turn(session, conversation)
        # An order from a viewer, or one typed beside an event, is a turn too, but was never shown as a rule.
        was_offered = last and is_an_order(last.question) and last.answer.startswith(_OFFER)
        if not (last and was_offered and site.clock() - last.asked_at <= STANDS_FOR):
            return None
        if _NO.fullmatch(words):
            return Answer(answer="Nothing was saved.")
        proposal = book.propose(last.question)
        return Answer(
            answer=f"Saved as {'rule' if proposal.rule else 'schedule'} {book.accept(proposal)}.",
            intent="confirm",
        )
    except BadInput as error:
        return Answer(answer=f"I cannot make a rule of that: {str(error).rstrip('.')}.")
