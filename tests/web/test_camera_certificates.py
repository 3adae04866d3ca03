"""Accepting a camera's changed certificate from the dashboard."""

from camera.sources.certificates import PinStore

OLD, NEW, NEWER = (":".join([byte] * 32) for byte in ("AA", "BB", "CC"))


def test_only_an_admin_accepts_and_only_the_certificate_that_was_shown(admin, viewer, camera, tmp_path):
    pins, api = PinStore(tmp_path / "data"), f"/api/cameras/{camera.key}"
    pins.observe("127.0.0.1", 322, OLD, lambda: False)
    assert "Accept the new certificate" not in admin.get(f"/cameras/{camera.key}").text
    pins.observe("127.0.0.1", 322, NEW, lambda: False)
    page = admin.get(f"/cameras/{camera.key}").text
    assert all(text in page for text in (OLD, NEW, "Accept the new certificate"))
    assert viewer.post(f"{api}/trust", json={"fingerprint": NEW}).status_code == 403
    pins.observe("127.0.0.1", 322, NEWER, lambda: False)
    assert admin.post(f"{api}/trust", json={"fingerprint": NEW}).status_code == 400
    assert admin.post(f"{api}/trust", json={"fingerprint": NEWER}).status_code == 200
    assert admin.get(f"{api}/certificates").json() == {
        "certificates": [{"address": "127.0.0.1:322", "fingerprint": NEWER, "new_fingerprint": None}]
    }
