"""The API's OpenAPI document."""

from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute

from web.api import ROUTERS
from web.middleware.auth import Access, page_router, required_access

openapi_router = page_router()

SUMMARY = (
    "Send a token from `gatepost token create` as `Authorization: Bearer`. `x-access` names the lowest role "
    "for each route. Times are ISO 8601; one without an offset is in the site's zone."
)
_ERROR_SCHEMA = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_ERROR_RESPONSE = {
    "description": "The cause, in one line",
    "content": {"application/json": {"schema": _ERROR_SCHEMA}},
}


@openapi_router.get("/openapi.json")
def openapi() -> dict[str, Any]:
    return openapi_document()


@cache
def openapi_document() -> dict[str, Any]:
    listed = [r for each in ROUTERS for r in each.routes if isinstance(r, APIRoute) and r.include_in_schema]
    document = get_openapi(title="Gatepost", version=version("gatepost"), description=SUMMARY, routes=listed)
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for name in ("HTTPValidationError", "ValidationError"):
        del document["components"]["schemas"][name]
    for route in listed:
        method = min(route.methods or ())
        operation = document["paths"][route.path_format][method.lower()]
        access = required_access(route.endpoint, [method])
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = _ERROR_RESPONSE
        operation["security"] = [] if access is Access.PUBLIC else [{"token": []}]
        operation |= {"x-access": access.value, "operationId": route.name}
    return document
