"""A save from an out-of-date page never undoes a newer change."""

import re

from web.versions import STALE_MESSAGE

ENGINE = {"name": "near", "url": "http://127.0.0.1:9/v1", "model": "a"}
DIGEST = {"job": "digest", "at": "09:00"}
HOOK, BROKER = "json://127.0.0.1:9/hook", "mqtt://me:{}@127.0.0.1:9"
# The page, the request that its form makes, a newer change, and what the out-of-date form would save.
FORMS = [
    ("/cameras/{key}", "PATCH /api/cameras/{key}", {"record": "events"}, {"record": "continuous"}),
    ("/notifications", "PUT /api/notifications/mqtt", {"url": BROKER.format("a")}, {"url": None}),
    ("/notifications", "PUT /api/notifications/mqtt", {"url": BROKER.format("b")}, {"url": None}),
    ("/notifications", "POST /api/notifications", {"url": HOOK, "digests": False}, {"url": HOOK}),
    ("/notifications", "PATCH /api/preferences", {"quiet_hours": ["22:00", "06:00"]}, {"quiet_hours": None}),
    ("/notifications", "PATCH /api/preferences", {"snooze_s": 28800}, {"snooze_s": 1800}),
    ("/notifications", "PATCH /api/preferences", {"link": "https://gate.example"}, {"link": None}),
    ("/more", "PATCH /api/preferences", {"mode": "away"}, {"mode": "home"}),
    ("/schedules/1", "PUT /api/schedules/1", {"schedule": DIGEST | {"weekdays": [0]}}, {"schedule": DIGEST}),
    ("/rules/1", "PUT /api/rules/1", {"rule": {"labels": ["dog"]}}, {"rule": {"labels": ["cat"]}}),
    ("/engines", "POST /api/engines", ENGINE, ENGINE | {"model": "b"}),
    ("/engines", "PUT /api/engines/tasks/ask", {"engine": "near"}, {"engine": "local"}),
    ("/settings", "PATCH /api/settings", {"keep_days": "30"}, {"keep_days": "3"}),
    ("/users", "PATCH /api/users/2", {"role": "admin"}, {"role": "viewer"}),
    ("/users", "PATCH /api/users/2", {"password": "a newer one"}, {"password": "an older one"}),
]


def versions_on(client, address, api):
    tags = re.findall(r"<(?:form|button)\b[^>]*>", client.get(address).text)
    ours = [tag for tag in tags if f'data-api="{api}"' in tag or f'data-save="{api}"' in tag]
    return {version for tag in ours for version in re.findall(r'data-(?:stored-)?version="(\w+)"', tag)}


def test_each_form_is_refused_once_what_it_showed_has_changed(admin, viewer, camera):
    def send(api, body, version):
        return admin.request(*api.split(), json=body, headers={"If-Match": f'"{version}"'})

    for address, api, newer, stale in FORMS:
        address, api = address.format(key=camera.key), api.format(key=camera.key)
        before = versions_on(admin, address, api)
        assert admin.request(*api.split(), json=newer).is_success, "a script sends no version"
        after = versions_on(admin, address, api)
        assert before - after, (api, newer)
        for version in before - after:
            refused = send(api, stale, version)
            assert (refused.status_code, refused.json()) == (412, {"error": STALE_MESSAGE})
        assert versions_on(admin, address, api) == after
        assert send(api, newer, (after - before).pop()).is_success, (api, newer)
