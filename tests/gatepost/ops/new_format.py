"""Stores a sample data folder in the current format, made from drawn video with fake models.

Run it once for each new migration. It needs mediamtx and ffmpeg. Never change a sample that was released.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from agent.db import backend
from tests.gatepost.ops.sample_data import gatepost, populate, read_views
from tests.gatepost.server.conftest import film_passer_by
from tests.gatepost.server.waiting import until
from tests.support.rtsp_server import RtspServer


def main():
    target = Path(__file__).with_name("formats") / backend.known_revisions()[-1]
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        scratch, data = Path(name), Path(name) / "data"
        os.environ |= {"GATEPOST_DATA": str(data), "GATEPOST_TIMEZONE": "America/Chicago"}
        token = populate(scratch)
        watch_a_camera(scratch)
        gatepost("backup", target / "backup.zip")
        (target / "shown.json").write_text(
            json.dumps({"token": token, "shown": read_views()}, indent=1) + "\n"
        )
        with zipfile.ZipFile(target / "data.zip", "w", zipfile.ZIP_DEFLATED) as folder:
            for file in sorted(data.rglob("*")):
                if file.is_file() and file.parent.name != "logs":
                    folder.write(file, file.relative_to(data))


def watch_a_camera(scratch):
    with RtspServer(scratch / "rtsp") as rtsp:
        gatepost("camera", "add", "yard", rtsp.publish("yard", film_passer_by(scratch / "yard.mp4", crf=34)))
        gatepost("camera", "zone", "add", "yard", "path", "0.2,0.4", "0.8,0.4", "0.8,1", "0.2,1")
        command = [sys.executable, "-m", "tests.gatepost.fakes", "serve", "--port", "0"]
        with subprocess.Popen(command) as serve:
            try:
                until(lambda: "model" in str(gatepost("events", "--camera", "yard")), seconds=180)
            finally:
                serve.terminate()
    gatepost("reindex")


if __name__ == "__main__":
    main()
