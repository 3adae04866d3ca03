"""The cookie that carries a session, its CSRF token, and the cookie that marks a known browser."""

import hashlib
import hmac

from fastapi import Request, Response

COOKIE_S = 400 * 86_400
"""The most that browsers allow. The store ends a session sooner, once it has been idle."""


def read_cookie(request: Request) -> str:
    """The session's secret, or nothing."""
    return next(filter(None, map(request.cookies.get, _names(request))), "")


def set_cookie(request: Request, response: Response, secret: str) -> None:
    is_secure = _is_secure(request)
    secure_name, plain_name = _names(request)
    name = secure_name if is_secure else plain_name
    # Lax, so that the link in an alert opens its event. No GET changes anything.
    response.set_cookie(name, secret, COOKIE_S, secure=is_secure, httponly=True, samesite="lax")
    if not is_secure and secure_name in request.cookies:  # Localhost gets it anyway, and it would go first.
        response.delete_cookie(secure_name, secure=True)


def read_browser_cookies(request: Request) -> list[str]:
    return [token for name in _names(request) if (token := request.cookies.get(f"{name}_browser"))]


def set_browser_cookie(request: Request, response: Response, token: str) -> None:
    """It outlasts a logout, and is sent only with a login."""
    is_secure = _is_secure(request)
    name = f"{_names(request)[0 if is_secure else 1]}_browser"
    response.set_cookie(
        name, token, COOKIE_S, path="/api/login", secure=is_secure, httponly=True, samesite="strict"
    )


def delete_cookies(request: Request, response: Response) -> None:
    for name, is_secure in zip(_names(request), (True, False), strict=True):
        if name in request.cookies:
            response.delete_cookie(name, secure=is_secure)


def csrf_token(secret: str) -> str:
    return hmac.new(secret.encode(), b"csrf", hashlib.sha256).hexdigest()


def _is_secure(request: Request) -> bool:
    return request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")


def _names(request: Request) -> tuple[str, str]:
    """Over HTTPS, and over HTTP, where a browser would refuse to replace the other.

    Cookies ignore ports, so two Gateposts on one machine would otherwise log each other out.
    """
    name = f"gatepost_{request.scope['server'][1]}"
    return f"{name}_tls", name
