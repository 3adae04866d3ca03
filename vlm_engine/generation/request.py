"""Checks what a caller asked for, and turns it into the one kind of request that the runner takes.

It runs on the caller's thread, so a schema that is slow to compile delays nobody else. It must not import
MLX, because it may run before `prepare_host`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llguidance import LLMatcher

from vlm_engine.errors import BadRequest
from vlm_engine.images import SAFE_FORMATS, LazyImages
from vlm_engine.types import Chat, PromptText, PromptTurn, Sampling, Tool, ToolCall, Turn, check_request

TOOL_START_TAG, TOOL_END_TAG = "<tool_call>", "</tool_call>"

MAX_SCHEMA_CHARS = 256_000
MAX_SCHEMA_NESTING = 1500
"""The number of references, times the depth. Far past this, llguidance's stack overflows."""


@dataclass(frozen=True)
class DecodeRequest:
    """A prompt, and how to decode its answer. Fields that `Chat` also has mean the same here."""

    prompt: PromptText
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    grammar: str | None = None
    """The compiled JSON schema of the answer."""
    is_chat: bool = False
    """Only a chat has the fields below. Its text is exactly what was streamed, trailing spaces included."""
    stop: tuple[str, ...] = ()
    tool_grammar: str | None = None
    """The compiled schema of a tool call, if there are tools."""
    must_call: bool = False
    max_tool_calls: int = 0
    top_logprobs: int | None = None

    @property
    def is_greedy(self) -> bool:
        """Whether it always takes the model's most likely token, and so never needs to see the logits."""
        is_constrained = self.grammar is not None or self.tool_grammar is not None
        sampling = self.sampling
        is_biased = sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
        return not (sampling.temperature or is_biased or is_constrained) and self.top_logprobs is None


def prompt_request(
    prompt: str, system: str | None, max_tokens: int, schema: Mapping[str, Any] | None = None
) -> DecodeRequest:
    """The request for a greedy answer to one user message."""
    grammar = None if schema is None else compile_schema(schema)
    return DecodeRequest(PromptText(prompt, system), max_tokens, grammar=grammar)


def chat_request(chat: Chat) -> tuple[DecodeRequest, LazyImages]:
    """The request for a chat's next turn, and the images of all its turns."""
    if not chat.turns:
        raise BadRequest("A chat needs at least one turn")
    if any(turn.images and turn.role != "user" for turn in chat.turns):
        raise BadRequest("Only a user's turn may have pictures")
    if chat.must_call and not chat.tools:
        raise BadRequest("A call is required, but there is no tool")
    check_request(images := LazyImages(chat.images, SAFE_FORMATS), chat.max_tokens)
    request = DecodeRequest(
        _chat_prompt(chat),
        chat.max_tokens,
        chat.sampling,
        grammar=None if chat.schema is None else compile_schema(chat.schema),
        is_chat=True,
        stop=chat.stop,
        tool_grammar=compile_schema(_tool_call_schema(chat.tools), is_lenient=True) if chat.tools else None,
        must_call=chat.must_call,
        max_tool_calls=chat.max_tool_calls,
        top_logprobs=chat.top_logprobs,
    )
    return request, images


def _chat_prompt(chat: Chat) -> PromptText:
    """Merges turns into what every template accepts: one system turn, then user and assistant alternating."""
    instructions = [turn.text for turn in chat.turns if turn.role == "system"]
    if chat.tools:
        instructions.append(_describe_tools(chat.tools))
    system = "\n\n".join(instructions)
    tool_names = {call.id: call.name for turn in chat.turns for call in turn.tool_calls}
    turns: list[PromptTurn] = []
    for turn in (_prompt_turn(each, tool_names) for each in chat.turns if each.role != "system"):
        if turns and turns[-1].role == turn.role:
            last = turns.pop()
            turn = PromptTurn(turn.role, f"{last.text}\n\n{turn.text}", last.num_images + turn.num_images)
        turns.append(turn)
    if not turns or turns[0].role == "assistant":
        turns, system = [PromptTurn("user", system), *turns], ""
    answer_prefix = turns.pop().text if turns[-1].role == "assistant" else ""
    if chat.must_call:
        answer_prefix += TOOL_START_TAG
    return PromptText(turns[-1].text, system or None, answer_prefix, tuple(turns[:-1]))


