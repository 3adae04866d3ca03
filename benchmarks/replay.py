"""Plays labelled clips once each as live cameras, with the real models, and counts the messages."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from sqlmodel import select

from agent.db.alert_tables import MessageRow, RuleMatchRow
from agent.db.database import Database
from benchmarks.hardware import report
from benchmarks.harness import temporary_installation, wait_until
from gatepost.settings import load_settings
from tests.support.webhook_server import WebhookServer

LEAD_S, TAIL_S = 12, 45
"""The first frame is held while the camera connects, and the last while the model answers."""
EVERYONE, LYING = "tell me if there is a person or a vehicle", "tell me if someone is lying on the floor"
ROUNDS = (
    (
        EVERYONE,
        {
            "indoor-six-visitors-at-table.mp4": 6,
            "negative-hallway-lighting-change.mp4": 0,
            "negative-tree-in-wind.avi": 0,
        },
    ),
    (LYING, {"bedroom-fall-backwards.mp4": 1, "bedroom-squats-no-fall.mp4": 0}),
)


def main() -> int:
    if (folder := load_settings().footage) is None:
        sys.exit("Set GATEPOST_FOOTAGE to the folder of labelled clips")
    rows, met = {}, True
    for rule, expected in ROUNDS:
        titles = replay(rule, [folder / name for name in expected])
        for number, (name, count) in enumerate(expected.items()):
            ours = [title for title in titles if f"cam{number}: " in title]
            rows[name] = f"{len(ours)} of {count}: {', '.join(sorted(set(ours)))}"
            met &= len(ours) == count and not any("Unconfirmed" in title for title in ours)
    return report(rows, "just so many messages, and none unconfirmed", met=met)


def replay(rule: str, clips: list[Path]) -> list[str]:
    with (
        temporary_installation() as site,
        WebhookServer() as receiver,
        tempfile.TemporaryDirectory() as folder,
        ExitStack() as stack,
    ):
        films = [encode_scene(clip, Path(folder, f"{number}.mp4")) for number, clip in enumerate(clips)]
        for each in json.loads(site.run("rule", "list", "--json"))["rules"]:
            site.run("rule", "off", str(each["id"]))
        site.run("rule", "add", rule, "--yes")
        site.run("notify", "add", receiver.url, "--no-digests")
        site.start()
        site.run("choose", "Is the model loaded?")
        players = []
        for number, path in enumerate(films):
            url = site.rtsp.url(f"cam{number}")
            command = [
                "ffmpeg",
                "-v",
                "error",
                "-re",
                "-i",
                path,
                "-c",
                "copy",
                "-f",
                "rtsp",
                "-rtsp_transport",
                "tcp",
                url,
            ]
            players.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(players[-1].terminate)
            time.sleep(0.5)
            site.add_camera(f"cam{number}", url)
        wait_until(lambda: all(player.poll() is not None for player in players), "the clips to end", 900)
        with closing(Database(site.data, write=False)) as database:
            wait_until(lambda: is_settled(database), "the last verdicts and messages")
        return receiver.titles


def is_settled(database: Database) -> bool:
    """Someone in a clip's last frame keeps its event open, and its verdict pending, until the stream ends."""
    pending = (
        select(RuleMatchRow).where(RuleMatchRow.state == "checking"),
        select(MessageRow).where(MessageRow.state == "pending"),
    )
    with database.read() as session:
        return not any(session.exec(rows).first() for rows in pending)


def encode_scene(clip: Path, target: Path) -> Path:
    """Encodes a clip with sensor noise, without which a held frame would look like a frozen camera."""
    pad = f"tpad=start_duration={LEAD_S}:stop_duration={TAIL_S}:start_mode=clone:stop_mode=clone"
    options = (
        f"-an -vf fps=10,{pad},format=yuv420p,noise=c0s=3:c0f=t -c:v libx264 -preset superfast -crf 20 "
        "-bf 0 -g 20"
    )
    subprocess.run(["ffmpeg", "-v", "error", "-i", clip, *options.split(), target], check=True)
    return target


if __name__ == "__main__":
    sys.exit(main())
