"""The command line, and the wiring that joins every other package."""

import sys

if sys.platform == "darwin":  # Here, so that it holds in each of `serve`'s processes too.
    from gatepost.objc_warnings import hide_duplicate_class_warnings

    hide_duplicate_class_warnings()
