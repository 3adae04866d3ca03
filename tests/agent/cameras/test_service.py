"""Adding and changing cameras, without ever revealing a stored password."""

from contextlib import closing

import pytest

from agent.cameras.service import CameraUpdate
from agent.errors import BadInput, NotFound
from camera.layout import Layout
from tests.agent.fakes import FakeSite
from tests.agent.live import LEFT_HALF
from tests.camera.sources.mocks import PASSWORD, http_camera, leaks

pytestmark = pytest.mark.only_on("sqlite")  # These are about files, not queries.


@pytest.fixture
def camera():
    with http_camera() as server:
        yield server


@pytest.fixture
def other_host():
    with http_camera() as server:
        yield server


@pytest.fixture
def porch(agent, camera):
    return agent.cameras.add("Porch", CameraUpdate(f"{camera.url}/basic/stream", "admin", PASSWORD))


def test_a_password_in_the_url_is_used_and_never_returned(agent, camera):
    added = agent.cameras.add("Porch", CameraUpdate(f"{camera.url}/query/stream?pwd={PASSWORD}"))
    assert (added.faults, added.has_password, agent.cameras.config(added.key).password) == (
        [],
        True,
        PASSWORD,
    )
    shown = [added, agent.cameras.change("porch", CameraUpdate(audio=True)), *agent.cameras.all()]
    assert not any(leaks(each.model_dump_json()) for each in shown)
    assert not leaks(repr(CameraUpdate(password=PASSWORD)))


def test_an_unreachable_camera_is_added_with_the_error(agent, camera):
    added = agent.cameras.add("Porch", CameraUpdate(f"{camera.url}/basic/stream", "admin", "not the one"))
    assert ["password" in fault for fault in added.faults] == [True]
    assert "not the one" not in added.model_dump_json()
    assert agent.cameras.change("Porch", CameraUpdate(password=PASSWORD)).faults == []


@pytest.mark.parametrize(
    ("name", "chosen", "cause"),
    [
        (" PORCH", CameraUpdate("webcam:0"), "already"),
        ("rtsp://admin:secret@127.0.0.1/", CameraUpdate("webcam:0"), "URL where"),
        ("Yard", CameraUpdate(), "neither a folder nor a URL"),
        ("Yard", CameraUpdate("file:///a.mp4"), "begins with"),
        ("Yard", CameraUpdate("phone:"), "neither a folder nor a URL"),
    ],
)
def test_a_bad_name_or_address_adds_nothing(agent, porch, name, chosen, cause):
    with pytest.raises(BadInput, match=cause):
        agent.cameras.add(name, chosen)
    assert [each.name for each in agent.cameras.all()] == ["Porch"]


def test_the_data_folder_is_not_watched_even_if_it_is_reached_by_a_link(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    with (
        FakeSite(tmp_path / "link" / "data").open() as agent,
        pytest.raises(BadInput, match="inside the data"),
    ):
        agent.cameras.add("Loop", CameraUpdate(str(tmp_path / "link" / "data" / "media")))


def test_a_change_on_the_same_host_keeps_the_password_and_the_layout(agent, porch, camera):
    agent.cameras.set_layout("porch", LEFT_HALF)
    changed = agent.cameras.change(porch.key, CameraUpdate(f"{camera.url}/digest/stream", record="events"))
    assert (changed.faults, changed.has_password, changed.layout) == ([], True, LEFT_HALF)
    assert (changed.url, changed.record) == (f"{camera.url}/digest/stream", "events")


@pytest.mark.parametrize("field", ["url", "substream"])
@pytest.mark.parametrize("path", ["basic/stream", "query/stream?pwd={password}"])
def test_a_stored_password_goes_to_no_other_host(agent, porch, other_host, field, path):
    before = agent.cameras.config("porch")
    with pytest.raises(BadInput, match="give the password again"):
        agent.cameras.change("porch", CameraUpdate(**{field: f"{other_host.url}/{path}"}))
    assert (other_host.logins, agent.cameras.config("porch")) == ([], before)


def test_a_camera_moves_with_its_password_typed_again_or_dropped(agent, porch, camera, other_host):
    assert (
        agent.cameras.change(
            "porch", CameraUpdate(f"{other_host.url}/basic/stream", password=PASSWORD)
        ).faults
        == []
    )
    moved = agent.cameras.change("porch", CameraUpdate(f"{camera.url}/basic/stream", password=""))
    assert (moved.has_password, len(moved.faults)) == (False, 1)


def test_a_folder_needs_no_password_and_cannot_carry_one_to_another_host(agent, porch, other_host, tmp_path):
    assert agent.cameras.change("porch", CameraUpdate(str(tmp_path / "inbox"))).kind == "folder"
    with pytest.raises(BadInput, match="give the password again"):
        agent.cameras.change("porch", CameraUpdate(f"{other_host.url}/basic/stream"))
    assert other_host.logins == []


def test_shapes_of_one_kind_need_distinct_names(agent, porch):
    [area] = LEFT_HALF.privacy
    with pytest.raises(BadInput, match="name of its own"):
        agent.cameras.set_layout("porch", Layout(zones=(area, area.model_copy(update={"name": "GARDEN"}))))
    assert agent.cameras.set_layout("porch", Layout(zones=(area,), privacy=(area,))).layout.zones == (area,)


def test_a_removed_camera_keeps_its_events(agent, porch, video):
    agent.analyze(video, camera="Porch", describe=False)
    agent.cameras.remove(porch.key)
    assert (agent.cameras.all(), len(agent.events(camera="Porch"))) == ([], 3)
    with pytest.raises(NotFound):
        agent.cameras.remove(porch.key)


def test_pairing_again_or_removing_the_camera_revokes_the_phone_token(agent):
    old, other, new = (agent.cameras.pair_phone(name).token for name in ("Shed", "Attic", " SHED"))
    assert (agent.tokens.authenticate(old), agent.tokens.authenticate(new).name) == (None, "Shed")
    assert [each.kind for each in agent.cameras.all()] == ["phone", "phone"]
    agent.cameras.remove("shed")
    assert (agent.tokens.authenticate(new), agent.tokens.authenticate(other).name) == (None, "Attic")


def test_a_phone_and_another_camera_cannot_become_each_other(agent, porch, camera):
    with pytest.raises(BadInput, match="already"):
        agent.cameras.pair_phone("porch")
    agent.cameras.pair_phone("Shed")
    with pytest.raises(BadInput, match="no address"):
        agent.cameras.change("Shed", CameraUpdate(f"{camera.url}/open/stream"))
    changed = agent.cameras.change("Shed", CameraUpdate(record="events"))
    assert (changed.kind, changed.record) == ("phone", "events")


def test_a_preview_gives_a_probe_and_frames_and_stores_nothing(agent, camera):
    with closing(agent.cameras.preview(CameraUpdate(f"{camera.url}/open/stream"), 60)) as preview:
        assert (next(preview).width, next(preview)[:2]) == (64, b"\xff\xd8")
    with pytest.raises(BadInput, match="password"):
        next(agent.cameras.preview(CameraUpdate(f"{camera.url}/basic/stream"), 60))
    assert agent.cameras.all() == []
