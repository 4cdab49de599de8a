"""Rehearses `rollgraph accept` on the stand-ins for NVIDIA's libraries, and makes its parts fail.

python tests/accept/rehearsal.py BINARY [unittest's arguments]

It needs torch, transformers and trl.
"""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

REPOSITORY = Path(__file__).resolve().parents[2]
sys.path.append(str(REPOSITORY / "graphs"))

from accept import reference, weights
from accept.qwen import Qwen

BINARY = Path(sys.argv.pop(1)).resolve()
QWEN = REPOSITORY / "tests/fixtures/models/qwen2"
PATIENCE = 600
SCRATCH = tempfile.TemporaryDirectory()
STAND_INS = Path(SCRATCH.name, "stand-ins")

# A PyTorch that never loads, with a child that has left its process group and ignores SIGTERM.
STUCK_TORCH = """
import os, pathlib, subprocess, time
child = subprocess.Popen(["sh", "-c", "trap '' TERM; read -r line"], process_group=0)
pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}\\n")
time.sleep(3600)
"""

# Prints one check as `doctor` would, and logs the text that the test has left for its tool.
SANITIZER = """#!/bin/sh
cp "$0.${1#--tool=}" "${2#--log-file=}"
echo '{"kind": "check", "name": "sums", "passed": true}'
"""

NCU = """#!/bin/sh
for word; do case $word in --log-file=*) log=${word#*=};; esac; done
cat >"$log" <<CSV
==PROF== Connected to process 7
"ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"
"0","gather_rows","","gpu__time_duration.sum","ns","5"
"1","attend","","gpu__time_duration.sum","ns","9,000"
"2","attend","","gpu__time_duration.sum","ns","1,500"
"2","attend","","launch__grid_size","","n/a"
CSV
"""


def setUpModule() -> None:
    subprocess.run([REPOSITORY / "engine/cuda/host/libraries/build", STAND_INS], check=True)


