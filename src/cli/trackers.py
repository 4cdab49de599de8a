"""Copies a run's `metrics.jsonl` to a tracker as it grows. The argument is the tracker's name.

Standard input is a two-way socket to `trackers.rs`. It brings a line of JSON when the run begins
and another when it has ended.
"""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
import json
import os
import re
import sys
import threading
import time
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rollgraph_child import prepare

Row = dict[str, Any]

RECORD_VERSION = 1
ROWS_PER_BATCH = 100
POLL_SECONDS = 0.5
RETRY_SECONDS_MAX = 60


def main(name: str) -> None:
    channel = prepare()

    def tell(line: str) -> None:
        os.write(channel, f"{line}\n".encode())

    if importlib.util.find_spec(name) is None:
        return tell(f"{sys.executable} has no package `{name}`")
    tell("ready")
    messages = map(json.loads, os.fdopen(channel, "rb", closefd=False))
    start = next(messages)
    folder = Path(start["folder"]).absolute()
    mirror = Mirror(name, folder, TRACKERS[name](folder, start["settings"]))
    end: dict[str, bool] = {}
    waiter = threading.Thread(target=lambda: end.update(next(messages, {})), daemon=True)
    waiter.start()

    pause = POLL_SECONDS
    while True:
        is_last_try = not waiter.is_alive()
        try:
            while mirror.send_batch():
                if end:
                    tell("sending")
            if is_last_try:
                mirror.finish(end["has_succeeded"])
                return tell("done")
            pause = POLL_SECONDS
        except Exception as error:  # noqa: BLE001 - a client may raise anything
            if pause == POLL_SECONDS:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                # An address in the client's message may hold a password.
                cause = re.sub(r"://[^/\s]*@", "://", cause)
                # One write, or the run's own output could land before the line's end.
                sys.stderr.write(f"warning: cannot report to {name}: {cause}\n")
            if is_last_try:
                return tell("failed")
            pause = min(2 * pause, RETRY_SECONDS_MAX)
        waiter.join(pause)


@dataclass(frozen=True)
class Record:
    """`trackers/NAME.json` in the run folder: which of the tracker's runs has how much of the log."""

    id: str
    # The tracker surely has the log's first `sent` bytes, and may have its first `offered`.
    sent: int = 0
    offered: int = 0
    offered_sha256: str = hashlib.sha256().hexdigest()
    offered_ms: int = 0
    version: int = RECORD_VERSION


class Mirror:
    """Keeps one run of a tracker equal to the log. After an exception, a call can be repeated."""

    def __init__(self, name: str, folder: Path, tracker: Mlflow | Wandb) -> None:
        self.tracker = tracker
        self.log = folder / "metrics.jsonl"
        self.path = folder / "trackers" / f"{name}.json"
        self.record: Record | None = None
        self.position = 0
        self.digest = hashlib.sha256()

    def open(self) -> Record:
        """Goes on with the tracker's run if all that it has is still in the log. Trackers cannot
        forget steps, so after a resume has cut the log back, a new run replaces it."""
        earlier = Record(**json.loads(self.path.read_bytes())) if self.path.exists() else None
        if earlier:
            if earlier.version != RECORD_VERSION:
                raise ValueError(f"{self.path} is of another version of Rollgraph")
            with self.log.open("rb") as file:
                digest = hashlib.sha256(file.read(earlier.offered))
            is_known = earlier.sent == earlier.offered or not self.tracker.is_buffered
            is_kept = digest.hexdigest() == earlier.offered_sha256
            if is_known and is_kept and self.tracker.resume(earlier.id):
                self.position, self.digest = earlier.sent, digest
                self.record = earlier
                return earlier
        return self.save(Record(self.tracker.create(earlier.id if earlier else None)))

    def save(self, record: Record) -> Record:
        self.record = record
        self.path.parent.mkdir(exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(record)) + "\n")
        partial.replace(self.path)
        return record

    def send_batch(self) -> bool:
        """Sends the next rows of the log. Returns whether there were any."""
        # A run that fails in its first step leaves no folder, and nothing in the tracker.
        if not self.record and not (self.log.exists() and self.log.stat().st_size):
            return False
        record = self.record or self.open()
        with self.log.open("rb") as file:
            file.seek(self.position)
            if record.offered > self.position:
                lines = file.read(record.offered - self.position).splitlines(keepends=True)
            else:
                lines = [it for it in itertools.islice(file, ROWS_PER_BATCH) if it.endswith(b"\n")]
                if not lines:
                    return False
                self.digest.update(b"".join(lines))
                record = replace(
                    record,
                    offered=self.position + sum(map(len, lines)),
                    offered_sha256=self.digest.hexdigest(),
                    offered_ms=time.time_ns() // 10**6,
                )
        self.save(record)
        self.tracker.log([json.loads(line) for line in lines], record.offered_ms)
        self.position = record.offered
        if not self.tracker.is_buffered:
            self.save(replace(record, sent=record.offered))
        return True

    def finish(self, has_succeeded: bool) -> None:
        if self.record:
            status = self.log.with_name("status.json")
            was_stopped = status.exists() and json.loads(status.read_bytes())["state"] == "stopped"
            self.tracker.finish(
                "finished" if has_succeeded else "stopped" if was_stopped else "failed"
            )
            self.save(replace(self.record, sent=self.record.offered))


