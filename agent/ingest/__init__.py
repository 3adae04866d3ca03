"""Turns video into stored events: from live cameras, files, watched folders and uploads."""


# MERGED
# From a video file to stored events.


# MERGED
# Takes in what live cameras and watched folders yield, for as long as `serve` runs.
