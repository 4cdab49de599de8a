"""Runs one part, and gives it the means to start programs and to tell what it finds."""

import importlib
import importlib.util
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from accept.options import Options
from accept.parts import BY_NAME
from accept.report import JSON, LOG, Status, cell
from accept.sizes import Model

ERROR_LINES_MAX = 8
# With this, each buffer is an allocation of its own, whose bounds NVIDIA's tools can see.
NO_CACHING = {"ROLLGRAPH_CUDA_NO_CACHING": "1"}


class Failed(Exception):
    status = Status.FAILED


class Skipped(Exception):
    """The part does not apply here, or lacks a tool without which the verdict still holds."""

    status = Status.SKIPPED


class NotRun(Exception):
    """The part lacks something, and without the part there is no verdict."""

    status = Status.NOT_RUN


def results_path(options: Options, part: str) -> Path:
    return Path(options.scratch, f"{part}.jsonl")


def work(options: Options, name: str) -> None:
    # Stdin closes when the supervisor dies. A thread could be starved by a call that is stuck.
    subprocess.Popen(["/bin/sh", "-c", "read -r line; kill -s KILL 0"])
    context = Context(options, name)
    module, function = BY_NAME[name].function.split(".")
    status = Status.DONE
    reason = ""
    try:
        getattr(importlib.import_module(f"accept.{module}"), function)(context)
    except (Failed, Skipped, NotRun) as ending:
        status = ending.status
        reason = str(ending)
    except Exception as error:  # noqa: BLE001 (whatever it is, the report must name it)
        traceback.print_exc()
        lines = f"{type(error).__name__}: {error}".splitlines()[:ERROR_LINES_MAX]
        status = Status.FAILED
        reason = "\n".join(lines)
    context.tell(ending={"status": status.value, "reason": reason})
    # PyTorch's own shutdown takes seconds, and after a fault on the GPU it may never end.
    os._exit(0)


class Context:
    def __init__(self, options: Options, part: str) -> None:
        self.options = options
        self.sizes = options.sizes
        self.scratch = Path(options.scratch)
        self.results = results_path(options, part)
        self.log = Path(options.out, LOG)
        self.earlier = json.loads(Path(options.out, JSON).read_bytes())

    def tell(self, **record: Any) -> None:
        with self.results.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def check(self, passed: bool, text: str) -> None:
        self.tell(check={"passed": bool(passed), "text": text})

    def goal(
        self, text: str, measured: float, at_least: float | None = None, at_most: float = math.inf
    ) -> None:
        """A figure that is wanted of an H100. Missing it does not change the verdict."""
        limit = f"at most {cell(at_most)}" if at_least is None else f"at least {cell(at_least)}"
        met = (at_least or 0) <= measured <= at_most
        self.tell(goal={"text": text, "measured": measured, "limit": limit, "met": met})

    def note(self, text: str) -> None:
        self.tell(note=text)

    def row(self, name: str, **columns: Any) -> None:
        """A row of the part's table, or more columns for one that is there."""
        self.tell(row={"name": name, **columns})

    def earlier_rows(self, part: str) -> dict[str, dict[str, Any]]:
        return {row["name"]: row for row in self.earlier["parts"][part]["rows"]}

    def shortage(self, gigabytes: int) -> str:
        """Why the GPU cannot hold that much, if it cannot."""
        free = self.earlier["machine"].get("free bytes")
        if free is None or free >= gigabytes * 1e9:
            return ""
        return f"it needs {gigabytes} GB on the GPU, and {free / 1e9:.1f} GB is free"

    def timed_models(self) -> list[Model]:
        """Those that the GPU can hold, or else the smallest."""
        *larger, smallest = self.sizes.timed_models
        for model in larger:
            if shortage := self.shortage(model.gigabytes_min):
                self.note(f"The {model.name} model was skipped: {shortage}.")
        return [*(own for own in larger if not self.shortage(own.gigabytes_min)), smallest]

    def model_folder(self, model: Model) -> Path:
        if shortage := self.shortage(model.gigabytes_min):
            raise NotRun(shortage)
        folder = self.scratch / model.name
        if not folder.exists():
            raise NotRun(f"`models` did not write the {model.name} model")
        return folder

    def start(self, command: Sequence[Any], variables: dict[str, str], **streams: Any) -> "Program":
        words = [str(word) for word in command]
        print(f"$ {shlex.join(words)}")
        log_start = self.log.stat().st_size
        environment = self.options.rollgraph_environment() | variables
        child = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, **streams)
        return Program(child, Path(words[0]).name, self.log, log_start)

    def doctor(
        self, flags: list[str], devices: str = "", tool: Sequence[Any] = ()
    ) -> Iterator[dict[str, Any]]:
        """What `rollgraph doctor` finds, as it finds it. `tool` is a command to run it under."""
        devices = devices or self.options.first_device
        command = [*tool, self.options.binary, "doctor", "--json", f"--devices={devices}", *flags]
        program = self.start(command, NO_CACHING if tool else {}, stdout=subprocess.PIPE)
        assert program.child.stdout
        for line in program.child.stdout:
            sys.stdout.buffer.write(line)
            # NCCL prints its own messages here.
            if line.startswith(b"{"):
                yield json.loads(line)
        program.wait()

    def cuda_tool(self, name: str) -> str:
        if not self.options.on_gpu:
            raise Skipped("it is for GPUs")
        toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        found = shutil.which(name) or shutil.which(name, path=f"{toolkit}/bin")
        if not found:
            raise Skipped(f"`{name}` is neither on the PATH nor in {toolkit}/bin")
        return found

    def torch_obstacle(self) -> str:
        """Why PyTorch cannot compute on the device that is meant for it, if it cannot."""
        if lacking := missing("torch"):
            return lacking
        torch = importlib.import_module("torch")
        if torch.__version__ < "2.6":
            return f"PyTorch is {torch.__version__}, and 2.6 or later is needed"
        if self.options.torch_device == "cuda" and not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} sees no GPU: install a CUDA build of it"
        return ""


def missing(*packages: str) -> str:
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"{sys.executable} lacks a package: `pip install {' '.join(absent)}`" if absent else ""


class Program:
    """A child whose stderr goes straight to the log, where it outlives a time limit."""

    def __init__(
        self, child: subprocess.Popen[bytes], name: str, log: Path, log_start: int
    ) -> None:
        self.child = child
        self.name = name
        self.log = log
        self.log_start = log_start

    def wait(self) -> None:
        status = self.child.wait()
        if status == 0:
            return
        printed = self.log.read_bytes()[self.log_start :].decode(errors="replace").splitlines()
        lines = [line for line in printed if line.strip() and not line.startswith("{")]
        errors = (at for at, line in enumerate(lines) if line.startswith("error:"))
        first = next(errors, max(0, len(lines) - ERROR_LINES_MAX))
        how = f"status {status}" if status > 0 else signal.strsignal(-status)
        raise Failed("\n".join([f"{self.name} ended with {how}", *lines[first:][:ERROR_LINES_MAX]]))
