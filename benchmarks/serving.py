"""Times `transformers serve` on "tpu" and on the CPU, with the `openai` client.

Both servers get the same options and the same requests, and the first starts with an empty cache.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil

from _torch_tpu_probe import count_tpu_devices

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By default, the CPU's server would take most of the host's memory for its cache and its masks.
OPTIONS = ["--continuous-batching", "--cb-num-blocks", "64", "--cb-max-batch-tokens", "512"]
TOPICS = ["the sea", "a lighthouse", "bread", "two old friends", "prime numbers", "winter in Oslo"]
STARTUP_SECONDS = 1200


def question(number):
    text = f"Write story number {number}, about {TOPICS[number % len(TOPICS)]}."
    return [{"role": "user", "content": text + " Make it long." * (number % 4)}]


class Server:
    """`transformers serve` on loopback, as a context. `folder` gets its log and its programs."""

    def __init__(self, folder, device, *options, model=MODEL, **variables):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self.folder, self.model = Path(folder), str(model)
        self.command = [sys.executable, "-m", "transformers.cli.transformers", "serve", self.model]
        self.command += ["--device", device, "--host", "127.0.0.1", "--port", str(self.port)]
        self.command += options
        self.variables = os.environ | {"TORCH_TPU_CACHE_DIR": str(self.folder / "cache")}
        if device == "tpu" and not count_tpu_devices():
            self.variables.setdefault("TORCH_TPU_PLUGIN", "cpu")
        self.variables |= variables

    def __enter__(self):
        start = time.perf_counter()
        with (self.folder / "log").open("w") as log:
            self.process = psutil.Popen(self.command, env=self.variables, stdout=log, stderr=log)
        try:
            while "Uvicorn running" not in self.log():
                if self.process.poll() is not None or time.perf_counter() - start > STARTUP_SECONDS:
                    raise RuntimeError(f"the server did not start:\n{self.log()}")
                time.sleep(0.1)
        except BaseException:
            self.__exit__()
            raise
        self.seconds_until_ready = time.perf_counter() - start
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.terminate()
        try:
            self.process.communicate(timeout=20)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def log(self):
        return (self.folder / "log").read_text()

    def engine(self):
        """Returns the process that holds the model."""
        return max(self.process.children(), key=lambda child: child.memory_info().rss)

    def processor_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in (self.process, self.engine()))

    def programs(self):
        """Returns how many programs have been compiled. Each is a file in the disk cache."""
        return sum(path.is_file() for path in (self.folder / "cache").rglob("*"))

    def client(self):
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0, timeout=600)


async def timed_answer(server, client, number, tokens):
    """Returns the seconds until the first token of an answer with exactly `tokens` tokens."""
    start, first = time.perf_counter(), None
    stream = await client.chat.completions.create(
        model=server.model,
        messages=question(number),
        max_tokens=tokens,
        temperature=0,
        stream=True,
        extra_body={"generation_config": json.dumps({"eos_token_id": -1})},
    )
    async for chunk in stream:
        if first is None and chunk.choices and chunk.choices[0].delta.content:
            first = time.perf_counter() - start
    return first


async def load(server, clients, rounds, tokens):
    """Each client asks `rounds` questions, one after another."""

    async def ask(client, first):
        numbers = range(first, clients * rounds, clients)
        return [await timed_answer(server, client, number, tokens) for number in numbers]

    async with server.client() as client:
        start, used = time.perf_counter(), server.processor_seconds()
        waits = await asyncio.gather(*(ask(client, first) for first in range(clients)))
        seconds, used = time.perf_counter() - start, server.processor_seconds() - used
    total = clients * rounds * tokens
    return {
        "first token, median s": statistics.median(wait for own in waits for wait in own),
        "tokens per s": total / seconds,
        "tokens per processor s": total / used,
    }


def measure(device, args):
    with tempfile.TemporaryDirectory() as folder:
        options = [*OPTIONS, "--dtype", args.dtype]
        with Server(folder, device, *options, model=args.model) as server:
            figures, programs = {"Ready, s": server.seconds_until_ready}, server.programs()
            figures["Ready, processor s"] = server.processor_seconds()
            # The first request also has the API's process compile the chat template.
            asyncio.run(load(server, 1, 1, 2))
            for clients, rounds, tokens in [(1, 3, 12), (args.clients, args.rounds, args.tokens)]:
                measured = asyncio.run(load(server, clients, rounds, tokens))
                figures |= {f"{clients} at once: {name}": x for name, x in measured.items()}
            figures["Programs compiled until ready"] = programs
            figures["Programs compiled afterwards"] = server.programs() - programs
        if device == "tpu":
            with Server(folder, device, *options, model=args.model) as server:
                figures["Ready again, with the disk cache, s"] = server.seconds_until_ready
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1, help="questions from each client")
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    args = parser.parse_args()
    ours, theirs = measure("tpu", args), measure("cpu", args)
    print('| | "tpu" | CPU | Ratio |\n|---|---|---|---|')
    for name, figure in ours.items():
        beside = f"{theirs[name]:.3g} | {figure / theirs[name]:.2f}" if theirs.get(name) else "|"
        print(f"| {name} | {figure:.3g} | {beside} |")


if __name__ == "__main__":
    main()
