"""Times `--help`, for the program and for each command."""

import subprocess
import sys
import time
from statistics import median

import typer

from benchmarks.hardware import report
from benchmarks.harness import GATEPOST
from gatepost.cli.app import app

MAX_S, ROUNDS = 0.5, 3


def main() -> int:
    commands = [[], *([name] for name in typer.main.get_command(app).commands)]
    times_s = {" ".join(["gatepost", *each]): median(timed(each) for _ in range(ROUNDS)) for each in commands}
    slowest = max(times_s, key=times_s.get)
    rows = {"gatepost": f"{times_s['gatepost']:.2f} s", "slowest": f"{times_s[slowest]:.2f} s: {slowest}"}
    return report(rows, f"each in {MAX_S} s", met=times_s[slowest] < MAX_S)


def timed(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([*GATEPOST, *command, "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    sys.exit(main())
