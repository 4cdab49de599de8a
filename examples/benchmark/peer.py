"""Trains one workload with TRL, and writes each step's seconds to OUT/metrics.jsonl.

systems.py runs it as: peer.py WORKLOAD_JSON ROWS DTYPE MICRO_BATCHES OUT
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
import workloads


class Stopwatch(transformers.TrainerCallback):
    """A step runs from before its generation to after its optimizer update."""

    def __init__(self) -> None:
        self.began = 0.0
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_args: Any, **_kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        self.steps.append({"time/step": time.perf_counter() - self.began})
        print(f"step {len(self.steps)}: {self.steps[-1]['time/step']:.2f} s", file=sys.stderr)

    def on_log(self, *_args: Any, logs: dict[str, Any], **_kwargs: Any) -> None:
        if "completions/mean_length" in logs:
            self.steps[-1]["response_tokens"] = logs["completions/mean_length"]


def trainer(work: workloads.Workload, data: Any, dtype: str, micro_batches: int, out: str) -> Any:
    common = {
        "output_dir": out,
        "use_cpu": True,
        "seed": 0,
        "max_steps": work.steps,
        "logging_steps": 1,
        "learning_rate": workloads.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1.0,
        "disable_dropout": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        # The rest is what makes TRL fastest on a CPU. Its `bf16` means autocast, which is not.
        "model_init_kwargs": {"dtype": "bfloat16" if dtype == "bf16" else "float32"},
        "bf16": False,
        "optim": "adamw_torch_fused",
        "activation_checkpointing": False,
        "pad_to_multiple_of": None,
        # Saves memory at no cost in arithmetic. A step's replies are still generated in one batch.
        "gradient_accumulation_steps": micro_batches,
    }
    if work.graph == "dpo":
        config = trl.DPOConfig(
            per_device_train_batch_size=work.prompts_per_step // micro_batches,
            train_sampling_strategy="sequential",
            beta=workloads.BETA,
            **common,
        )
        return trl.DPOTrainer(work.model, args=config, train_dataset=data)
    config = trl.GRPOConfig(
        per_device_train_batch_size=work.samples // micro_batches,
        shuffle_dataset=False,
        num_generations=work.samples_per_prompt,
        generation_kwargs={"min_new_tokens": work.new_tokens},
        max_completion_length=work.new_tokens,
        temperature=1.0,
        top_k=0,
        num_iterations=1,
        beta=workloads.KL_COEF,
        **common,
    )
    return trl.GRPOTrainer(work.model, workloads.share_of_digits, args=config, train_dataset=data)


def main() -> None:
    fields, rows, dtype, micro_batches, out = sys.argv[1:]
    work = workloads.Workload(**json.loads(fields))
    # PyTorch would take only the physical cores, and Rollgraph takes every one that it may use.
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    lines = Path(rows).read_text().splitlines()
    data = datasets.Dataset.from_list([json.loads(line) for line in lines])
    training, stopwatch = trainer(work, data, dtype, int(micro_batches), out), Stopwatch()
    training.add_callback(stopwatch)
    training.train()
    metrics = (json.dumps(step) + "\n" for step in stopwatch.steps)
    Path(out, "metrics.jsonl").write_text("".join(metrics))


if __name__ == "__main__":
    main()
