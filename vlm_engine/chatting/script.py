"""Checks a chat, and turns it into what any model's template takes."""

from dataclasses import dataclass

from vlm_engine.answering.limits import check_request
from vlm_engine.answering.schemas import compile_schema
from vlm_engine.chat import Chat, Turn
from vlm_engine.chatting import tools
from vlm_engine.errors import BadRequest
from vlm_engine.pictures import FORMATS, Pictures
from vlm_engine.runtime.prompts import Message, Said


@dataclass(frozen=True)
class Script:
    chat: Chat
    message: Message
    pictures: Pictures
    grammar: str | None
    call_grammar: str | None


def script_for(chat: Chat) -> Script:
    """It needs no model, so that a slow schema holds up no other request."""
    if not chat.turns:
        raise BadRequest("A chat needs at least one turn")
    if any(turn.pictures and turn.role != "user" for turn in chat.turns):
        raise BadRequest("Only a user's turn may have pictures")
    if chat.must_call and not chat.tools:
        raise BadRequest("A call is required, but there is no tool")
    check_request(pictures := Pictures(chat.pictures, FORMATS), chat.max_tokens)
    grammar = None if chat.schema is None else compile_schema(chat.schema)
    call_grammar = compile_schema(tools.call_schema(chat.tools), is_lenient=True) if chat.tools else None
    return Script(chat, _message(chat), pictures, grammar, call_grammar)


def _message(chat: Chat) -> Message:
    """Some templates allow only one system turn, and then the user and the assistant in strict turns."""
    rules = [turn.text for turn in chat.turns if turn.role == "system"]
    system = "\n\n".join([*rules, tools.introduce(chat.tools)] if chat.tools else rules)
    names = {call.id: call.name for turn in chat.turns for call in turn.tool_calls}
    said: list[Said] = []
    for each in (_said(turn, names) for turn in chat.turns if turn.role != "system"):
        if said and said[-1].role == each.role:
            last = said.pop()
            each = Said(each.role, f"{last.text}\n\n{each.text}", last.num_pictures + each.num_pictures)
        said.append(each)
    if not said or said[0].role == "assistant":
        said, system = [Said("user", system), *said], ""
    lead = said.pop().text if said[-1].role == "assistant" else ""
    return Message(said[-1].text, system or None, lead + tools.OPENER * chat.must_call, tuple(said[:-1]))


def _said(turn: Turn, names: dict[str, str]) -> Said:
    if turn.role == "assistant":
        return Said(
            "assistant", "\n".join(filter(None, [turn.text, *map(tools.as_written, turn.tool_calls)]))
        )
    text = tools.as_result(names.get(turn.tool_call_id), turn.text) if turn.role == "tool" else turn.text
    return Said("user", text, len(turn.pictures))
