"""Tells a model of its tools, and gives the schema that holds it to a valid call.

Every model is told in the same words, since many templates know nothing of tools and the rest all differ.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vlm_engine.answering.transcript import CALL_TAGS
from vlm_engine.chat import Tool
from vlm_engine.generation import ToolCall

OPENER, CLOSER = CALL_TAGS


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
