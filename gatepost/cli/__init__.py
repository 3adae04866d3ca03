"""The entry point: runs one command, and turns its outcome into an exit status."""

import logging
import sys
from collections.abc import Sequence

__all__ = ["main"]

INTERRUPTED = 130

log = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(arguments: list[str]) -> int:
    # Imported here, so that Ctrl-C during the import prints no traceback.
    import typer

    from gatepost.cli.app import app
    from gatepost.cli.terminal import show_error
    from gatepost.errors import BAD_INPUT, explain

    try:
        return int(app(arguments, prog_name="gatepost", standalone_mode=False) or 0)
    except typer.TyperException as error:
        show_error(error.format_message())
        return BAD_INPUT
    except Exception as error:
        log.debug("The command failed", exc_info=True)
        failure = explain(error)
        show_error(str(failure))
        return failure.status
