"""Loads a graph into onnxruntime."""

import os
import sys
from pathlib import Path
from typing import Any


def open_session(graph: Path) -> Any:
    """Weights are used where they lie in the file, so processes share them. Repacking would gain 5%."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # In case something else imported it first.
    options = onnxruntime.SessionOptions()
    if sys.platform == "linux" and (cores := len(os.sched_getaffinity(0))) != os.cpu_count():
        options.intra_op_num_threads = cores  # Left to itself it takes every core, allowed or not.
    # Threads that spin between runs take the cores from the detector and the language model.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
