"""The camera registry keeps every change, never reveals a password, and leaves a damaged file alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from camera.config import CameraConfig, CameraRegistry
from camera.errors import CameraConfigError

PORCH = CameraConfig(name="Front Porch", url="rtsp://127.0.0.1/porch", user="admin", password="hunter2")


def test_a_reader_follows_changes_and_only_the_owner_can_read_them(tmp_path):
    data = tmp_path / "data"
    reader = CameraRegistry(data)
    assert reader.cameras() == []
    assert not data.exists()
    CameraRegistry(data).add(PORCH)
    assert reader.find("front  PORCH") == PORCH
    assert (data.stat().st_mode & 0o777, reader.path.stat().st_mode & 0o777) == (0o700, 0o600)
    CameraRegistry(data).put(PORCH.model_copy(update={"password": "hunter3"}))
    assert [camera.password for camera in reader.cameras()] == ["hunter3"]
    CameraRegistry(data).remove("front porch")
    assert reader.cameras() == []


def test_a_name_is_taken_once_and_an_unknown_one_is_refused(tmp_path):
    registry = CameraRegistry(tmp_path)
    registry.add(PORCH)
    with pytest.raises(CameraConfigError, match="already a camera named Front Porch"):
        registry.add(CameraConfig(name="FRONT PORCH", url="webcam:0"))
    with pytest.raises(CameraConfigError, match="no camera is named yard; there are: Front Porch"):
        registry.remove("yard")
    assert registry.cameras() == [PORCH]


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    cameras = [CameraConfig(name=f"camera {number}", url="webcam:0") for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda camera: CameraRegistry(tmp_path).add(camera), cameras))
    assert set(CameraRegistry(tmp_path).cameras()) == set(cameras)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: text.index("hunter2") + 7],
        lambda text: text.replace('"url"', '"uri"'),
        lambda text: text.replace('"version": 1', '"version": 2'),
    ],
)
def test_a_damaged_file_is_named_and_neither_quoted_nor_overwritten(tmp_path, damage):
    registry = CameraRegistry(tmp_path)
    registry.add(PORCH)
    damaged = damage(registry.path.read_text())
    registry.path.write_text(damaged)
    with pytest.raises(CameraConfigError, match=r"cameras\.json is damaged") as caught:
        registry.put(PORCH)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None
    assert registry.path.read_text() == damaged


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_notepad_is_read(tmp_path, encoding):
    registry = CameraRegistry(tmp_path)
    registry.add(camera := PORCH.model_copy(update={"name": "Entrée"}))
    registry.path.write_text(registry.path.read_text("utf-8"), encoding, newline="\r\n")
    assert CameraRegistry(tmp_path).cameras() == [camera]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (b'{"name": "b", "url": "x",}', "line 3, column 26: trailing comma"),
        (b'{"name": "b",\n"uri": "x"}', "line 4, cameras.1.uri: there is no such key"),
        (b'{"name": "b"}', "line 3, cameras.1.url: it is missing"),
        (b'{"url": "x",\n\n"name": " "}', "line 5, cameras.1.name: the camera's name is empty"),
        (b'{"name": "Entr\xe9e", "url": "x"}', "line 3: the text is not UTF-8"),
        (b'{"name": "A", "url": "x"}', "two cameras have the same name, a"),
    ],
)
def test_damage_is_reported_with_its_line_and_cause(tmp_path, second, cause):
    registry = CameraRegistry(tmp_path)
    registry.path.write_bytes(b'{"cameras": [\n{"name": "a", "url": "[{,"},\n%b\n]}' % second)
    with pytest.raises(CameraConfigError) as caught:
        registry.cameras()
    assert f"({cause})" in str(caught.value)
