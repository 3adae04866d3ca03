"""Stores conversations, and lists, reads and deletes them."""

import logging

from pydantic import ValidationError
from sqlmodel import Session, col, delete, func, select

from agent.ask.schemas import Answer, Conversation, ConversationSummary, EvidencePage, Turn, plain_answer
from agent.context import AppContext
from agent.db.conversations import add_turn, latest_state, latest_turn
from agent.db.tables import EventRow, TurnRow
from agent.errors import NotFound
from agent.query.question import ConversationState
from agent.search.service import load_evidence
from agent.validation import sanitize_text

log = logging.getLogger(__name__)

MAX_LISTED = 200
MAX_TURNS_READ = 100
MAX_GAPS_STORED = 200
"""A camera that keeps dropping out has thousands. The answer's lines on gaps still cover them all."""


def conversation_key(conversation: str, owner: str | None) -> str:
    """Returns the stored id of a conversation. The command line has no owner, and sees everyone's."""
    return sanitize_text(_prefix(owner) + conversation).strip()


def _prefix(owner: str | None) -> str:
    return "" if owner is None else f"{owner}: "


class ConversationService:
    """Each method that takes an `owner` sees only that owner's conversations."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def resume(self, key: str) -> tuple[Turn | None, ConversationState | None]:
        """Returns a conversation's last turn, and what a follow-up can refer to."""
        with self._ctx.database.read() as session:
            row, stored = latest_turn(session, key), latest_state(session, key)
            last = self._turn(row) if row else None
        try:
            return last, ConversationState.model_validate_json(stored) if stored else None
        except ValidationError as error:
            log.warning("Restarting the conversation, because its last turn cannot be read: %s", error)
            return last, None

    def add(self, key: str, question: str, answer: Answer, state: ConversationState | None) -> Answer:
        """Stores a turn, and returns the answer with the turn's id."""
        row = TurnRow(
            conversation=key,
            asked_at=self._ctx.clock(),
            question=question,
            answer=answer.answer,
            result=answer.model_copy(update={"gaps": answer.gaps[-MAX_GAPS_STORED:]}).model_dump_json(),
            memory=state.model_dump_json() if state else None,
        )
        with self._ctx.database.write() as session:
            add_turn(session, row, {each.event_id for each in answer.evidence})
            return answer.model_copy(update={"turn": row.id})

    def all(self, owner: str | None = None) -> list[ConversationSummary]:
        """Lists the latest conversations, newest first."""
        prefix, key = _prefix(owner), col(TurnRow.conversation)
        grouped = select(func.min(TurnRow.id), func.max(TurnRow.asked_at), func.count())
        grouped = grouped.where(func.substr(key, 1, len(prefix)) == prefix).group_by(key)
        with self._ctx.database.read() as session:
            found = session.exec(grouped.order_by(func.max(TurnRow.id).desc()).limit(MAX_LISTED)).all()
            firsts = select(TurnRow.id, TurnRow.conversation, TurnRow.question, TurnRow.asked_at)
            by_id = {
                row[0]: row[1:]
                for row in session.exec(firsts.where(col(TurnRow.id).in_(each[0] for each in found)))
            }
        return [
            ConversationSummary(
                id=stored_id.removeprefix(prefix),
                title=title or "(removed)",
                started=started.astimezone(self._ctx.zone),
                updated=updated.astimezone(self._ctx.zone),
                turns=count,
            )
            for first, updated, count in found
            for stored_id, title, started in [by_id[first]]
        ]

    def get(self, conversation: str, owner: str | None = None) -> Conversation:
        """Returns a conversation's latest turns. Their evidence leaves out events that no longer exist."""
        rows = select(TurnRow).where(TurnRow.conversation == conversation_key(conversation, owner))
        with self._ctx.database.read() as session:
            turns = [
                self._turn(row)
                for row in session.exec(rows.order_by(col(TurnRow.id).desc()).limit(MAX_TURNS_READ))
            ]
            if not turns:
                raise NotFound(f"there is no conversation {conversation}")
            return Conversation(
                id=conversation, turns=[_without_lost_events(session, turn) for turn in turns[::-1]]
            )

    def delete(self, conversation: str, owner: str | None = None) -> None:
        with self._ctx.database.write() as session:
            if latest_turn(session, key := conversation_key(conversation, owner)) is None:
                raise NotFound(f"there is no conversation {conversation}")
            session.exec(delete(TurnRow).where(col(TurnRow.conversation) == key))

    def evidence(
        self, turn_id: int, owner: str | None = None, offset: int = 0, limit: int = 24
    ) -> EvidencePage:
        """Returns a page of the events that an answer is based on: those that it showed, then the rest."""
        with self._ctx.database.read() as session:
            row = session.get(TurnRow, turn_id)
            if row is None or not row.conversation.startswith(_prefix(owner)):
                raise NotFound(f"there is no turn {turn_id}")
            answer = self._turn(row).answer
            shown = {each.event_id: each for each in answer.evidence}
            ids = [*reversed(shown), *(each for each in reversed(answer.event_ids) if each not in shown)]
            is_doubtful = bool(shown) and all(each.status == "possible" for each in shown.values())
            page = dict.fromkeys(ids[offset : offset + limit])
            found = load_evidence(session, page, "possible" if is_doubtful else "tracked", self._ctx.zone)
        return EvidencePage(
            evidence=[shown.get(each.event_id, each) for each in found],
            total=len(ids),
            next_offset=offset + limit if offset + limit < len(ids) else None,
        )

    def _turn(self, row: TurnRow) -> Turn:
        """A turn that was erased, or that an earlier version stored, has only its text."""
        headline, *lines = row.answer.splitlines() or [""]
        answer = plain_answer(headline, lines)
        try:
            answer = Answer.model_validate_json(row.result) if row.result else answer
        except ValidationError as error:
            log.warning("Only the text of turn %d can be read: %s", row.id, error)
        asked_at, answer = row.asked_at.astimezone(self._ctx.zone), answer.model_copy(update={"turn": row.id})
        return Turn(id=row.id, asked_at=asked_at, question=row.question, answer=answer)


def _without_lost_events(session: Session, turn: Turn) -> Turn:
    shown = [each.event_id for each in turn.answer.evidence]
    kept = set(session.exec(select(EventRow.id).where(col(EventRow.id).in_(shown)))) if shown else set()
    evidence = [each for each in turn.answer.evidence if each.event_id in kept]
    return turn.model_copy(update={"answer": turn.answer.model_copy(update={"evidence": evidence})})
