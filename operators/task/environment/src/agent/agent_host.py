"""Plays the episodes of a user's agent, each in a process of its own.

This process imports the agent once, and forks a worker whenever no idle one is left. A worker plays
one episode at a time, so an agent that hangs or crashes takes no other episode with it.

Each message is a line of JSON. Rollgraph sends an episode's `id`, `row`, `base_url` and `api_key`,
or only its `id` to end it. The answer has the `id`, and a `result` or an `error`.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import inspect
import json
import math
import os
import random
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import rollgraph_child as child

Agent = Callable[[dict[str, Any], str, str], Any]
# A worker's forks can hold its socket open after it has died, so its process is checked this often.
POLL_SECONDS = 0.5


class Lines:
    """A socket that carries one JSON object a line."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.unread = bytearray()

    def send(self, message: dict[str, Any]) -> None:
        self.channel.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """The messages that one read completes, or None once the other side has gone."""
        try:
            data = self.channel.recv(1 << 16)
        except OSError:
            return None
        self.unread += data
        if b"\n" not in data:
            return [] if data else None
        *lines, self.unread = self.unread.split(b"\n")
        return [json.loads(line) for line in lines]


def find_agent(source: str, name: str) -> Agent:
    agent = getattr(child.load(source), name, None)
    form = f"def {name}(row, base_url, api_key)"
    if not callable(agent):
        raise child.Fault(
            f"it has no function `{name}`", f"write `{form}`, or name yours after `:`"
        )
    try:
        inspect.signature(agent).bind({}, "", "")
    except TypeError as error:
        raise child.Fault(f"`{name}` cannot be called: {error}", f"write `{form}`") from None
    except ValueError:
        pass  # A function that is written in C may have no signature.
    return agent


def preload_client() -> None:
    """Imports, once for all workers, the parts that `openai` loads at a client's first call."""
    if "openai" in sys.modules:
        with contextlib.suppress(Exception):
            client = sys.modules["openai"].OpenAI(base_url="http://127.0.0.1/v1", api_key="unused")
            _ = client.chat.completions, client.completions
            client.close()


def plain(value: Any) -> Any:
    """A number of any library's type as JSON can hold it, with None for no finite number."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) or not hasattr(value, "__float__"):
        return repr(value)[:200]
    return float(value) if math.isfinite(value) else None


def play(agent: Agent, loop: asyncio.AbstractEventLoop, episode: dict[str, Any]) -> dict[str, Any]:
    # A client that is given no address or key then uses these, and not a hosted service's.
    os.environ["OPENAI_BASE_URL"] = episode["base_url"]
    os.environ["OPENAI_API_KEY"] = episode["api_key"]
    try:
        result = agent(episode["row"], episode["base_url"], episode["api_key"])
        if inspect.isawaitable(result):
            result = loop.run_until_complete(result)
        if isinstance(result, dict):
            return {"result": {str(key): plain(value) for key, value in result.items()}}
        return {"result": plain(result)}
    except BaseException as error:  # noqa: BLE001 - the user's code may raise anything
        return {"error": f"{type(error).__name__}: {error}\n{child.frames(error)}".rstrip()}


def work(agent: Agent, link: Lines) -> None:
    """The life of a worker."""
    child.outlive_stop_signals()
    # Forks would otherwise all draw the same numbers. Python's own generator is seeded anew anyway.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(random.getrandbits(32))
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    while (episodes := link.receive()) is not None:
        for episode in episodes:
            answer = play(agent, loop, episode)
            if "error" in answer:
                answer["error"] = answer["error"].encode(errors="replace").decode()
            link.send(answer)


def with_descendants(pid: int) -> Iterator[int]:
    """`pid` and the processes that it has started, as far as the system lists them."""
    children = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            children += listing.read_text().split()
    yield pid
    for own in children:
        yield from with_descendants(int(own))


class Worker(Lines):
    pid = 0
    episode: int | None = None


class Pool:
    def __init__(self, agent: Agent, rollgraph: Lines) -> None:
        self.agent = agent
        self.rollgraph = rollgraph
        self.workers: list[Worker] = []
        self.selector = selectors.PollSelector()
        self.selector.register(rollgraph.channel, selectors.EVENT_READ, rollgraph)

    def run(self) -> None:
        checked = time.monotonic()
        while True:
            for key, _ in self.selector.select(POLL_SECONDS):
                if key.data is self.rollgraph:
                    if (orders := self.rollgraph.receive()) is None:
                        return
                    for order in orders:
                        self.obey(order)
                elif key.data in self.workers:
                    self.hear(key.data)
            if time.monotonic() - checked > POLL_SECONDS:
                checked = time.monotonic()
                for worker in list(self.workers):
                    ended, status = os.waitpid(worker.pid, os.WNOHANG)
                    if ended:
                        self.forget(worker, status)

    def obey(self, order: dict[str, Any]) -> None:
        if "row" not in order:
            for worker in [own for own in self.workers if own.episode == order["id"]]:
                self.kill(worker)
            return
        try:
            worker = next((own for own in self.workers if own.episode is None), None) or self.fork()
        except OSError as error:
            cause = f"cannot start a process for an episode: {error}; lower `max_replies`"
            self.rollgraph.send({"id": order["id"], "error": cause})
            return
        worker.episode = order["id"]
        try:
            worker.send(order)
        except OSError:
            self.kill(worker)

    def fork(self) -> Worker:
        ours, theirs = socket.socketpair()
        worker = Worker(ours)
        with theirs:
            worker.pid = os.fork()
            if worker.pid == 0:
                try:
                    for link in [self.rollgraph, worker, *self.workers]:
                        link.channel.close()
                    work(self.agent, Lines(theirs))
                finally:
                    os._exit(0)
        self.workers.append(worker)
        self.selector.register(ours, selectors.EVENT_READ, worker)
        return worker

    def hear(self, worker: Worker) -> None:
        if (answers := worker.receive()) is None:
            self.kill(worker)
        for answer in answers or []:
            self.rollgraph.send({"id": worker.episode, **answer})
            worker.episode = None

    def kill(self, worker: Worker) -> None:
        for pid in list(with_descendants(worker.pid)):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self.forget(worker, os.waitpid(worker.pid, 0)[1])

    def forget(self, worker: Worker, status: int) -> None:
        self.workers.remove(worker)
        self.selector.unregister(worker.channel)
        worker.channel.close()
        if worker.episode is not None:
            code = os.waitstatus_to_exitcode(status)
            how = f"signal {-code}" if code < 0 else f"exit status {code}"
            self.rollgraph.send({"id": worker.episode, "error": f"Python crashed, with {how}"})


def main() -> None:
    source, name, no_proxy = sys.argv[1:]
    rollgraph = Lines(socket.socket(fileno=child.prepare()))
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = no_proxy
    try:
        agent = find_agent(source, name or "run")
    except child.Fault as fault:
        hint = f"\nhint: {fault.hint}" if fault.hint else ""
        rollgraph.send({"id": 0, "error": f"{fault}{hint}"})
        return
    preload_client()
    # The collector would write to every object, and so copy the shared pages into each worker.
    gc.freeze()
    rollgraph.send({"id": 0})
    Pool(agent, rollgraph).run()


main()
