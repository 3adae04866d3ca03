"""The model's API on loopback, over the real engine and a tiny random model."""

import socket
from datetime import UTC

import httpx2
import openai
import pytest

from agent.service import Agent
from gatepost.server.chat import LocalChatService
from gatepost.server.http import serving_http
from tests.support.fake_system import settings_service
from tests.vlm_engine.conftest import (
    checkpoint,  # noqa: F401 - They are fixtures.
    images,  # noqa: F401 - They are fixtures.
)
from vlm_engine import Engine
from web.app import create_app
from web.context import Dashboard


def client_of(url, token, **options):
    http = httpx2.Client(trust_env=False, timeout=300, **{"verify": False} | options)
    return openai.OpenAI(base_url=url, api_key=token, max_retries=0, http_client=http)


class OneModel:
    def __init__(self, engine):
        self.current = engine

    def model_names(self):
        return [self.current.model]

    def engine(self, priority):
        return self.current


@pytest.fixture
def engine(checkpoint):  # noqa: F811
    from tests.support.tiny_configs import CONFIGS

    text = {**CONFIGS["smolvlm"]["text_config"], "max_position_embeddings": 10**6}
    return Engine(checkpoint("smolvlm", text_config=text))


@pytest.fixture
def client(engine, data):
    with (
        Agent(data, lambda: UTC, None, None, write=True) as agent,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        url, chats = f"http://127.0.0.1:{listener.getsockname()[1]}", LocalChatService(OneModel(engine))
        dashboard = Dashboard(agent, None, settings_service(agent), url, chats=chats)
        token = agent.tokens.create_api_token("script", "viewer").token
        with serving_http(create_app(dashboard), listener), client_of(f"{url}/v1", token) as client:
            yield client
            dashboard.stopping.set()
