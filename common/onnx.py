"""Makes every ONNX Runtime session, with telemetry off."""

import os
from pathlib import Path
from typing import Any

from common.cpu import usable_cores

_LOG_ONLY_FATAL = 4


def open_session(model: Path, *, share_weights: bool = True, dynamic_shapes: bool = False) -> Any:
    """Loads a model to run on the CPU.

    With `share_weights`, weights are used where they lie in the file, so processes share their memory.
    Repacking them would be 5% faster. With `dynamic_shapes`, no memory plan is kept for each input size.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # In case something else imported it first.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL  # Errors arrive as exceptions.
    if (cores := usable_cores()) != os.cpu_count():
        options.intra_op_num_threads = cores  # By default it takes every core, allowed or not.
    # Threads that spin between runs take the cores from the decoder and the other models.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if share_weights:
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_mem_pattern = not dynamic_shapes
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
