"""Checks that a request passes before it reaches its handler."""
