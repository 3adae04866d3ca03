"""A new kind of model request, `Shout`, goes through each transport with no code of its own there.

The test for Celery workers is in `cluster/test_tasks.py`.
"""

import os
from datetime import UTC
from functools import partial

import pytest
from pydantic import TypeAdapter

from agent.inference.engines import EngineRegistry, NewEngine
from agent.inference.handlers import request_types
from agent.inference.requests import Generate
from agent.inference.router import InferenceRouter
from agent.inference.schemas import TaskRoute
from agent.times import system_clock
from gatepost.server.engine import EngineProcess, EngineProxy
from gatepost.server.supervisor import RestartPolicy, Supervisor
from gatepost.settings import load_settings
from tests.gatepost.fakes import ColourInference, FakeModels, Shout
from tests.gatepost.server.waiting import until
from tests.support.mock_openai import mock_server, says
from vlm_engine import Generation, ModelError

REQUEST = Shout("hello", priority=20)


def test_in_this_process():
    assert ColourInference().submit(REQUEST) == ("HELLO", [os.getpid()])


def test_in_the_engine_process_until_it_dies(monkeypatch):
    monkeypatch.setenv("FAKE_POISON", "poison")
    child = Supervisor("engine", partial(EngineProcess, FakeModels, load_settings()), print, RestartPolicy())
    child.start()
    try:
        engine, pid = EngineProxy(child), until(lambda: child.status.pid)
        assert engine.submit(REQUEST) == ("HELLO", [pid])
        engine.submit(Generate("count me", 8, priority=20))
        assert child.call(EngineProcess.stats).writing.answers == 1
        with pytest.raises(ModelError, match="exited with status 9"):
            engine.submit(Shout("poison", priority=20))
    finally:
        child.stop()


def test_on_a_remote_engine(data):
    engines = EngineRegistry(data, lambda: UTC)
    with mock_server() as server:
        server.script = [says("from afar")]
        engines.put(NewEngine("near", server.url, "tiny"))
        engines.assign({"ask": TaskRoute(engine="near")})
        text, _ = InferenceRouter(engines, ColourInference(), system_clock).inference("ask").submit(REQUEST)
    assert text == "FROM AFAR"


def test_the_result_type_is_read_from_the_base_class():
    assert (Shout.result_type(), Generate.result_type()) == (tuple[str, list[int]], Generation)
    for kind in request_types():
        assert TypeAdapter(kind.result_type()).json_schema()
