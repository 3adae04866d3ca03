"""Builds requests."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlm_engine.backends.prompts import PromptText, PromptTurn
from vlm_engine.errors import BadRequest
from vlm_engine.generation.detokenizer import CALL_TAGS
from vlm_engine.generation.sampling import compile_schema
from vlm_engine.images import SAFE_FORMATS, LazyImages
from vlm_engine.types import Chat, Tool, ToolCall, Turn, check_request

OPENER, CLOSER = CALL_TAGS

# MERGED
# Tells a model of its tools, and gives the schema that holds it to a valid call.
#
# Every model is told in the same words, since many templates know nothing of tools and the rest all differ.


def introduce(tools: Sequence[Tool]) -> str:
    listed = "\n".join(
        _json({"name": each.name, "description": each.description, "parameters": each.parameters})
        for each in tools
    )
    return (
        f"You have these tools:\n{listed}\n"
        f'To call one, write {OPENER}{{"name": "its name", "arguments": {{...}}}}{CLOSER} and stop. '
        "Its result comes in the next message. If no tool is needed, answer in words."
    )


def as_written(call: ToolCall) -> str:
    return f'{OPENER}{{"name": {_json(call.name)}, "arguments": {call.arguments.strip() or "{}"}}}{CLOSER}'


def as_result(name: str | None, text: str) -> str:
    return f"The result of {name or 'the tool'}: {text}"


def read_call(text: str) -> ToolCall:
    call = json.loads(text)
    return ToolCall(call["name"], _json(call["arguments"]))


def call_schema(tools: Sequence[Tool]) -> dict[str, Any]:
    return {
        "anyOf": [
            {
                "type": "object",
                "properties": {
                    "name": {"const": tool.name},
                    "arguments": _arguments(tool.parameters, f"#/anyOf/{index}/properties/arguments"),
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for index, tool in enumerate(tools)
        ]
    }


def _arguments(parameters: Mapping[str, Any], root: str) -> Any:
    """Unless the schema says otherwise, a model may not invent arguments."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return _moved({"type": "object", **closed, **parameters}, root)


def _moved(schema: Any, root: str) -> Any:
    """With its references to its own parts pointing at where those now lie."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return moved


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


# MERGED
# Checks a chat, and turns it into what any model's template takes.


@dataclass(frozen=True)
class DecodeRequest:
    chat: Chat
    message: PromptText
    pictures: LazyImages
    grammar: str | None
    call_grammar: str | None


def chat_request(chat: Chat) -> DecodeRequest:
    """It needs no model, so that a slow schema holds up no other request."""
    if not chat.turns:
        raise BadRequest("A chat needs at least one turn")
    if any(turn.images and turn.role != "user" for turn in chat.turns):
        raise BadRequest("Only a user's turn may have pictures")
    if chat.must_call and not chat.tools:
        raise BadRequest("A call is required, but there is no tool")
    check_request(pictures := LazyImages(chat.images, SAFE_FORMATS), chat.max_tokens)
    grammar = None if chat.schema is None else compile_schema(chat.schema)
    call_grammar = compile_schema(call_schema(chat.tools), is_lenient=True) if chat.tools else None
    return DecodeRequest(chat, _message(chat), pictures, grammar, call_grammar)


def _message(chat: Chat) -> PromptText:
    """Some templates allow only one system turn, and then the user and the assistant in strict turns."""
    rules = [turn.text for turn in chat.turns if turn.role == "system"]
    system = "\n\n".join([*rules, introduce(chat.tools)] if chat.tools else rules)
    names = {call.id: call.name for turn in chat.turns for call in turn.tool_calls}
    said: list[PromptTurn] = []
    for each in (_said(turn, names) for turn in chat.turns if turn.role != "system"):
        if said and said[-1].role == each.role:
            last = said.pop()
            each = PromptTurn(each.role, f"{last.text}\n\n{each.text}", last.num_pictures + each.num_pictures)
        said.append(each)
    if not said or said[0].role == "assistant":
        said, system = [PromptTurn("user", system), *said], ""
    lead = said.pop().text if said[-1].role == "assistant" else ""
    return PromptText(said[-1].text, system or None, lead + OPENER * chat.must_call, tuple(said[:-1]))


def _said(turn: Turn, names: dict[str, str]) -> PromptTurn:
    if turn.role == "assistant":
        return PromptTurn(
            "assistant", "\n".join(filter(None, [turn.text, *map(as_written, turn.tool_calls)]))
        )
    text = as_result(names.get(turn.tool_call_id), turn.text) if turn.role == "tool" else turn.text
    return PromptTurn("user", text, len(turn.images))
