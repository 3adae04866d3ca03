"""Records sixteen idle 1080p cameras and a busy one, and looks for gaps and for growth in memory."""

import argparse
import sys
import time
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median

import av

from benchmarks import scenes
from benchmarks.hardware import report
from benchmarks.harness import Installation, cpu_s, memory_mb, temporary_installation, wait_until
from camera.names import camera_key
from camera.recording.segments import segment_paths, start_of

SAMPLE_S = 5
MAX_STEP = 2.5
"""In frames. One frame follows another by 1, and the files' names are rounded."""
MAX_GROWTH = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="it records about 0.5 GB a minute")
    parser.add_argument("--cameras", type=int, default=16, help="how many idle cameras")
    options = parser.parse_args()
    rates = {f"idle{number}": scenes.FPS for number in range(options.cameras)}
    with temporary_installation() as site:
        urls = site.rtsp.publish_all(list(rates), scenes.empty_room())
        urls.append(site.rtsp.publish("busy", scenes.six_visitors()))
        rates["busy"] = scenes.SOURCE_FPS
        for name, url in zip(rates, urls, strict=True):
            site.add_camera(name, url)
        site.start()
        wait_until(site.is_watching, "every camera to be watched")
        start_s = time.time()
        sums_mb, cores = sample(site, options.minutes * 60)
        end_s = time.time()
        restarts = sum(child.restarts for child in site.children())
        on_keyframes = sum(camera.decoding == "keyframes" for camera in site.agent.camera_status())
        time.sleep(2)  # So that the recordings reach past the end.
        site.stop()
        steps = {name: longest_step_s(site, name, start_s, end_s) for name in rates}
        events = [event.camera for event in site.agent.events()]
        gaps = site.agent.gaps(
            start=datetime.fromtimestamp(start_s, UTC), end=datetime.fromtimestamp(end_s, UTC)
        )
    middle_mb, last_mb = later_thirds(sums_mb)
    growth = last_mb / middle_mb - 1
    num_broken = sum(steps[name] * rate > MAX_STEP for name, rate in rates.items())
    rows = {
        "cameras": f"{options.cameras} idle ({scenes.CAMERA}) and the six visitors",
        "run": f"{options.minutes:g} min on {cores:.2f} cores, with {restarts} restarts",
        "decoding": f"{on_keyframes} cameras on keyframes at the end",
        "recording": f"{num_broken} cameras with a gap; frames at most {max(steps.values()):.3f} s apart",
        "stored gaps": "; ".join(f"{g.camera} {g.reason} {g.end - g.start}" for g in gaps) or "none",
        "events": f"{len(events)}, of which {events.count('busy')} on the busy camera",
        "summed PSS": f"{middle_mb:.0f} MB in the middle third, {last_mb:.0f} in the last ({growth:+.1%}), "
        f"{max(sums_mb):.0f} at most",
    }
    met = not (num_broken or gaps or restarts) and growth <= MAX_GROWTH and set(events) == {"busy"}
    target = f"no gap or restart, events only on the busy camera, and growth of at most {MAX_GROWTH:.0%}"
    return report(rows, target, met=met)


def sample(site: Installation, seconds: float) -> tuple[list[float], float]:
    """Memory every few seconds, and the mean number of cores in use."""
    processes = list(site.processes().values())
    started, began_cpu_s, sums_mb = time.monotonic(), cpu_s(processes), []
    while time.monotonic() - started < seconds:
        time.sleep(SAMPLE_S)
        sums_mb.append(sum(map(memory_mb, processes)))
    return sums_mb, (cpu_s(processes) - began_cpu_s) / (time.monotonic() - started)


def later_thirds(sums_mb: list[float]) -> tuple[float, float]:
    """Returns the medians of the last two thirds. Models are still loading in the first third."""
    third = max(len(sums_mb) // 3, 1)
    return median(sums_mb[-2 * third : -third] or sums_mb), median(sums_mb[-third:])


def longest_step_s(site: Installation, camera: str, start_s: float, end_s: float) -> float:
    """The longest time with no recorded frame, within files and between them."""
    times_s = [start_s, end_s]
    for path in segment_paths(site.data, camera_key(camera)):
        with av.open(str(path)) as container:
            offsets_s = [float(p.pts * p.time_base) for p in container.demux(video=0) if p.size]
        first_s = start_of(path) - min(offsets_s, default=0)
        times_s += [first_s + offset_s for offset_s in offsets_s if start_s < first_s + offset_s < end_s]
    return max(later - earlier for earlier, later in pairwise(sorted(times_s)))


if __name__ == "__main__":
    sys.exit(main())
