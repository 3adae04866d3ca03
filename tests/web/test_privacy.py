"""What outlives a user or a camera, and what a viewer is not told."""

from camera.layout import Area, Layout
from tests.web.conftest import CAMERA, HEALTHY_STATUS, PASSWORD


def test_a_viewer_does_not_see_a_cameras_address_in_its_errors(admin, viewer, camera, monkeypatch):
    status = [HEALTHY_STATUS.model_copy(update={"name": CAMERA, "faults": ["no route to 10.1.2.3"]})]
    monkeypatch.setattr("agent.cameras.service.camera_status", lambda _: status)
    monkeypatch.setattr("agent.status.camera_status", lambda _: status)
    for path in ("/live", "/api/cameras"):
        assert ["10.1.2.3" in client.get(path).text for client in (admin, viewer)] == [True, False]


def test_demoting_an_admin_revokes_their_tokens_and_the_tokens_those_created(admin, log_in, new_client):
    def token_from(client):
        return new_client(client.post("/api/tokens", json={"name": "a", "role": "admin"}).json()["token"])

    demoted, removed = log_in("demoted"), log_in("removed")
    clients = [token_from(admin), first := token_from(demoted), token_from(first), token_from(removed)]
    ids = {user["name"]: user["id"] for user in admin.get("/api/users").json()["users"]}
    admin.put("/api/me/password", json={"current": PASSWORD, "password": "another one"})
    admin.patch(f"/api/users/{ids['demoted']}", json={"role": "viewer"})
    admin.delete(f"/api/users/{ids['removed']}")
    assert [client.get("/api/me").status_code for client in clients] == [200, 401, 401, 401]


def test_a_camera_that_is_removed_or_added_again_keeps_its_masks(admin, agent, camera, events):
    url, mask = f"/api/events/{events[0].id}/snapshot", Area(name="all", corners=((0, 0), (1, 0), (1, 1)))
    clear = admin.get(url).content
    agent.cameras.set_layout(camera.key, Layout(privacy=(mask,)))
    masked = admin.get(url).content
    admin.delete(f"/api/cameras/{camera.key}")
    assert admin.get(url).content == masked != clear
    admin.post("/api/cameras/pair", json={"name": CAMERA})
    assert admin.get(url).content == masked
    agent.cameras.set_layout(camera.key, Layout())
    admin.delete(f"/api/cameras/{camera.key}")
    assert admin.get(url).content == clear


def test_https_and_http_logins_use_separate_cookies(admin, anonymous):
    login, origin = (
        {"name": "owner", "password": PASSWORD},
        {"Origin": f"https://{anonymous.base_url.netloc.decode()}"},
    )
    secure, plain = (anonymous.post("/api/login", json=login, headers=each) for each in (origin, {}))
    assert "Secure" in secure.headers["set-cookie"]
    assert set(secure.cookies).isdisjoint(plain.cookies)
