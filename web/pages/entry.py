"""The pages that need no login: the first run, the login itself, and the phone's camera."""

import re

from fastapi import Response
from fastapi.responses import RedirectResponse

from web.context import Context
from web.guards.access import Access, allow, page_routes
from web.pages.rendering import render

routes = page_routes()


@routes.get("/setup")
@allow(Access.PUBLIC)
def setup(context: Context) -> Response:
    if context.agent.users.all():
        return RedirectResponse("/", 303)
    return render(context, "entry/setup.html", {})


@routes.get("/login")
@allow(Access.PUBLIC)
def login(context: Context, next: str = "/") -> Response:
    if not context.agent.users.all():
        return RedirectResponse("/setup", 303)
    # Only a path of this site. A browser takes "//host" and "/\\host" for another's.
    is_ours = re.fullmatch(r"/(?!/)[\w/?=&%.:+~-]*", next, re.ASCII)
    return render(context, "entry/login.html", {"next": next if is_ours else "/"})


@routes.get("/phone")
@allow(Access.PUBLIC)
def phone(context: Context) -> Response:
    """It holds nothing. The token comes after the #, and goes only with the pictures."""
    return render(context, "entry/phone.html", {})
