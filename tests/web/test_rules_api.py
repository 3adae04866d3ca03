"""Rules as forms, in the API."""

from agent.query.reading import Parsed
from agent.query.rule import Rule


def test_the_form_is_saved_as_sent_and_a_stale_change_is_refused(admin):
    shown = admin.post("/api/rules/propose", json={"text": "tell me about dogs"}).json()
    form = shown["rule"] | {"severity": "critical", "cooldown_s": 600}
    tried = admin.post("/api/rules/try", json={"rule": form}).json()
    saved = admin.post("/api/rules", json={"rule": form, "text": "tell me about cats"}).json()
    assert (tried["rule"], saved["rule"], saved["text"], saved["reading"]["kind"]) == (
        form,
        form,
        "Dog",
        "sighting",
    )
    assert admin.post("/api/rules", json={"rule": form}).json()["duplicate"]
    address, seen = (
        f"/api/rules/{saved['id']}",
        {"If-Match": admin.get("/api/rules").json()["rules"][-1]["version"]},
    )
    statuses = [
        admin.put(address, json={"rule": form | {"labels": [label]}}, headers=seen).status_code
        for label in ("cat", "bird")
    ]
    assert (statuses, admin.get("/api/rules").json()["rules"][-1]["text"]) == ([200, 412], "Cat")


def test_a_sentence_that_a_model_read_is_saved_only_as_its_form(admin, monkeypatch):
    read = Parsed("understood", Rule(labels=["dog"]), source="model")
    monkeypatch.setattr("agent.alerts.rules.understand", lambda *_, **__: read)
    body = {"text": "zorg blorp"}
    for refused in (admin.post("/api/rules", json=body), admin.put("/api/rules/1", json=body)):
        assert (refused.status_code, refused.json()["reading"]["source"]) == (400, "model")
    saved = admin.post("/api/rules", json=body | {"rule": refused.json()["rule"]})
    assert (saved.status_code, saved.json()["id"], saved.json()["text"]) == (201, 4, "zorg blorp")


def test_a_destination_has_a_name_of_its_own(admin):
    for path, name in (("a", "Wife"), ("b", None)):
        admin.post("/api/notifications", json={"url": f"json://127.0.0.1:9/{path}", "name": name})
    taken, named = (admin.patch("/api/notifications/2", json={"name": name}) for name in ("wife", "Me"))
    assert (taken.status_code, named.json()["name"]) == (400, "Me")
    saved = admin.post("/api/rules", json={"rule": {"destinations": [1, 2]}}).json()
    assert saved["understood"][-1] == "Sent to: Wife, Me"
