"""From a video file to stored events."""
