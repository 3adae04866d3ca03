"""Answers each failure with its cause: as JSON to a program, and as a page to a person."""

from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from agent.errors import AgentError, BadInput, NotFound
from agent.limits import storable
from camera.live.errors import RosterError
from vlm_engine.errors import ModelError
from web.context import RequestContext
from web.flows import UNEXPECTED
from web.pages.rendering import render
from web.v1.chats import Refusal
from web.v1.replies import Refused, error_of

FOR_PROGRAMS = ("/api/", "/metrics", "/openapi.json", "/static/")
TITLES = {400: "That request cannot be used", 403: "That is for admins", 500: "Something went wrong"}


def answer_failures(app: FastAPI) -> None:
    known = (
        AgentError,
        RosterError,
        ModelError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        Refused,
    )
    for kind in (*known, Exception):
        app.add_exception_handler(kind, _answer)


def _answer(request: Request, error: Exception) -> Response:
    (status, cause), url = _explain(error), request.url
    cause = storable(cause)
    headers = error.headers if isinstance(error, HTTPException) else None
    if url.path.startswith("/v1/") or request.app.state.dashboard.host is None:
        param = _place(error.errors()[0]) if isinstance(error, RequestValidationError) else None
        refusal = error.refusal if isinstance(error, Refused) else Refusal(status, cause, param=param)
        headers = {"Retry-After": "5"} if refusal.status == HTTPStatus.TOO_MANY_REQUESTS else headers
        return JSONResponse(error_of(refusal), refusal.status, headers)
    if url.path.startswith(FOR_PROGRAMS) or request.method != "GET":
        return JSONResponse({"error": cause}, status, headers)
    if status == HTTPStatus.UNAUTHORIZED:
        back = url.path + (f"?{url.query}" if url.query else "")
        return RedirectResponse("/login" + (f"?{urlencode({'next': back})}" if back != "/" else ""), 303)
    # The frame of a page reads the store, which may be what has failed.
    context = getattr(request.state, "context", None) if status < 500 else None
    context = context or RequestContext(request.app.state.dashboard, request)
    title = TITLES.get(status, HTTPStatus(status).phrase.capitalize())
    return render(context, "error.html", {"title": title, "cause": cause}, status)


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case NotFound():
            return 404, str(error)
        case BadInput():
            return 400, str(error)
        case RequestValidationError():
            return 400, _first_fault(error.errors()[0])
        case HTTPException(status_code=404):
            return 404, "there is nothing at this address"
        case HTTPException():
            return error.status_code, error.detail
        case ClientDisconnect():
            return 400, "the request was cut short"
        case AgentError() | RosterError() | ModelError():
            return 503, str(error)
    return 500, UNEXPECTED


def _first_fault(fault: Mapping[str, object]) -> str:
    """Never with the value, which may be a password."""
    if fault["type"] == "json_invalid":
        return "that is not valid JSON"
    return f"{_place(fault) or 'the request'}: {str(fault['msg']).removeprefix('Value error, ')}"


def _place(fault: Mapping[str, object]) -> str | None:
    assert isinstance(fault["loc"], tuple)
    return ".".join(str(part)[:40] for part in fault["loc"][1:]).encode(errors="replace").decode() or None
