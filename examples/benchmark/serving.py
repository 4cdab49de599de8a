"""Times `rollgraph serve` under a crowd of clients, beside batched generation and `llama-server`.

All three get the same token ids, the same threads and f32 weights, and decode greedily to a fixed
length. A figure is the median over rounds of the tokens generated a second, prefill included. Each
round has new prompts. llama.cpp gets the fastest of its attention and cache settings.
"""

import argparse
import contextlib
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import processes
from processes import Failure, note

REPOSITORY = Path(__file__).resolve().parents[2]
WORDS = "river stone cloud apple horse candle forest silver garden winter castle mirror"
GRAPH = """
description = "Batched generation alone"
[models]
actor = {{ role = "actor" }}
[nodes.data]
op = "prompts"
count = {clients}
shuffle = false
[nodes.generate]
op = "generate"
model = "actor"
prompts = "prompt"
temperature = 0
min_new_tokens = {tokens}
max_new_tokens = {tokens}
"""
# No request may go to a proxy.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Ids = list[int]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollgraph", default=REPOSITORY / "target/release/rollgraph")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--llama-server",
        default="llama-server",
        help="A CPU build. Build it from source, with its defaults: packaged ones may lack AVX",
    )
    parser.add_argument(
        "--gguf", required=True, help="The model in f32, as `model_files.py gguf` writes it"
    )
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=48, help="The length of each response")
    parser.add_argument("--rounds", type=int, default=3, help="Timed rounds, after one warm-up")
    return parser.parse_args()


def batched(options: argparse.Namespace, folder: Path) -> tuple[list[float], list[list[Any]]]:
    """The seconds of each round as one step of a `generate` node, and each round's rollouts."""
    rounds = options.rounds + 1
    generator = random.Random(0)
    rows = [
        " ".join(generator.choices(WORDS.split(), k=12)) for _ in range(rounds * options.clients)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": row}) + "\n" for row in rows))
    (folder / "graph.toml").write_text(GRAPH.format(**vars(options)))
    processes.run(
        [options.rollgraph, "run", folder / "graph.toml", "--model", options.model]
        + ["--data", folder / "rows.jsonl", "--steps", str(rounds), "--out", folder / "run"]
        + ["--precision", "f32", "--set", "save_every=0"]
    )
    metrics, rollouts = (
        [json.loads(line) for line in (folder / "run" / name).read_text().splitlines()]
        for name in ["metrics.jsonl", "rollouts.jsonl"]
    )
    by_step = [[line for line in rollouts if line["step"] == step["step"]] for step in metrics]
    return [step["time/generate"] for step in metrics], by_step


@contextlib.contextmanager
def serving(command: list[Any]) -> Iterator[str]:
    """Runs a server on a free port of loopback, and gives its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as own,
    ):
        try:
            deadline = time.monotonic() + 300
            while not is_healthy(f"http://127.0.0.1:{port}"):
                if own.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise Failure(f"{words[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            own.terminate()


def is_healthy(address: str) -> bool:
    try:
        with OPENER.open(f"{address}/health", timeout=5):
            return True
    except OSError:
        return False


def crowd(address: str, rollouts: list[Any], settings: dict[str, Any]) -> tuple[float, list[Ids]]:
    """The seconds until one client for each prompt has its response, and the ids that it was told."""

    def ask(rollout: Any) -> Ids:
        body = json.dumps({"prompt": rollout["prompt_ids"], "temperature": 0} | settings).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{address}/v1/completions", body, headers)
        with OPENER.open(request, timeout=600) as reply:
            chunks = [json.loads(line[line.index(b"{") :]) for line in reply if b"{" in line]
        if (tokens := chunks[-1]["usage"]["completion_tokens"]) != settings["max_tokens"]:
            raise Failure(f"{address} gave {tokens} tokens, not {settings['max_tokens']}")
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        return [token for choice in choices for token in choice.get("token_ids", [])]

    with ThreadPoolExecutor(len(rollouts)) as pool:
        started = time.perf_counter()
        responses = list(pool.map(ask, rollouts))
        return time.perf_counter() - started, responses


def served(options: argparse.Namespace, rounds: list[list[Any]], streams: bool) -> list[float]:
    """The seconds of each round. Every response must be that of batched generation."""
    settings = {
        "max_tokens": options.tokens,
        "min_tokens": options.tokens,
        "return_token_ids": True,
    }
    if streams:
        settings |= {"stream": True, "stream_options": {"include_usage": True}}
    seconds = []
    command = [options.rollgraph, "serve", "--model", options.model, "--precision", "f32"]
    with serving(command) as address:
        # The first prompt is asked alone, and then in crowds.
        for rollouts in [rounds[0][:1], *rounds]:
            taken, responses = crowd(address, rollouts, settings)
            if responses != [rollout["response_ids"] for rollout in rollouts]:
                raise Failure(
                    "a greedy response of `serve` differs from that of batched generation"
                )
            seconds.append(taken)
    return seconds[1:]


def llama_server(options: argparse.Namespace, rounds: list[list[Any]]) -> tuple[list[float], str]:
    """The seconds of each round under llama.cpp's fastest settings, and those settings."""
    longest = max(len(rollout["prompt_ids"]) for rollouts in rounds for rollout in rollouts)
    threads = processes.cores()
    command = [options.llama_server, "--model", options.gguf, "--offline", "--no-webui"]
    command += ["--threads", threads, "--threads-batch", threads, "--parallel", options.clients]
    command += ["--ctx-size", options.clients * (longest + options.tokens + 8), "--cache-ram", 0]

    def seconds(flags: str, rounds: list[list[Any]], tokens: int) -> list[float]:
        settings = {"max_tokens": tokens, "ignore_eos": True}
        with serving(command + flags.split()) as address:
            taken = [crowd(address, rollouts, settings)[0] for rollouts in rounds]
        processes.note_seconds(f"llama-server {flags}, {tokens} tokens", taken)
        return taken

    choices = itertools.product(["--kv-unified", "--no-kv-unified"], ["off", "on"], ["f16", "f32"])
    candidates = [f"{kv} -fa {flash} -ctk {kind} -ctv {kind}" for kv, flash, kind in choices]
    # The prompts' ends and a few tokens are enough to rank the settings.
    short = [{"prompt_ids": rollout["prompt_ids"][-12:]} for rollout in rounds[0]]
    best = min(candidates, key=lambda flags: seconds(flags, [short], options.tokens // 4))
    return seconds(best, rounds, options.tokens), best


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        own, rounds = batched(options, Path(folder))
    seconds = {"batched generation": own}
    for name, streams in [("serve", False), ("serve, streaming", True)]:
        note(name)
        seconds[name] = served(options, rounds, streams)
    peer, flags = llama_server(options, rounds)
    seconds[f"llama-server {flags}"] = peer
    tokens = options.clients * options.tokens
    rates = {name: tokens / statistics.median(taken[1:]) for name, taken in seconds.items()}
    batched_rate, *_, peer_rate = rates.values()
    print(
        "| System | Tokens a second | To batched generation | To llama-server |\n|---|---|---|---|"
    )
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rate / batched_rate:.2f} | {rate / peer_rate:.2f} |")
    print("Greedy responses are the same alone, in the crowd and in batched generation.")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
