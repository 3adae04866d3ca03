"""Alerts through a real ntfy server, which takes pictures only if it is given a folder for them."""

import io
import json
import logging
import socket
import subprocess
from contextlib import ExitStack

import httpx2
import pytest
from PIL import Image

from agent.notifications.channels import NO_IMAGE_NOTE
from tests.support.waiting import wait_until

TOPIC = "a-secret-topic"


class Ntfy:
    def __init__(self, port):
        self.address, self.url = f"ntfy://127.0.0.1:{port}/{TOPIC}", f"http://127.0.0.1:{port}"

    def is_up(self):
        try:
            return httpx2.get(f"{self.url}/v1/health", trust_env=False).is_success
        except httpx2.TransportError:
            return False

    @property
    def messages(self):
        lines = httpx2.get(f"{self.url}/{TOPIC}/json?poll=1", trust_env=False).text.splitlines()
        return [json.loads(line) for line in lines]


@pytest.fixture
def start_ntfy(program, tmp_path):
    def start(*, takes_pictures):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ntfy, settings = Ntfy(port), {"listen-http": f"127.0.0.1:{port}"}
        if takes_pictures:
            settings |= {"base-url": ntfy.url, "attachment-cache-dir": str(tmp_path / "attachments")}
        (file := tmp_path / "ntfy.yml").write_text(json.dumps(settings))
        server = stack.enter_context(subprocess.Popen([program("ntfy"), "serve", "--config", file]))
        stack.callback(server.kill)
        wait_until(ntfy.is_up)
        return ntfy

    with ExitStack() as stack:
        yield start


@pytest.fixture
def log():
    """What reaches the root logger, and so the log file. caplog also taps loggers that do not."""
    handler = logging.StreamHandler(io.StringIO())
    logging.root.addHandler(handler)
    yield handler.stream
    logging.root.removeHandler(handler)


def image_of(message):
    return Image.open(io.BytesIO(httpx2.get(message["attachment"]["url"], trust_env=False).content))


def test_a_test_and_an_alert_arrive_with_images_and_name_no_other_host(start_ntfy, rig, agent):
    ntfy = start_ntfy(takes_pictures=True)
    key = agent.destinations.add(ntfy.address).id
    assert agent.destinations.test(key) == {key: None}
    rig.add_rule("tell me if anyone comes")
    rig.add_event(0)
    rig.advance()
    messages = ntfy.messages
    assert [each["title"] for each in messages] == ["Gatepost test", "Porch: person"]
    assert [image_of(each).format for each in messages] == ["JPEG", "JPEG"]
    assert "://" not in json.dumps(messages).replace("http://127.0.0.1", "")


def test_an_alert_whose_image_is_refused_arrives_once_as_text(start_ntfy, rig, agent, log):
    ntfy = start_ntfy(takes_pictures=False)
    agent.destinations.add(ntfy.address)
    rig.add_rule("tell me if anyone comes")
    rig.add_event(0)
    for seconds in (2, 2, 9999):
        rig.advance(seconds)
    [message], status = ntfy.messages, agent.destinations.all()[-1]
    assert (message["title"], message["message"].splitlines()[-1]) == ("Porch: person", NO_IMAGE_NOTE)
    assert (status.pending, status.failed) == (0, 0)
    assert "not the picture" in status.last_error and "attachments not allowed" in status.last_error
    assert status.last_error in log.getvalue() and TOPIC not in log.getvalue()


def test_a_test_finds_that_images_are_refused(start_ntfy, agent):
    ntfy = start_ntfy(takes_pictures=False)
    key = agent.destinations.add(ntfy.address).id
    assert "attachments not allowed" in agent.destinations.test(key)[key]
    assert [each["title"] for each in ntfy.messages] == ["Gatepost test"]
