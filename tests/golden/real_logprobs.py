"""Holds pretrained checkpoints' log-probs against transformers', and fails if they differ.

`python tests/golden/real_logprobs.py ROLLGRAPH MODEL...`, where ROLLGRAPH is the binary. Each model
answers a few prompts in f32, and transformers then scores the same tokens. Neither side trains, and
only one holds the model at a time, so it takes 4 bytes of memory for each parameter.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from reference import load, logprobs, prompt_ids, read_groups
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer, logging

LIMIT = 1e-3
# Router logits that are nearer than this are equal up to rounding in f32.
TIE = 1e-6
PROMPTS = [
    "What is 17 times 23? Think step by step.",
    "Écris une phrase sur l'hiver à Zürich.",
    "Finish this function:\n\ndef is_prime(n: int) -> bool:",
]
GRAPH = f"""extends = "grpo"
remove = ["models.reference", "nodes.reference", "nodes.advantage", "nodes.update"]

[params]
steps = 1
prompts_per_step = {len(PROMPTS)}
samples_per_prompt = 1
max_new_tokens = 16
"""


class OtherTieBreak(TorchFunctionMode):
    """Has a router take its next expert in place of its last, wherever those two tie."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.topk, torch.Tensor.topk):
            return func(*args, **kwargs or {})
        logits, k = args
        values, experts = logits.topk(k + 1, dim=-1)
        ties = values[:, k - 1] - values[:, k] < TIE
        values[ties, k - 1], experts[ties, k - 1] = values[ties, k], experts[ties, k]
        return values[:, :k], experts[:, :k]


@torch.no_grad()
def gaps_of(model: Any, sample: Any) -> tuple[torch.Tensor, bool]:
    """Each token's distance from transformers, and whether that took the other side of a tie."""
    ours = torch.tensor(sample.logprobs)
    gaps = (logprobs(model, sample) - ours).abs()
    if gaps.max() <= LIMIT:
        return gaps, False
    with OtherTieBreak():
        other = (logprobs(model, sample) - ours).abs()
    return (other, True) if other.max() < gaps.max() else (gaps, False)


def compare(binary: str, name: str, folder: Path) -> tuple[bool, str]:
    graph, data, out = folder / "graph.toml", folder / "data.jsonl", folder / "run"
    graph.write_text(GRAPH)
    data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    command = [binary, "run", str(graph), "--model", name, "--data", str(data), "--out", str(out)]
    command += ["--reward", "regex:e", "--precision", "f32"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        return False, done.stderr

    samples = [sample for group in read_groups(out, 1) for sample in group]
    tokenizer, model = AutoTokenizer.from_pretrained(name), load(name, attn_implementation="eager")
    same = sum(s.prompt == prompt_ids(tokenizer, PROMPTS[s.row]) for s in samples)
    each, ties = zip(*(gaps_of(model, sample) for sample in samples), strict=True)
    gaps = torch.cat(each)
    gap = float(gaps.max())
    measured = f"log-probs at most {gap:.1e} apart over {len(gaps)} tokens"
    measured += f"; {same} of {len(PROMPTS)} prompts have the same ids"
    measured += f"; {sum(ties)} with a router's tie broken the other way" if any(ties) else ""
    return gap <= LIMIT and same == len(PROMPTS), measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    parser.add_argument("models", nargs="+")
    arguments, failed = parser.parse_args(), False
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            passed, measured = compare(arguments.rollgraph, name, Path(folder))
        print("ok    " if passed else "FAILED", f"{name}: {measured}", flush=True)
        failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
