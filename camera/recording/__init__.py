"""Recording live cameras into segments, passing their packets on, and joining segments into one video."""
