"""Text requests to `gatepost engine serve`, one at a time and four at once, through OpenAI's client."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import httpx2
import openai

from benchmarks.hardware import report
from benchmarks.harness import GATEPOST

TOKENS, MIN_GAIN = 128, 2.0
SUBJECTS = ("a lighthouse keeper", "a fox in a city", "a night train", "a lost parcel")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gatepost-batching-") as folder:
        os.environ["GATEPOST_DATA"] = folder
        token = subprocess.check_output([*GATEPOST, "token", "create", "benchmark"], text=True).strip()
        command = [*GATEPOST, "engine", "serve", "--port", "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                url = json.loads(server.stdout.readline() or sys.exit("It did not start"))["url"]
                http = httpx2.Client(trust_env=False)
                client = openai.OpenAI(base_url=url, api_key=token, http_client=http, max_retries=0)
                model = client.models.list().data[0].id
                speed(client, 4, 0)  # Warm-up.
                rounds = [(speed(client, 1, n), speed(client, 4, n)) for n in range(1, options.rounds + 1)]
            finally:
                server.terminate()
    one, four = (median(each) for each in zip(*rounds, strict=True))
    rows = {
        "model": model,
        "one": f"{one:.1f} tokens/s",
        "four": f"{four:.1f} tokens/s in all: {four / one:.2f}x",
        "rounds": ", ".join(f"{many / few:.2f}x" for few, many in rounds),
    }
    return report(
        rows, f"four give {MIN_GAIN:g} times the tokens a second of one", met=four >= MIN_GAIN * one
    )


def speed(client: openai.OpenAI, count: int, number: int) -> float:
    """Returns generated tokens a second, prefill included. No prompt comes from the cache."""
    prompts = [f"Story {number}.{count}: write a very long story about {each}." for each in SUBJECTS[:count]]
    started = time.perf_counter()
    with ThreadPoolExecutor(count) as threads:
        return sum(threads.map(partial(written, client), prompts)) / (time.perf_counter() - started)


def written(client: openai.OpenAI, prompt: str) -> int:
    messages = [{"role": "user", "content": prompt}]
    answer = client.chat.completions.create(
        model="default", messages=messages, max_tokens=TOKENS, temperature=0
    )
    if answer.usage.completion_tokens < TOKENS:
        sys.exit(f"The model ended after {answer.usage.completion_tokens} tokens, so the rounds would differ")
    return answer.usage.completion_tokens


if __name__ == "__main__":
    sys.exit(main())
