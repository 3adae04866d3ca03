"""Timed runs of the real product. Each exits non-zero when it misses its target."""

import os

# Their made-up events must never reach the owner's own database or workers.
for _name in ("GATEPOST_DATABASE_URL", "GATEPOST_BROKER_URL"):
    os.environ.pop(_name, None)
