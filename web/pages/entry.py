"""The pages that need no login: the first run, the login itself, the phone's camera and the certificate."""

import re

from fastapi import Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from web.context import Context, RequestContext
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
    return render(context, "entry/login.html", {"next": next if is_ours else "/", "has_ca": _has_ca(context)})


@routes.get("/phone")
@allow(Access.PUBLIC)
def phone(context: Context) -> Response:
    """It holds nothing. The token comes after the #, and goes only with the pictures."""
    return render(context, "entry/phone.html", {"has_ca": _has_ca(context)})


@routes.get("/certificate")
@allow(Access.PUBLIC)
def certificate(context: Context) -> Response:
    return render(context, "entry/certificate.html", {"has_ca": _has_ca(context)})


@routes.get("/certificate.crt")
@allow(Access.PUBLIC)
def certificate_file(context: Context) -> Response:
    """It is no secret: every TLS handshake sends it. This media type makes iOS offer to install it."""
    if not _has_ca(context):
        raise HTTPException(404, "there is a certificate to install only with --tls")
    return Response(context.dashboard.ca_pem, media_type="application/x-x509-ca-cert")


def _has_ca(context: RequestContext) -> bool:
    return context.dashboard.ca_pem is not None
