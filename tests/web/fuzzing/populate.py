"""Fills a database with some of everything, and returns valid values for each route."""

from datetime import timedelta

from agent.ask.conversations import conversation_key
from agent.inference.engines import NewEngine
from agent.query.question import Question
from agent.retention.policy import RetentionLimits
from agent.retention.service import RetentionService
from camera.config import CameraConfig, CameraRegistry
from tests.agent.fakes import START, add_rule, jpeg
from tests.agent.live import write_segment
from tests.gatepost.fakes import write_video
from tests.support.mock_openai import ELSEWHERE
from tests.web.conftest import PASSWORD, ZONE
from tests.web.fuzzing.sandbox import CAMERA_URL, PICTURE_HOST

RULE = "tell me if a person comes"
PICTURE = {"type": "image_url", "image_url": {"url": f"http://{PICTURE_HOST}/a.jpg"}}


def populate(agent, folder):
    """Returns values by the name of their field: for any operation under "", and then for single ones."""
    CameraRegistry(folder / "data").put(porch := CameraConfig(name="porch", url=CAMERA_URL))
    CameraRegistry(folder / "data").put(CameraConfig(name="gate", url=CAMERA_URL))
    CameraRegistry(folder / "data").put(CameraConfig(name="shed", url=CAMERA_URL))
    (retention := RetentionService(agent._ctx, lambda: RetentionLimits(min_free_bytes=0))).run()
    write_segment(folder / "data", 0, camera=porch)
    retention.run()
    video = write_video(folder / "yard.mp4", "red", "green", "blue")
    first, second, _ = agent.analyze(video, camera="yard", start=START).events
    agent.users.add("owner", PASSWORD, "admin")
    guest = agent.users.add("guest", PASSWORD, "viewer")
    agent.add_name("Sam", first.id)
    agent.engines.put(NewEngine("far", ELSEWHERE, "big"))
    with agent.uploads.receiving(upload := agent.uploads.new("a.mp4", None, None), 0):
        pass
    turns = [
        agent.ask(Question(), conversation=conversation_key(each, "user 1")).turn
        for each in ("kept", "spare")
    ]
    moments = {"start": START, "at": START, "end": START + timedelta(seconds=10)}
    day = START.astimezone(ZONE).date().isoformat()
    anywhere = {name: at.isoformat() for name, at in moments.items()} | {
        "day": day,
        "last_day": day,
        "camera": "porch",
        "cameras": ["porch", "gate"],
        "url": CAMERA_URL,
        "event_id": first.id,
        "about": first.id,
        "ids": [first.id],
        "text": RULE,
        "q": "red coat",
        "name": "new",
        "model": "default",
        "password": PASSWORD,
        "current": PASSWORD,
        "enabled": True,
        "rule_id": add_rule(agent, "tell me if a dog comes"),
        "schedule_id": add_rule(agent, "send me a digest every day at 8"),
        "destination_id": agent.destinations.add("json://hooks.invalid/a").id,
        "export_id": agent.downloads.export_events([first.id], records=False).id,
        "session_id": agent.tokens.open_session(guest.id, "A browser").id,
        "token_id": agent.tokens.create_api_token("spare", "viewer").id,
        "user_id": agent.users.add("spare", PASSWORD, "viewer").id,
        "upload_id": upload.id,
        "turn_id": turns[0],
        "task": "ask",
        "engine": "far",
        "send_pictures": True,
        "side": 192,
        "code": "a guess",
        "use": "mine",
    }
    question, far = {"text": "how many people came yesterday?"}, {"name": "far"}
    return {
        "": anywhere,
        "POST /api/ask": question,
        "POST /api/ask/stream": question,
        "POST /ask": question,
        "GET /ask/evidence": {"turn": turns[0], "c": "kept"},
        "POST /api/rules": {"text": RULE},
        "POST /api/rules/propose": {"text": RULE},
        "POST /api/rules/try": {"text": RULE},
        "PUT /api/rules/{rule_id}": {"rule": {"labels": ["dog"]}},
        "PUT /api/schedules/{schedule_id}": {"schedule": {"job": "digest"}},
        "POST /rules/summary": {"rule": {"labels": ["person"]}},
        "POST /rules/trial": {"rule": {"labels": ["person"]}},
        "GET /api/conversations/{conversation}": {"conversation": "kept"},
        "DELETE /api/conversations/{conversation}": {"conversation": "spare"},
        "POST /api/alerts/mark": {"ids": [1], "state": "acknowledged"},
        "POST /api/events/delete": {"ids": [second.id]},
        "POST /api/exports": {"ids": [first.id]},
        "DELETE /api/names": {"name": "Sam"},
        "POST /api/login": {"name": "guest"},
        "POST /api/cameras/pair": {"name": "phone"},
        "POST /api/cameras/{camera}/rename": {"camera": "shed", "name": "barn"},
        "POST /api/cameras/{camera}/trust": {"fingerprint": "ab" * 32},
        "POST /api/storage/approve": {"id": "a guess"},
        "POST /api/phone/pictures": {"": jpeg("red")},
        "PATCH /api/settings": {"": {"keep_days": "14"}},
        "POST /api/uploads": {"": b"video"},
        "POST /api/notifications": {"url": "json://hooks.invalid/b"},
        "PUT /api/notifications/mqtt": {"url": "mqtt://broker.invalid"},
        "POST /api/engines": {"url": ELSEWHERE},
        "POST /api/engines/test": far,
        "PATCH /api/engines/{name}": far,
        "DELETE /api/engines/{name}": far,
        "GET /v1/models/{model}": {"model": "smolvlm"},
        "POST /v1/chat/completions": {"messages": [{"role": "user", "content": [PICTURE]}]},
    }
