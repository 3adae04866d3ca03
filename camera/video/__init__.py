"""Reading video files, and cutting clips from them."""

from camera.video.clips import Clip, ClipCutter, cut_clip
from camera.video.errors import VideoError
from camera.video.file import VideoFile
from camera.video.finding import find_videos
from camera.video.frame import Frame
from camera.video.start import Start, StartHints, find_start

__all__ = [
    "Clip",
    "ClipCutter",
    "Frame",
    "Start",
    "StartHints",
    "VideoError",
    "VideoFile",
    "cut_clip",
    "find_start",
    "find_videos",
]
