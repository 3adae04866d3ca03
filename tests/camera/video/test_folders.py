import pytest

from camera.video import VideoError, find_videos


def test_finds_likely_videos_in_order(tmp_path):
    videos = ["a/2/clip.DAV", "a/no_suffix", "b.mp4", "c.vendor"]
    others = [
        "b.jpg",
        "b.JSON",
        "b.gt.txt",
        "._b.mp4",
        ".Trashes/d.mp4",
        "@eaDir/b.mp4",
        "e.mp4.part",
        "README",
    ]
    for name in others + videos[::-1]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_videos(tmp_path) == [tmp_path / name for name in videos]


def test_a_missing_folder_is_not_taken_for_an_empty_one(tmp_path):
    with pytest.raises(VideoError, match="gone: the folder cannot be read"):
        find_videos(tmp_path / "gone")
