"""Runs the programs that are measured, and tells about the machine."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

Command = Sequence[str | Path]

# Below this much free memory a child is stopped, before the kernel picks a process to kill.
RESERVE_KIB = 600 << 10


class Failure(Exception):
    """A measurement could not be made."""


class OutOfMemory(Failure):
    pass


def run(
    command: Command, environment: dict[str, str] | None = None, stdout: IO[str] | None = None
) -> int:
    """Runs `command` to its end, and gives its peak resident set in bytes."""
    inherited = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    shown = shlex.join(map(str, command))
    try:
        # Only the table goes to stdout.
        child = subprocess.Popen(
            command, env=inherited | (environment or {}), stdout=stdout or sys.stderr
        )
    except OSError as error:
        raise Failure(f"cannot start {command[0]}: {error.strerror}") from None
    # Unlike `wait`, `wait4` gives the usage of this one child.
    while (ended := os.wait4(child.pid, os.WNOHANG))[0] == 0:
        if int(system_info("meminfo", "MemAvailable").split()[0]) < RESERVE_KIB:
            child.kill()
            child.wait()
            raise OutOfMemory(f"the machine ran out of memory in `{shown}`")
        time.sleep(0.1)
    _, status, usage = ended
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode == -9:
        raise OutOfMemory(f"`{shown}` was killed, likely for its memory")
    if child.returncode != 0:
        raise Failure(f"`{shown}` ended with status {child.returncode}")
    return usage.ru_maxrss << 10


def note(text: str) -> None:
    print(f"== {text}", file=sys.stderr, flush=True)


def note_seconds(label: str, seconds: Sequence[float]) -> None:
    note(f"{label}: {', '.join(f'{each:.2f}' for each in seconds)} s")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_flags() -> set[str]:
    return set(system_info("cpuinfo", "flags").split())


def system_info(file: str, key: str) -> str:
    fields = (line.partition(":") for line in Path("/proc", file).read_text().splitlines())
    return next((value.strip() for name, _, value in fields if name.strip() == key), "unknown")
