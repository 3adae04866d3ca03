"""Measures the CPU that an idle 1080p camera costs, summed over all of Gatepost's processes."""

import argparse
import sys
import time

import av

from benchmarks import scenes
from benchmarks.hardware import report
from benchmarks.harness import Installation, temporary_installation, wait_until

TARGET = 0.015
SETTLE_S = 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="how long each measurement lasts")
    parser.add_argument(
        "--cameras", type=int, default=8, help="how many run in keyframe mode, which is for many"
    )
    options = parser.parse_args()
    video, names = scenes.empty_room(), [f"idle{number}" for number in range(options.cameras)]
    with temporary_installation() as site:
        url = site.rtsp.publish(names[0], video)
        plain = plain_decode(url, options.seconds / 2, keyframes_only=False)
        floor = plain_decode(url, options.seconds / 2, keyframes_only=True)
        site.add_camera(names[0], url)
        full = measure(site, "all", options.seconds / 2, share=1)
        site.run("camera", "privacy", "add", names[0], "garden", "0.7,0", "1,0.4")
        site.run("camera", "set", names[0], "--mask-recording")
        masked = measure(site, "keyframes", options.seconds / 2, share=0)
        site.run("camera", "set", names[0], "--no-mask-recording")
        site.run("camera", "privacy", "remove", names[0], "garden")
        for name, url in zip(names[1:], site.rtsp.publish_all(names[1:], video), strict=True):
            site.add_camera(name, url)
        keyframes = measure(site, "keyframes", options.seconds, share=0)
        num_events = len(site.agent.events())
    keyframes = {name: cost / len(names) for name, cost in keyframes.items()}
    rows = {
        "camera": scenes.CAMERA,
        "unit": "CPU-seconds a second for each camera, with its share of the upkeep of serve",
        "plain PyAV": f"{plain:.4f}, to receive and decode every frame; {floor:.4f} for keyframes only",
        "every frame": _sum_of(full),
        "keyframes": f"{_sum_of(keyframes)}, with {len(names)} running",
        "masked recording": f"{masked['recorder']:.4f} in the recorder",
        "events": str(num_events),
    }
    met = sum(keyframes.values()) <= TARGET and not num_events
    return report(rows, f"at most {TARGET} in keyframe mode, and no event", met=met)


def plain_decode(url: str, seconds: float, *, keyframes_only: bool) -> float:
    with av.open(url, options={"rtsp_transport": "tcp"}) as container:
        packets = container.demux(video=0)
        for _ in range(2 * scenes.FPS):  # Past the frames that piled up while it connected.
            next(packets).decode()
        started, cpu_s = time.monotonic(), time.process_time()
        while time.monotonic() - started < seconds:
            packet = next(packets)
            if packet.is_keyframe or not keyframes_only:
                packet.decode()
        return (time.process_time() - cpu_s) / (time.monotonic() - started)


def measure(site: Installation, decoding: str, seconds: float, share: float) -> dict[str, float]:
    site.start(decode_share=share)
    wait_until(lambda: site.is_watching(decoding), f"decoding to be {decoding!r}")
    time.sleep(SETTLE_S)
    processes = site.processes()
    started, before = time.monotonic(), {name: sum(each.cpu_times()[:4]) for name, each in processes.items()}
    time.sleep(seconds)
    used = {name: sum(each.cpu_times()[:4]) - before[name] for name, each in processes.items()}
    elapsed_s = time.monotonic() - started
    if not site.is_watching(decoding):
        sys.exit(f"The measurement is void, since watching changed: {site.agent.camera_status()}")
    site.stop()
    return {name: cpu_s / elapsed_s for name, cpu_s in used.items()}


def _sum_of(costs: dict[str, float]) -> str:
    return f"{sum(costs.values()):.4f} ({', '.join(f'{name} {cost:.4f}' for name, cost in costs.items())})"


if __name__ == "__main__":
    sys.exit(main())
