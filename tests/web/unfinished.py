"""A request whose body never comes, so that any answer to it was given without reading one."""

import http.client
from contextlib import closing, contextmanager


@contextmanager
def headers_sent(url, token, path, length):
    headers = {
        "Authorization": f"Bearer {token}",
        "Content-Type": "application/json",
        "Content-Length": str(length),
        "Expect": "100-continue",
    }
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("POST", path, headers=headers)
        yield connection
