"""Times `gatepost analyze` on the six-visitors clip, descriptions included, against the clip's own length."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from benchmarks.scenes import six_visitors
from gatepost.models import ModelRegistry
from gatepost.ops.bench.results import describe_hardware
from gatepost.settings import load_settings
from vlm_engine.embeddings import Embedder
from vlm_engine.graphs.detr import detr_onnx


def main() -> int:
    clip = six_visitors()
    with ProcessPoolExecutor(1) as apart:  # A child's peak RSS starts from its parent's.
        apart.submit(prepare).result()

    report, wall_s, peak_rss_mb = time_analysis(clip)
    clip_s, events = report["recordings"][0]["seconds"], report["events"]
    num_described = sum(event["described_by"] == "model" for event in events)
    # Skipping the model would be an easy way to be quick.
    met = wall_s < clip_s and num_described > len(events) / 2
    print(f"hardware   {describe_hardware()}")
    print(f"clip       {clip.name}, {clip_s:.1f} s")
    print(f"events     {len(events)}, of which the model described {num_described}")
    print(f"wall time  {wall_s:.1f} s, {wall_s / clip_s:.2f} of the clip's length, loading included")
    print(f"peak RSS   {peak_rss_mb:.0f} MB")
    print(f"target     {'met' if met else 'MISSED'}: less than the clip's length, most events described")
    return 0 if met else 1


def prepare() -> None:
    """Downloads and conversions happen once on a machine, so they are not timed."""
    ModelRegistry(load_settings()).vlm.engine()
    detr_onnx()
    Embedder().embed_images([Image.new("RGB", (64, 64))])


def time_analysis(clip: Path) -> tuple[dict, float, float]:
    command = [sys.executable, "-m", "gatepost", "analyze", str(clip), "--json"]
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, env=os.environ | {"GATEPOST_DATA": data})
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - started
        if code := os.waitstatus_to_exitcode(status):
            sys.exit(f"gatepost analyze exited with {code}")
        output.seek(0)
        return json.load(output), wall_s, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    sys.exit(main())