def numbers(row: Row) -> dict[str, float]:
    return {name: x for name, x in row.items() if name != "step" and isinstance(x, (int, float))}


class Mlflow:
    is_buffered = False
    # The most that the server takes in one request.
    METRICS_MAX = 1000
    PARAMS_MAX = 100
    PARAM_CHARS_MAX = 6000

    def __init__(self, folder: Path, settings: Row) -> None:
        self.name = folder.name
        self.settings = {self.key(k): str(v)[: self.PARAM_CHARS_MAX] for k, v in settings.items()}
        self.id = ""
        self.has_settings = False
        self.client: Any = None
        # The client would retry for minutes in silence, and `main` retries anyway.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")

    @staticmethod
    def key(name: str) -> str:
        """`name` in the characters that MLflow allows, and as a path that is normal."""
        parts = re.sub(r"[^\w\-./ :]", "_", name.replace("@", "_at_"))[:250].split("/")
        return "/".join(part if part.strip(".") else "_" for part in parts)

    def connect(self) -> None:
        from mlflow import MlflowClient

        self.client = self.client or MlflowClient()

    def exists(self, id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return bool(self.client.get_run(id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def resume(self, id: str) -> bool:
        self.connect()
        if not self.exists(id):
            return False
        self.client.update_run(id, status="RUNNING")
        self.id = id
        return True

    def create(self, replaced: str | None) -> str:
        self.connect()
        if replaced and self.exists(replaced):
            name = self.client.get_run(replaced).info.run_name.removesuffix(" (replaced)")
            self.client.update_run(replaced, status="KILLED", name=f"{name} (replaced)")
        if not replaced and (chosen := os.environ.get("MLFLOW_RUN_ID")):
            self.client.update_run(chosen, status="RUNNING")
            self.id = chosen
        else:
            tags = {"rollgraph.replaces": replaced} if replaced else {}
            run = self.client.create_run(self.experiment(), run_name=self.name, tags=tags)
            self.id = run.info.run_id
        sys.stderr.write(f"mlflow: run {self.id}\n")
        return self.id

    def experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        found = self.client.get_experiment_by_name(name or "rollgraph")
        return found.experiment_id if found else self.client.create_experiment(name or "rollgraph")

    def log_settings(self) -> None:
        """A param cannot change, so one that a resume has changed becomes a tag."""
        from mlflow.entities import Param

        known = self.client.get_run(self.id).data.params
        new = [Param(name, text) for name, text in self.settings.items() if name not in known]
        for start in range(0, len(new), self.PARAMS_MAX):
            self.client.log_batch(self.id, params=new[start : start + self.PARAMS_MAX])
        for name, text in self.settings.items():
            if known.get(name, text) != text:
                self.client.set_tag(self.id, f"resumed.{name}", text)
        self.has_settings = True

    def log(self, rows: list[Row], time_ms: int) -> None:
        """The server keeps a point once, if it comes twice with the same time."""
        from mlflow.entities import Metric

        if not self.has_settings:
            self.log_settings()
        points = [
            Metric(self.key(name), float(value), time_ms, row["step"])
            for row in rows
            for name, value in numbers(row).items()
        ]
        for start in range(0, len(points), self.METRICS_MAX):
            batch = points[start : start + self.METRICS_MAX]
            self.client.log_batch(self.id, metrics=batch, synchronous=True)

    def finish(self, state: str) -> None:
        self.client.set_terminated(self.id, "KILLED" if state == "stopped" else state.upper())


class Wandb:
    # Only after `finish` is it certain that the rows have arrived.
    is_buffered = True

    def __init__(self, folder: Path, settings: Row) -> None:
        self.folder = folder
        self.settings = settings
        self.run: Any = None

    def start(self, id: str, notes: str | None) -> None:
        import wandb

        self.run = wandb.init(
            id=id,
            resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
            project=os.environ.get("WANDB_PROJECT") or "rollgraph",
            name=os.environ.get("WANDB_NAME") or self.folder.name,
            dir=os.environ.get("WANDB_DIR") or self.folder,
            notes=notes,
            config=self.settings,
            allow_val_change=True,
            # This process is not the one that trains, so its output and its code are of no use.
            settings=wandb.Settings(console="off", save_code=False),
        )

    def resume(self, id: str) -> bool:
        self.start(id, None)
        return True

    def create(self, replaced: str | None) -> str:
        chosen = None if replaced else os.environ.get("WANDB_RUN_ID")
        self.start(chosen or uuid.uuid4().hex[:12], replaced and f"Replaces the run {replaced}")
        return str(self.run.id)

    def log(self, rows: list[Row], _time_ms: int) -> None:
        for row in rows:
            self.run.log(numbers(row), step=row["step"], commit=True)

    def finish(self, state: str) -> None:
        self.run.finish(exit_code=int(state == "failed"))


TRACKERS: dict[str, Any] = {"mlflow": Mlflow, "wandb": Wandb}

if __name__ == "__main__":
    main(*sys.argv[1:])
