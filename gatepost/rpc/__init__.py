"""How a command gets its work done: by a running `serve` if there is one, or else in its own process.

To add a request, write its class in `messages.py` and its handler in `handlers.py`.
"""
