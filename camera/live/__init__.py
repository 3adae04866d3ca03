"""Cameras that are on now: reaching them, recording them and watching them. Times are Unix seconds."""