def _prompt_turn(turn: Turn, tool_names: dict[str, str]) -> PromptTurn:
    if turn.role == "assistant":
        parts = [turn.text, *map(_format_tool_call, turn.tool_calls)]
        return PromptTurn("assistant", "\n".join(filter(None, parts)))
    if turn.role == "tool":
        return PromptTurn("user", _format_tool_result(tool_names.get(turn.tool_call_id), turn.text))
    return PromptTurn("user", turn.text, len(turn.images))


def compile_schema(schema: Mapping[str, Any], *, is_lenient: bool = False) -> str:
    """Compiles a JSON schema to a grammar. If `is_lenient`, keywords that cannot be enforced are ignored."""
    # If it is free to indent, a small model can spend all its tokens on white space.
    overrides: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    overrides |= {"lenient": is_lenient, "coerce_one_of": is_lenient}
    try:
        text, references = json.dumps(schema), set[str]()
        if len(text) > MAX_SCHEMA_CHARS:
            raise ValueError(f"it has more than {MAX_SCHEMA_CHARS:,} characters")
        if _depth(schema, references) * (len(references) + 1) > MAX_SCHEMA_NESTING:
            raise ValueError("it has too many references")
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=overrides)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"The schema cannot be used: {error}") from error
    if problem := LLMatcher.validate_grammar(grammar):
        raise BadRequest(f"The schema cannot be used: {problem[:300]}")
    return grammar


def _depth(node: object, references: set[str]) -> int:
    """Returns how deeply `node` is nested, and adds the target of each `$ref` in it to `references`."""
    if isinstance(node, Mapping):
        if "$ref" in node:
            references.add(str(node["$ref"]))
        node = list(node.values())
    if not isinstance(node, list | tuple):
        return 0
    return 1 + max((_depth(each, references) for each in node), default=0)


def _describe_tools(tools: Sequence[Tool]) -> str:
    """The text for the system prompt.

    Every model gets the same format, since many chat templates know nothing of tools and the rest all differ.
    """
    listed = "\n".join(
        _json({"name": each.name, "description": each.description, "parameters": each.parameters})
        for each in tools
    )
    return (
        f"You have these tools:\n{listed}\n"
        f'To call one, write {TOOL_START_TAG}{{"name": "its name", "arguments": {{...}}}}{TOOL_END_TAG} '
        "and stop. Its result comes in the next message. If no tool is needed, answer in words."
    )


def _format_tool_call(call: ToolCall) -> str:
    arguments = call.arguments.strip() or "{}"
    return f'{TOOL_START_TAG}{{"name": {_json(call.name)}, "arguments": {arguments}}}{TOOL_END_TAG}'


def _format_tool_result(name: str | None, text: str) -> str:
    return f"The result of {name or 'the tool'}: {text}"


def parse_tool_call(text: str) -> ToolCall:
    """Parses the JSON between the tags."""
    call = json.loads(text)
    return ToolCall(call["name"], _json(call["arguments"]))


def _tool_call_schema(tools: Sequence[Tool]) -> dict[str, Any]:
    """The JSON schema of a valid call to any of these tools."""
    return {
        "anyOf": [
            {
                "type": "object",
                "properties": {
                    "name": {"const": tool.name},
                    "arguments": _arguments_schema(tool.parameters, f"#/anyOf/{index}/properties/arguments"),
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for index, tool in enumerate(tools)
        ]
    }


def _arguments_schema(parameters: Mapping[str, Any], root: str) -> Any:
    """Forbids arguments that the tool does not list, unless its schema allows them."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return _rebase_references({"type": "object", **closed, **parameters}, root)


def _rebase_references(schema: Any, root: str) -> Any:
    """Rewrites a schema's local references, for when it is nested at `root` in another."""
    if isinstance(schema, list):
        return [_rebase_references(each, root) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    rebased = {key: _rebase_references(value, root) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        rebased["$ref"] = root + reference[1:]
    return rebased


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
