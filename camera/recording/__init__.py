"""Records live cameras into segments, passes their packets on, and exports spans of time."""
