"""Words a chat as the body of a request, in the way that one server needs it."""

import base64
import json
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from vlm_engine.chat import Chat, Sampling, Turn
from vlm_engine.remote import quirks

MOST_STOPS = 4
"""OpenAI's limit. The rest are applied to the reply."""
_SIGNATURES = {b"\x89PNG": "png", b"GIF8": "gif", b"RIFF": "webp"}


def body_of(chat: Chat, model: str, known: Collection[str]) -> dict[str, Any]:
    # Ollama ignores max_completion_tokens and would write without end, so the old name goes first.
    limit = "max_completion_tokens" if quirks.NEW_LIMIT in known else "max_tokens"
    optional = {"stream": True, **_sampling(chat.sampling)}
    if "stream" not in known:
        optional["stream_options"] = {"include_usage": True}
    if chat.stop:
        optional["stop"] = list(chat.stop[:MOST_STOPS])
    if chat.tools and chat.most_calls == 1:
        optional["parallel_tool_calls"] = False
    return {
        "model": model,
        "messages": [_message(turn) for turn in _turns(chat, known)],
        limit: chat.max_tokens + quirks.THINKING_TOKENS * (quirks.MUST_THINK in known),
        **{name: value for name, value in optional.items() if name not in known},
        **_reasoning(known),
        **_scores(chat, known),
        **_format(chat, known),
        **_tools(chat),
    }


def _sampling(sampling: Sampling) -> dict[str, Any]:
    """A server's own temperature is seldom 0, so that is always stated."""
    usual = asdict(Sampling())
    changed = {name: value for name, value in vars(sampling).items() if value != usual[name]}
    if sampling.logit_bias:
        changed["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    return {"temperature": sampling.temperature, **changed}


def _reasoning(known: Collection[str]) -> dict[str, Any]:
    """OpenAI refuses the field for a model that does not think, so it waits until one has."""
    if quirks.THINKS not in known or quirks.NO_EFFORT in known:
        return {}
    allowed = [effort for effort, quirk in quirks.LEAST_EFFORTS.items() if quirk in known]
    return {"reasoning_effort": allowed[-1] if allowed else "none"}


def _scores(chat: Chat, known: Collection[str]) -> dict[str, Any]:
    # llama.cpp refuses to stream them together with tools.
    if chat.top_logprobs is None or chat.tools or quirks.NO_LOGPROBS in known:
        return {}
    return {"logprobs": True, "top_logprobs": chat.top_logprobs}


def _format(chat: Chat, known: Collection[str]) -> dict[str, Any]:
    if chat.schema is None or quirks.NO_JSON_MODE in known:
        return {}
    if quirks.NO_SCHEMAS in known:
        return {"response_format": {"type": "json_object"}}
    named = {"name": "answer", "schema": dict(chat.schema)}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _tools(chat: Chat) -> dict[str, Any]:
    if not chat.tools:
        return {}
    functions = [vars(tool) | {"parameters": dict(tool.parameters)} for tool in chat.tools]
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": "required" if chat.must_call else "auto",
    }


def _turns(chat: Chat, known: Collection[str]) -> tuple[Turn, ...]:
    if chat.schema is None or quirks.NO_SCHEMAS not in known:
        return chat.turns
    order = f"Answer only with JSON that fits this schema: {json.dumps(dict(chat.schema))}"
    *earlier, last = chat.turns
    if last.role != "user":
        return (*chat.turns, Turn("user", order))
    return (*earlier, replace(last, text=f"{last.text}\n{order}"))


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    if turn.pictures:
        pictures = [{"type": "image_url", "image_url": {"url": _data_url(each)}} for each in turn.pictures]
        message["content"] = [*pictures, {"type": "text", "text": turn.text}]
    if turn.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.tool_calls
        ]
    if turn.tool_call_id:
        message["tool_call_id"] = turn.tool_call_id
    return message


def _data_url(picture: bytes) -> str:
    return f"data:image/{_SIGNATURES.get(picture[:4], 'jpeg')};base64,{base64.b64encode(picture).decode()}"