class Machine:
    """A folder for one command, with its own programs and Python modules."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
        self.out, self.temporary = self.folder / "the report", self.folder / "tmp"
        self.temporary.mkdir()
        tools = ("ncu", "compute-sanitizer")
        path = [own for own in os.get_exec_path() if not any(Path(own, t).exists() for t in tools)]
        self.environment = dict(os.environ) | {
            "PATH": os.pathsep.join([str(self.folder), *path]),
            "CUDA_HOME": str(self.folder),
            "LD_LIBRARY_PATH": str(STAND_INS),
            "PYTHONPATH": str(self.folder),
            "ROLLGRAPH_PYTHON": sys.executable,
            "TMPDIR": str(self.temporary),
        }

    def install(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def start(self, flags: str) -> subprocess.Popen[str]:
        command: list[Any] = [BINARY, "accept", "--rehearse", "--out", self.out, *flags.split()]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=self.environment, stdout=pipe, stderr=pipe, text=True)

    def finish(self, child: subprocess.Popen[str], exit_status: int) -> str:
        stdout, stderr = child.communicate(timeout=PATIENCE)
        assert child.returncode == exit_status, (child.returncode, stdout, stderr)
        assert not list(self.temporary.iterdir()), "it left its temporary files"
        return stdout + stderr

    def run(self, flags: str, exit_status: int) -> str:
        return self.finish(self.start(flags), exit_status)

    @property
    def report(self) -> Any:
        return json.loads((self.out / "report.json").read_text())

    def statuses(self, *parts: str) -> list[str]:
        return [self.report["parts"][part]["status"] for part in parts]

    def stuck_processes(self) -> list[int]:
        file = self.folder / "pids"
        wait_until(lambda: file.exists() and file.read_text().endswith("\n"))
        return [int(pid) for pid in file.read_text().split()]


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE / 10
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def wait_until_ended(pids: list[int]) -> None:
    wait_until(lambda: not any(map(is_alive, pids)))


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Rehearsal(unittest.TestCase):
    def test_every_part_on_two_stand_ins(self) -> None:
        machine = Machine()
        machine.install("ncu", NCU)
        print(machine.run("--devices cuda:1-2 --time-limit 1620", 0))
        report, text = machine.report, (machine.out / "report.txt").read_text()
        heading = [report[key] for key in ("version", "verdict", "rehearsal", "used_a_card")]
        self.assertEqual(heading, [1, "rehearsed", True, False])
        self.assertIn("This was a rehearsal", text)
        self.assertIn("No card was used", text)
        self.assertEqual(len(list(machine.out.iterdir())), 3)

        parts = report["parts"]
        due = dict.fromkeys(parts, "passed") | {"sanitizer": "skipped"}
        due |= dict.fromkeys(["models", "kernel-times", "ncu", "trl"], "done")
        due |= dict.fromkeys(["long-context", "planner"], "done")
        self.assertEqual({name: part["status"] for name, part in parts.items()}, due)
        self.assertIn("`compute-sanitizer` is neither on the PATH", parts["sanitizer"]["reason"])
        self.assertIn("f32 all-reduce: error", text)
        for part, count in [("kernel-times", 19), ("trl", 2)]:
            self.assertEqual([row["ratio"] > 0 for row in parts[part]["rows"]], [True] * count)
        goals = {name: len(part["goals"]) for name, part in parts.items() if part["goals"]}
        self.assertEqual(goals, {"steps": 2, "long-context": 1, "trl": 2, "planner": 2})
        self.assertRegex(
            text, r"tiny at 8 tokens: tokens a second +[\d,.]+ +at least 23,800 +MISSED"
        )
        counters = [(row["nanoseconds"], row["blocks"]) for row in parts["ncu"]["rows"]]
        self.assertEqual(counters, [(1500, None)] * 3)


class Failures(unittest.TestCase):
    def test_a_stuck_part_is_ended_with_its_children_and_the_next_one_runs(self) -> None:
        machine = Machine()
        machine.install("torch.py", STUCK_TORCH)
        machine.run("--devices cpu:1 --parts learning --time-limit 48", 3)
        statuses = machine.statuses("doctor", "models", "learning")
        self.assertEqual(statuses, ["passed", "timed out", "not run"])
        self.assertIn("did not write", machine.report["parts"]["learning"]["reason"])
        self.assertFalse(any(map(is_alive, machine.stuck_processes())))

    def test_a_limit_that_is_too_short_for_anything_passes_nothing(self) -> None:
        machine = Machine()
        machine.install(
            "sitecustomize.py", "import sys, time\nif 'work' in sys.argv: time.sleep(99)"
        )
        machine.run("--devices cpu:1 --time-limit 1", 3)
        self.assertEqual(machine.statuses("doctor", "steps"), ["timed out", "not run"])

    def test_a_signal_leaves_a_report_and_no_process(self) -> None:
        for number, status in [(signal.SIGTERM, "stopped"), (signal.SIGKILL, "running")]:
            machine = Machine()
            machine.install("torch.py", STUCK_TORCH)
            child = machine.start("--devices cpu:1 --parts models")
            pids = machine.stuck_processes()
            child.send_signal(number)
            if number == signal.SIGTERM:
                machine.finish(child, 3)
            else:
                child.communicate()
            wait_until_ended(pids)
            self.assertEqual(machine.statuses("doctor", "models"), ["passed", status])
            self.assertEqual(machine.report["verdict"], "incomplete")

    def test_a_crash_fails_its_part_and_keeps_what_was_measured(self) -> None:
        machine = Machine()
        machine.install("torch.py", "import os\nos.kill(os.getpid(), 9)")
        machine.run("--devices cpu:1 --parts models,kernel-times", 1)
        self.assertEqual(machine.statuses("models", "kernel-times"), ["failed", "failed"])
        self.assertEqual(len(machine.report["parts"]["kernel-times"]["rows"]), 19)

    def test_without_pytorch_there_is_no_verdict(self) -> None:
        machine = Machine()
        machine.install("sitecustomize.py", "import sys\nsys.modules.update(torch=None, trl=None)")
        printed = machine.run("--devices cpu:1", 3)
        self.assertIn("`pip install torch`", printed)
        statuses = machine.statuses("real-shapes", "models", "replay-f32", "kernel-times", "trl")
        self.assertEqual(statuses, ["passed", "not run", "not run", "done", "skipped"])

    def test_a_gpu_that_does_not_open_fails_with_the_cause(self) -> None:
        machine = Machine()
        machine.environment["STAND_IN_CAPABILITY"] = "75"
        self.assertIn("hint:", machine.run("--devices cuda:0", 1))
        self.assertEqual(machine.statuses("doctor", "models"), ["failed", "not run"])

    def test_the_sanitizer_fails_on_a_finding_and_is_skipped_if_it_cannot_watch(self) -> None:
        clean = "========= ERROR SUMMARY: 0 errors\n"
        race = "========= Race \x1b[2J\n========= RACECHECK SUMMARY: 1 hazard displayed\n"
        refusal = "========= Error: Device not supported.\n========= ERROR SUMMARY: 1 error\n"
        for last, exit_status, status, verdicts in [
            (race, 1, "failed", [True, True, False]),
            (refusal, 3, "skipped", [True, True]),
        ]:
            machine = Machine()
            machine.install("compute-sanitizer", SANITIZER)
            for tool, log in [("memcheck", clean), ("synccheck", clean), ("racecheck", last)]:
                machine.install(f"compute-sanitizer.{tool}", log)
            printed = machine.run("--devices cuda:0 --parts sanitizer", exit_status)
            part = machine.report["parts"]["sanitizer"]
            self.assertEqual(part["status"], status)
            self.assertEqual([check["passed"] for check in part["checks"]], verdicts)
            self.assertNotIn("\x1b", printed)

    def test_bad_input_is_refused_and_no_report_is_replaced(self) -> None:
        machine = Machine()
        self.assertIn("choose from doctor,", machine.run("--parts sanitiser", 2))
        machine.out.mkdir()
        (machine.out / "report.txt").write_text("mine")
        self.assertIn("exists already", machine.run("", 2))
        self.assertEqual((machine.out / "report.txt").read_text(), "mine")
        machine.environment["ROLLGRAPH_PYTHON"] = "no-such-python"
        self.assertIn("cannot run Python", machine.run("", 2))


class Replay(unittest.TestCase):
    def test_the_plain_model_agrees_with_transformers(self) -> None:
        expected, model = weights.read(QWEN / "expected.safetensors", "cpu"), Qwen(QWEN, "cpu")
        ids = expected["ids"].tolist()
        found = reference.logprobs(model, reference.Sample(0, ids[:37], ids[37:], None, None), 0.7)
        torch.testing.assert_close(found, expected["logprobs"], atol=1e-4, rtol=0)

    def test_each_kind_of_error_fails_its_own_check(self) -> None:
        params = {"lr": 1.0, "temperature": 1.0, "kl_coef": 0.0}
        params |= {"weight_decay": 0.0, "max_grad_norm": 1.0}
        limits = reference.Limits(logprob=1e-3, norm=2e-3, cosine=0.9999, length=5e-3, kl=1e-6)
        before, trained = Qwen(QWEN, "cpu").tensors, Qwen(QWEN, "cpu")
        group = [reference.Sample(0, [5, 6, 7], [n, 9, 2 * n], None, n) for n in (10, 20, 40)]
        for sample in group:
            sample.logprobs = reference.logprobs(trained, sample).tolist()
        right = reference.LoggedStep([group], params, {"kl": 0.0}, trained.tensors)
        reference.accumulate_gradient(trained, right)
        right.metrics["grad_norm"] = reference.Learner(trained, params, epsilon=1.0).step()

        def failed(**changes: Any) -> list[str]:
            actor, step = Qwen(QWEN, "cpu"), dataclasses.replace(right, **changes)
            learner = reference.Learner(actor, params, epsilon=1.0)
            checks = reference.replay_first_step(actor, learner, step, limits)
            return [text.split()[0] for passed, text in checks if not passed]

        def with_update(change: Callable[[Any], Any]) -> dict[str, Any]:
            name = "model.layers.1.self_attn.v_proj.bias"
            return right.weights | {name: before[name] + change(right.weights[name] - before[name])}

        self.assertEqual(failed(), [])
        self.assertEqual(failed(weights=with_update(lambda own: 1.01 * own)), ["their"])
        self.assertEqual(failed(weights=with_update(lambda own: own.flip(0))), ["updates"])
        for spoilt in [with_update(torch.zeros_like), with_update(lambda own: own * torch.nan)]:
            self.assertEqual(failed(weights=spoilt), ["updates", "their"])
        self.assertEqual(failed(metrics={"kl": 1e-3, "grad_norm": None}), ["KL", "gradient"])
        shifted = dataclasses.replace(group[0], logprobs=[-1.0, -1.0, -1.0])
        self.assertEqual(failed(groups=[[shifted, *group[1:]]]), ["log-probs:"])


if __name__ == "__main__":
    unittest.main()
