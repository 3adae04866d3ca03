"""`engine serve`."""

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.cli.serving import DEFAULT_HOST, Certificate, Host, Key, Names, Port, Tls, announce

DEFAULT_PORT = 8421


def serve(
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    name: Names = None,
    tls: Tls = False,
    tls_cert: Certificate = None,
    tls_key: Key = None,
    as_json: Json = False,
) -> None:
    """Share the model, with an OpenAI-compatible API and no cameras."""
    from gatepost.serving.door import Listening, Opening
    from gatepost.sharing.alone import serve_alone

    def tell(opening: Opening) -> None:
        if as_json:
            terminal.show_json({"url": opening.url, "fingerprint": opening.fingerprint})
        else:
            announce(opening, "The API")

    serve_alone(common.start(), Listening(host, port, tuple(name or ()), tls, tls_cert, tls_key), tell)
