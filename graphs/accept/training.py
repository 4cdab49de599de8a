"""A GRPO run of Rollgraph's on the task of words, followed as it goes."""

import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from accept import task
from accept.sizes import Model, Workload
from accept.worker import Context, Failed

POLL_SECONDS = 0.05
KL_COEF = 0.04


@dataclass
class Training:
    context: Context
    model: Model
    work: Workload
    devices: str
    precision: str = "bf16"
    placement: str = "colocated"
    # Prompts differ in length, and responses may end early.
    is_ragged: bool = False
    adam_epsilon: float = 1e-8
    params: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        work = self.work
        self.model_folder = self.context.model_folder(self.model)
        self.folder = self.context.scratch / "run"
        count = work.steps * work.prompts_per_step
        self.prompts = task.prompts(count, work.prompt_tokens, self.model.vocab, self.is_ragged)
        self.params = {
            "prompts_per_step": work.prompts_per_step,
            "samples_per_prompt": work.samples_per_prompt,
            "min_new_tokens": 0 if self.is_ragged else work.new_tokens,
            "max_new_tokens": work.new_tokens,
            "temperature": 1.0,
            "lr": work.lr,
            "kl_coef": KL_COEF,
            "weight_decay": 0.0,
            "max_grad_norm": 1.0,
            "shuffle": False,
            "save_every": 0,
        }

    def job(self) -> list[Any]:
        """The graph and the flags that `run` and `bench` both take."""
        graph = self.context.scratch / "graph.toml"
        data = self.context.scratch / "prompts.jsonl"
        graph.write_text(f'extends = "grpo"\n\n[nodes.update]\nepsilon = {self.adam_epsilon}\n')
        data.write_text("".join(json.dumps(row) + "\n" for row in task.rows(self.prompts)))
        flags = {
            "model": self.model_folder,
            "data": data,
            "reward": f"python:{task.__file__}:{task.share_wanted.__name__}",
            "devices": self.devices,
            "precision": self.precision,
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        words += [f"--set={name}={json.dumps(value)}" for name, value in self.params.items()]
        return [graph, *words]

    def command(self) -> list[Any]:
        own = [
            f"--placement={self.placement}",
            f"--steps={self.work.steps}",
            f"--out={self.folder}",
        ]
        return [self.context.options.binary, "run", *self.job(), *own]

    def steps(self, export: bool) -> Iterator[dict[str, Any]]:
        """Each step's metrics. Without `export`, the run is ended before it writes its model."""
        shutil.rmtree(self.folder, ignore_errors=True)
        program = self.context.start(self.command(), {})
        path = self.folder / "metrics.jsonl"
        done = 0
        has_ended = False
        while done < self.work.steps and not has_ended:
            time.sleep(POLL_SECONDS)
            has_ended = program.child.poll() is not None
            for line in path.read_bytes().split(b"\n")[done:-1] if path.exists() else []:
                done += 1
                yield json.loads(line)
        if export or has_ended:
            program.wait()
        else:
            program.child.kill()
            program.child.wait()
        if done != self.work.steps:
            raise Failed(f"the run logged {done} steps of {self.work.steps}")
