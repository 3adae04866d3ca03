"""`/v1` in `serve`, and alone, as the commands run it."""

import json
import os
import signal
import ssl
import subprocess
import sys
from contextlib import contextmanager

import openai
import psutil
import pytest
from PIL import Image
from skimage import data as photographs

from tests.gatepost.server.chat.conftest import client_of
from tests.gatepost.server.chat.test_openai import data_url, text_of
from tests.gatepost.server.waiting import until
from tests.vlm_engine.generation.test_chat import png

pytestmark = pytest.mark.real_models


@contextmanager
def started(*command):
    command = [sys.executable, "-m", "gatepost", *command, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process, json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()
    assert process.returncode == 0


def ask(client, *content, **more):
    messages = [{"role": "user", "content": [*content[:-1], {"type": "text", "text": content[-1]}]}]
    return client.chat.completions.create(model="default", messages=messages, temperature=0, **more)


def test_alone_it_serves_the_real_model_over_tls_to_tokens_only(run, data):
    with started("engine", "serve", "--tls") as (_, url):
        made = run("token", "create", "script", "--role", "viewer", "--json").json
        client = client_of(url, made["token"], verify=ssl.create_default_context(cafile=data / "tls.pem"))
        cat = {
            "type": "image_url",
            "image_url": {"url": data_url(png(Image.fromarray(photographs.chelsea())))},
        }
        assert "cat" in text_of(ask(client, cat, "What animal is this?", max_tokens=16)).lower()
        run("token", "revoke", made["id"])
        with pytest.raises(openai.AuthenticationError):
            client.models.list()


def test_serve_shares_its_engine_and_outlives_its_death(run):
    with started("serve") as (server, url):
        assert "already shares" in run("engine", "serve", "--port", 0).errors[0]
        client = client_of(f"{url}/v1", run("token", "create", "script").out.strip())
        chunks = ask(client, "Tell a long story.", stream=True, logit_bias={"49279": -100})
        [engine] = [child for child in psutil.Process(server.pid).children() if "engine" in child.cmdline()]
        os.kill(engine.pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="engine"):
            list(chunks)
        until(lambda: not engine.is_running())
        patient = client.with_options(max_retries=5)
        assert "Paris" in text_of(ask(patient, "What is the capital of France?", max_tokens=12))
