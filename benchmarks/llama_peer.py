"""Runs a llama.cpp that was built on this machine, as docs/developers/benchmarks.md describes."""

import base64
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from benchmarks.engine_worker import FRAME_TOKENS, PROMPT, PROMPT_TOKENS, STORY_TOKENS, Frame

FORMATS = {8: "Q8_0", 4: "Q4_0"}
ATTENTIONS = ("on", "off")
"""Flash attention is quicker on some CPUs and slower on others, so the peer gets the better of the two."""


@dataclass(frozen=True)
class Peer:
    folder: Path
    bits: int
    threads: int
    name: str = "model"

    def check(self) -> None:
        for path in (self._model, self._tower, self._program("llama-bench"), self._program("llama-server")):
            if not path.is_file():
                sys.exit(f"{path} is missing; see docs/developers/benchmarks.md")

    def text_speeds(self) -> tuple[float, float]:
        """pp256 and tg64, in tokens a second."""
        sizes = ("-p", str(PROMPT_TOKENS), "-n", str(STORY_TOKENS), "-r", "1", "-fa", ",".join(ATTENTIONS))
        rows = json.loads(subprocess.check_output([*self._command("llama-bench"), *sizes, "-o", "json"]))
        prefill, decode = (max(row["avg_ts"] for row in rows if row[key]) for key in ("n_prompt", "n_gen"))
        return prefill, decode

    def frame(self, image: bytes) -> Frame:
        frames = []
        for attention in ATTENTIONS:
            with self._server(attention) as client:
                _ask(client, image, 1)  # Warm-up.
                frames.append(_ask(client, image, FRAME_TOKENS))
        return min(frames, key=lambda frame: frame.total_s)

    @contextmanager
    def _server(self, attention: str) -> Iterator[httpx2.Client]:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        options = ("--mmproj", self._tower, "-fa", attention, "-c", "2048", "-np", "1", "--cache-ram", "0")
        command = [*self._command("llama-server"), *options, "--host", "127.0.0.1", "--port", str(port)]
        with (
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
        ):
            try:
                while not _is_ready(client):
                    if server.poll() is not None:
                        sys.exit(f"llama-server did not start: {' '.join(map(str, command))}")
                    time.sleep(0.1)
                yield client
            finally:
                server.terminate()

    def _command(self, program: str) -> list[str | Path]:
        return [self._program(program), "-m", self._model, "-t", str(self.threads)]

    def _program(self, name: str) -> Path:
        return self.folder / "build" / "bin" / name

    @property
    def _model(self) -> Path:
        return self.folder / f"{self.name}-{FORMATS[self.bits]}.gguf"

    @property
    def _tower(self) -> Path:
        return self.folder / f"mmproj-{FORMATS[self.bits]}.gguf"


def _is_ready(client: httpx2.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx2.TransportError:
        return False


def _ask(client: httpx2.Client, image: bytes, tokens: int) -> Frame:
    url = f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    settings = {"max_tokens": tokens, "temperature": 0, "cache_prompt": False, "ignore_eos": True}
    started = time.perf_counter()
    reply = client.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": content}], **settings}
    )
    total_s, answer = time.perf_counter() - started, reply.raise_for_status().json()
    return Frame(total_s, answer["timings"]["prompt_n"], answer["choices"][0]["message"]["content"].strip())
