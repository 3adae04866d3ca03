"""Accepting a camera's changed certificate from the command line."""

import json

from tests.camera.sources.mocks import PASSWORD, Certificate, encrypt, http_camera


def test_a_changed_certificate_is_refused_until_trust_accepts_it(run, data, tmp_path, program):
    program("openssl")
    old, new = (Certificate(tmp_path / name) for name in ("old.pem", "new.pem"))
    with http_camera() as server:
        url = f"https://127.0.0.1:{encrypt(server, old).server_port}/basic/stream"
        assert run("camera", "add", "Gate", url, "--user", "admin", "--password", PASSWORD).status == 0
        assert "has not changed" in run("camera", "trust", "Gate").out
        server.certificates, server.logins = [new], []
        refused = run("camera", "test", "Gate")
        assert (refused.status, "gatepost camera trust Gate" in refused.err) == (1, True)
        assert "has changed" in run("camera", "set", "Gate", "--password", PASSWORD).err
        asked = run("camera", "trust", "Gate")
        assert asked.status == 2
        assert f"Trusted: {old.fingerprint}" in asked.out and f"New:     {new.fingerprint}" in asked.out
        assert run("camera", "trust", "Gate", "--fingerprint", "AB" * 32).status == 2
        assert (run("camera", "test", "Gate").status, server.logins) == (1, [])
        [shown] = json.loads(run("camera", "trust", "Gate", "--yes", "--json").out)["certificates"]
        assert (shown["fingerprint"], shown["new_fingerprint"]) == (new.fingerprint, None)
        assert run("camera", "test", "Gate").status == 0
