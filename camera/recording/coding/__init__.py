"""Turns whatever a camera sends into H.264 or H.265 with AAC, and puts that into MP4."""
