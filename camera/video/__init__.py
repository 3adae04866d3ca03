"""Reading video files, and cutting clips from them."""

from camera.errors import VideoError
from camera.video.clips import Clip, ClipCutter, cut_clip
from camera.video.file import VideoFile, find_videos
from camera.video.frame import Frame
from camera.video.start_time import StartHints, StartTime, find_start

__all__ = [
    "Clip",
    "ClipCutter",
    "Frame",
    "StartHints",
    "StartTime",
    "VideoError",
    "VideoFile",
    "cut_clip",
    "find_start",
    "find_videos",
]
