"""The least time that a step of a Llama model can take in f32, at this machine's measured peaks."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import processes
from systems import ROOT, Measurement, Systems
from workloads import Workload

# Sampling or the trainer's forward pass, the reference's, and two for the backward pass.
PASSES = 4
# AdamW reads and writes a weight, its gradient and two moments.
OPTIMIZER_BYTES = 32
VALUE_BYTES = 4


@dataclass(frozen=True)
class Peaks:
    flops_per_second: float
    bytes_per_second: float

    @staticmethod
    def measure(systems: Systems) -> "Peaks":
        """Those of a new profile: a GEMM whose operands are in the cache, and a read of memory."""
        cache = systems.new_folder()
        command = [systems.binary, "plan", "sft", "--precision=f32", f"--out={cache}/plan.toml"]
        command.append(f"--model={ROOT / 'tests/fixtures/models/llama'}")
        processes.run(command, {"XDG_CACHE_HOME": str(cache)})
        [profile] = cache.glob("rollgraph/profile-*.json")
        peaks = json.loads(profile.read_text())["peaks"]
        return Peaks(peaks["flops"], peaks["bytes"])


@dataclass(frozen=True)
class Floor:
    """Seconds."""

    arithmetic: float
    # Decoding reads every weight for each token of a response, and each key and value so far.
    decoding_reads: float
    optimizer: float

    @property
    def total(self) -> float:
        return self.arithmetic + self.decoding_reads + self.optimizer

    @property
    def overlapped(self) -> float:
        """The total if decoding's reads and its arithmetic took no time from each other."""
        return self.total - min(self.decoding_reads, self.arithmetic / PASSES)


def floor_of(run: Measurement, work: Workload, peaks: Peaks) -> Floor:
    """For the median of the run's timed steps."""
    config = json.loads((run.folder / "model/config.json").read_text())
    samples = read_lines(run.folder / "rollouts.jsonl")
    steps = range(work.warm_up_steps + 1, work.steps + 1)
    each = [[sample for sample in samples if sample["step"] == step] for step in steps]
    floors = [step_floor(config, own, work.graph != "dpo", peaks) for own in each]
    return sorted(floors, key=lambda floor: floor.total)[(len(floors) - 1) // 2]


def read_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def step_floor(
    config: dict[str, Any], samples: list[dict[str, Any]], decodes: bool, peaks: Peaks
) -> Floor:
    """Samples that begin alike share those rows."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
    head = hidden * config["vocab_size"]
    rows: set[tuple[int, ...]] = set()
    predicting: set[tuple[int, ...]] = set()
    for sample in samples:
        ids = tuple(sample["prompt_ids"] + sample["response_ids"])
        rows.update(ids[:end] for end in range(1, len(ids)))
        predicting.update(ids[:end] for end in range(len(sample["prompt_ids"]), len(ids)))
    attention = 4 * layers * hidden * sum(map(len, rows))
    flops = PASSES * (2 * body * len(rows) + 2 * head * len(predicting) + attention)

    reads = 0
    if decodes:
        length = len(samples[0]["response_ids"])
        prompts = sum(map(len, {tuple(sample["prompt_ids"]) for sample in samples}))
        positions = length * prompts + len(samples) * length * (length - 1) // 2
        reads = VALUE_BYTES * (length * (body + head) + 2 * layers * kv_width * positions)
    return Floor(
        flops / peaks.flops_per_second,
        reads / peaks.bytes_per_second,
        OPTIMIZER_BYTES * (body + head) / peaks.bytes_per_second,
    )
