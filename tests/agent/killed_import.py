"""Run as a program: imports a video, and is killed at the given occurrence of a step."""

import os
import signal
import sys
from pathlib import Path

from sqlalchemy import Engine, event

from tests.agent.fakes import FakeSite

data, url, video, step, occurrence = sys.argv[1:]
seen = []


def note(happening):
    if step in happening:
        seen.append(happening)
        if len(seen) == int(occurrence):
            os.kill(os.getpid(), signal.SIGKILL)


event.listen(Engine, "after_cursor_execute", lambda _, cursor, statement, *rest: note(statement))
sys.addaudithook(lambda name, arguments: name in ("open", "os.rename") and note(f"{name} {arguments[0]}"))
with FakeSite(Path(data), url=url).open() as agent:
    agent.analyze(Path(video))
