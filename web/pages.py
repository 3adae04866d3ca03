"""Renders the dashboard's pages. Templates escape every value."""

from collections.abc import Mapping
from datetime import tzinfo
from http import HTTPStatus

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

ERROR_TITLES = {400: "That request cannot be used", 404: "Not found", 500: "Something went wrong"}


class Pages:
    def __init__(self, zone: tzinfo) -> None:
        self._templates = Environment(
            loader=PackageLoader("web"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals["zone"] = str(zone)

    def render(self, template: str, values: Mapping[str, object], status: int = 200) -> HTMLResponse:
        return HTMLResponse(self._templates.get_template(template).render(values), status)

    def error(self, status: int, detail: str) -> HTMLResponse:
        title = ERROR_TITLES.get(status, HTTPStatus(status).phrase)
        return self.render("error.html", {"title": title, "detail": detail}, status)
