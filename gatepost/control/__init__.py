"""The owner-only Unix socket over which commands reach a running `serve`."""
