"""A running `serve` with a live camera, and a remote engine that never answers."""

from tests.gatepost.server.waiting import until
from tests.support.mock_openai import KEY, STALL, Answer, mock_server
from tests.support.webhook_server import WebhookServer


def test_a_new_engine_is_used_at_once_and_alerts_are_sent_while_it_hangs(run, serve, add_camera):
    with WebhookServer() as receiver, mock_server() as remote:
        remote.script = [Answer([STALL])]
        running = serve().ready()
        engine = {"name": "stuck", "url": remote.url, "model": "tiny", "key": KEY}
        running.client.post("/api/engines", json=engine).raise_for_status()
        assert run("engine", "use", "stuck", "--no-fallback").status == 0
        assert run("notify", "add", receiver.url).status == 0
        assert run("rule", "add", "tell me if someone comes", "--yes").status == 0
        add_camera()
        until(lambda: remote.bodies and receiver.messages)
        assert running.get("/api/engines").json()["engines"][0]["requests_today"] > 0
        running.terminate()
        assert running.wait(60) == 0
    assert KEY not in running.log.read_text()
