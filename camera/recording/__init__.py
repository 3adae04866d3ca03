"""Records live cameras into segments, passes their packets on, and exports spans."""


# MERGED
# Recording live cameras into segments, passing their packets on, and joining segments into one video.


# MERGED
# Turns whatever a camera sends into H.264 or H.265 with AAC, and puts that into MP4.
