"""From video to activity: decoding, motion, detection and tracking."""
