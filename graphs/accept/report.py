"""What the parts found, the verdict that follows from it, and the report as text and as JSON."""

from __future__ import annotations

import enum
import json
import os
import platform
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accept.options import Options
from accept.parts import PARTS, Part

VERSION = 1
TEXT = "report.txt"
JSON = "report.json"
LOG = "log.txt"
FILES = (TEXT, JSON, LOG)
# The environment variables that change what is checked.
NOTED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROLLGRAPH_KERNELS",
    "ROLLGRAPH_ATTENTION_TILES",
    "ROLLGRAPH_CUDA_GRAPHS",
)


class Status(enum.Enum):
    WAITING = "waiting"
    RUNNING = "running"
    PASSED = "passed"
    # It ended well, and had nothing to check.
    DONE = "done"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    STOPPED = "stopped"
    # It does not apply, or it lacks a tool without which the verdict still holds.
    SKIPPED = "skipped"
    NOT_RUN = "not run"


SETTLED = (Status.PASSED, Status.DONE, Status.SKIPPED)


@dataclass
class Outcome:
    """One part's results so far."""

    part: Part
    status: Status = Status.WAITING
    reason: str = ""
    seconds: float | None = None
    limit_seconds: float | None = None
    # As the worker told them: see `Context`.
    records: list[dict[str, Any]] = field(default_factory=list)

    def read(self, results: Path) -> bool:
        """Whether the worker has told more. A line that it has not finished is left for later."""
        lines = results.read_bytes().split(b"\n")[len(self.records) : -1]
        self.records += [json.loads(line, parse_constant=lambda _: None) for line in lines]
        return bool(lines)

    def of_kind(self, kind: str) -> list[Any]:
        return [record[kind] for record in self.records if kind in record]

    @property
    def failures(self) -> list[str]:
        return [check["text"] for check in self.of_kind("check") if not check["passed"]]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A later row of the same name adds to the earlier."""
        by_name: dict[str, dict[str, Any]] = {}
        for row in self.of_kind("row"):
            by_name.setdefault(row["name"], {}).update(row)
        return list(by_name.values())

    def exited(self, exit_status: int) -> None:
        # A worker's last record says how it ended, so one that has none has crashed.
        for ending in self.of_kind("ending"):
            self.end(Status(ending["status"]), ending["reason"])
            return
        self.end(Status.FAILED, f"its process ended with status {exit_status}: see {LOG}")

    def end(self, status: Status, reason: str) -> None:
        if self.failures:
            status = Status.FAILED
            reason = "\n".join(filter(None, [*self.failures, reason]))
        elif status == Status.DONE and self.of_kind("check"):
            status = Status.PASSED
        if status == Status.FAILED and self.part.is_extra:
            status = Status.SKIPPED
            reason = f"the tool did not work here: {reason}"
        self.status = status
        self.reason = reason

    def as_json(self) -> dict[str, Any]:
        return {
            "status": self.status.value,
            "reason": self.reason,
            "seconds": self.seconds,
            "limit_seconds": self.limit_seconds,
            "notes": self.of_kind("note"),
            "checks": self.of_kind("check"),
            "goals": self.of_kind("goal"),
            "rows": self.rows,
            "data": self.of_kind("data"),
        }

    def details(self) -> str:
        checks = [
            ["ok" if own["passed"] else "FAILED", own["text"]] for own in self.of_kind("check")
        ]
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        rows = [[cell(row.get(name)) for name in columns] for row in self.rows]
        blocks = ["\n".join(self.of_kind("note")), table(checks), rows and table([columns, *rows])]
        return "\n\n".join(block.rstrip() for block in blocks if block)


@dataclass(frozen=True)
class Verdict:
    word: str
    exit_status: int
    reason: str


class Report:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.outcomes = {part.name: Outcome(part) for part in PARTS}
        self.started = time.monotonic()
        self.date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.text_path = Path(options.out, TEXT)

    @property
    def facts(self) -> dict[str, Any]:
        facts = {"system": platform.platform(), "Python": platform.python_version()}
        facts |= {name: os.environ[name] for name in NOTED_VARIABLES if name in os.environ}
        for outcome in self.outcomes.values():
            for fact in outcome.of_kind("facts"):
                facts.update(fact)
        return facts

    @property
    def used_a_card(self) -> bool:
        device = self.facts.get("device 0")
        return self.options.on_gpu and device is not None and "stand-in" not in device.lower()

    def verdict(self) -> Verdict:
        counted = {name: own for name, own in self.outcomes.items() if not own.part.is_extra}
        if failed := [
            n for n, own in counted.items() if own.status == Status.FAILED or own.failures
        ]:
            return Verdict("failed", 1, f"These parts failed: {', '.join(failed)}.")
        if unsettled := [name for name, own in counted.items() if own.status not in SETTLED]:
            reason = f"Nothing failed, but these parts did not finish: {', '.join(unsettled)}."
            return Verdict("incomplete", 3, reason)
        ran = (Status.PASSED, Status.DONE)
        absent = [name for name, own in self.outcomes.items() if own.status not in ran]
        reason = "Every check that ran has passed."
        reason += f" These parts have no result: {', '.join(absent)}." if absent else ""
        return Verdict("rehearsed" if self.options.rehearsal else "passed", 0, reason)

    def summary(self) -> str:
        verdict = self.verdict()
        lines = [f"Verdict on {self.options.devices}: {verdict.word.upper()}. {verdict.reason}"]
        if self.options.rehearsal:
            lines.append("This was a rehearsal with tiny shapes: its times mean nothing.")
        if not self.used_a_card:
            lines.append("No card was used.")
        elif self.options.rehearsal:
            lines.append("A rehearsal accepts no card.")
        rows = [["part", "status", "seconds", "why"]]
        for name, own in self.outcomes.items():
            seconds = "" if own.seconds is None else f"{own.seconds:.1f}"
            rows.append([name, own.status.value, seconds, own.reason])
        goals = [
            [
                goal["text"],
                cell(goal["measured"]),
                goal["limit"],
                "met" if goal["met"] else "MISSED",
            ]
            for own in self.outcomes.values()
            for goal in own.of_kind("goal")
        ]
        heading = ["goal on an H100", "measured", "wanted", ""]
        tables = [table(rows), *([table([heading, *goals])] if goals else [])]
        return printable("\n".join([*lines, "", *tables]))

    def write(self) -> None:
        verdict = self.verdict()
        seconds = time.monotonic() - self.started
        whole = {
            "version": VERSION,
            "verdict": verdict.word,
            "reason": verdict.reason,
            "rehearsal": self.options.rehearsal,
            "used_a_card": self.used_a_card,
            "devices": self.options.devices,
            "started": self.date,
            "seconds": seconds,
            "machine": self.facts,
            "parts": {name: outcome.as_json() for name, outcome in self.outcomes.items()},
        }
        replace(Path(self.options.out, JSON), json.dumps(whole, indent=1) + "\n")
        facts = {"started": self.date, "seconds": round(seconds)} | self.facts
        known = [[name, cell(value)] for name, value in facts.items() if value is not None]
        sections = [self.summary(), f"== machine\n\n{table(known)}"]
        for name, outcome in self.outcomes.items():
            if details := outcome.details():
                sections.append(f"== {name}: {outcome.status.value}\n\n{details}\n")
        replace(self.text_path, printable("\n".join(sections)))


def replace(path: Path, text: str) -> None:
    """A reader finds the old file or the new, and never half of one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return "" if value is None else str(value)


def table(rows: list[list[str]]) -> str:
    """Aligned columns. The last may have several lines."""
    widths = [max(map(len, column)) for column in zip(*rows)][:-1]
    text = ""
    for *cells, last in rows:
        start = "".join(own.ljust(width + 2) for own, width in zip(cells, widths))
        text += (start + last.replace("\n", "\n" + " " * len(start))).rstrip() + "\n"
    return text


def printable(text: str) -> str:
    """Other programs' messages are quoted, and a terminal must not obey what is in them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
