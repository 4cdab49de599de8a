"""Holds LoRA against PEFT, prints how far the two agree, and fails if they do not.

From the repository's root: `python tests/golden/adapters.py ROLLGRAPH [MODEL...]`, where ROLLGRAPH is
the binary. With no model named, it takes a tiny one of each kind of layer.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from reference import Run, clipped, group_advantages, k3, load, logprobs
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForSequenceClassification, logging

TINY = [f"tests/fixtures/models/{name}" for name in ["llama", "qwen2", "qwen3", "gemma3", "gpt2"]]
COMMON = "--precision f32 --set lora_rank=5 --set lora_alpha=24 --set lr=1e-3 --set max_grad_norm=0"
GRPO = """--data graphs/data/review_openings.jsonl --reward regex:^.{0,3}[a-m] --set save_every=1
    --set prompts_per_step=3 --set samples_per_prompt=4 --set max_new_tokens=6 --set kl_coef=0.5"""
BETA1 = 0.9

Checks = list[tuple[bool, str]]


def train(binary: str, graph: str, model: str, out: Path, flags: str) -> None:
    command = [binary, "run", graph, "--model", model, "--out", str(out)]
    command += f"{COMMON} {flags}".split()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)


def adapted(base: Any, adapter: Path) -> Any:
    with warnings.catch_warnings():
        # PEFT only warns of a tensor that is missing, or of a wrong `fan_in_fan_out`.
        warnings.simplefilter("error", UserWarning)
        return PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()


def first_moment(saved: dict[str, Tensor], name: str) -> Tensor:
    """That of a parameter of PEFT's, from a checkpoint, which keeps a fused module's B in parts."""
    key = "first_moment 0 0 " + name.removeprefix("base_model.model.").replace(".default", "")
    if key in saved:
        return saved[key]
    return torch.cat([saved[f"{key}[{part}]"] for part in ["Query", "Key", "Value"]])


def compare_exports(base: Any, merged: Any, out: Path) -> tuple[bool, str]:
    ids = torch.arange(5, 17)[None]
    with torch.no_grad():
        before = base(ids).logits
        due, found = adapted(base, out / "adapter")(ids).logits, merged(ids).logits
    gap, moved = float((found - due).abs().max()), float((due - before).abs().max())
    measured = f"logits of adapter/ and model/: {gap:.1e} apart, and {moved:.1e} from the base's"
    return gap <= 1e-3 and moved > 100 * gap, measured


def check_policy(
    binary: str, name: str, folder: Path, flags: str = "", load_base: Callable[[str], Any] = load
) -> Checks:
    """The second step, in which neither factor is zero, from the adapter that the first one left."""
    out, first = folder / "policy", folder / "first"
    train(binary, "grpo", name, out, f"{GRPO} {flags} --steps 1")
    shutil.copytree(out / "adapter", first)
    train(binary, "grpo", name, out, f"{GRPO} {flags} --steps 2 --resume")

    run, actor = Run(out), adapted(load_base(name), first)
    groups = run.groups(2)
    samples = [sample for group in groups for sample in group]
    rewards = torch.tensor([[s.reward for s in group] for group in groups], dtype=torch.float64)
    tokens, gap = sum(len(sample.response) for sample in samples), 0.0
    for sample, advantage in zip(samples, group_advantages(rewards).flatten(), strict=True):
        with torch.no_grad(), actor.disable_adapter():
            reference = logprobs(actor, sample)
        logprob = logprobs(actor, sample)
        old = logprob.detach()
        gap = max(gap, float((old - torch.tensor(sample.logprobs)).abs().max()))
        loss = clipped(logprob - old, advantage) + run.params["kl_coef"] * k3(logprob, reference)
        torch.autograd.backward(loss.sum() / tokens)

    before, after = (
        load_file(out / f"checkpoints/step-00000{step}/actor.0.safetensors") for step in [1, 2]
    )
    errors = []
    for key, parameter in actor.named_parameters():
        if parameter.requires_grad:
            found = (first_moment(after, key) - BETA1 * first_moment(before, key)) / (1 - BETA1)
            errors.append((found - parameter.grad).norm() / parameter.grad.norm())
    error = float(torch.stack(errors).max())
    return [
        (gap <= 1e-3, f"log-probs: at most {gap:.1e} apart, over {tokens} tokens"),
        (error <= 2e-3, f"gradients: at most {error:.1e} of their size apart, in {len(errors)}"),
        compare_exports(load_base(name), load(out / "model"), out),
    ]


def check_targets(binary: str, name: str, folder: Path) -> Checks:
    """Adapters on some modules, one of which shares its last name with modules that get none."""
    targets = ["c_attn", "1.mlp.c_proj"] if "gpt2" in name else ["k_proj", "1.mlp.down_proj"]
    checks = check_policy(binary, name, folder, f"--set lora_targets={','.join(targets)}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = get_peft_model(load(name), LoraConfig(r=5, target_modules=targets))
    due = {key: value.shape for key, value in get_peft_model_state_dict(theirs).items()}
    exported = load_file(folder / "policy/adapter/adapter_model.safetensors")
    found = {key: value.shape for key, value in exported.items()}
    checks.append((found == due, f"{len(found)} tensors exported, where PEFT has {len(due)}"))
    return [(passed, f"with targets, {measured}") for passed, measured in checks]


def check_rater(binary: str, name: str, folder: Path) -> Checks:
    """A reward model, whose new head goes with the adapter."""
    out, auto = folder / "rater", AutoModelForSequenceClassification
    train(binary, "bradley_terry", name, out, "--steps 3 --set pairs_per_step=2 --set save_every=0")
    base = load(name, auto, num_labels=1)
    passed, measured = compare_exports(base, load(out / "model", auto), out)
    return [(passed, f"a reward model's {measured}")]


def check_import(binary: str, name: str, folder: Path) -> Checks:
    """Adapters that PEFT wrote, as `--model`, through a step that changes nothing."""
    embeddings, norm = ("wte", "ln_f") if "gpt2" in name else ("embed_tokens", "norm")
    linear = "c_attn" if "gpt2" in name else "v_proj"
    patterns = {"rank_pattern": {linear: 2}, "alpha_pattern": {rf"0\.\w+\.{linear}": 3}}
    kinds: dict[str, dict[str, Any]] = {
        "patterns": {"target_modules": "all-linear", "use_rslora": True, **patterns},
        "embeddings": {"target_modules": [embeddings, "lm_head"]},
        "saved modules": {"target_modules": [linear], "modules_to_save": ["lm_head", norm]},
        "biases": {"target_modules": [linear], "bias": "all"},
    }
    checks, ids = [], torch.arange(5, 17)[None]
    for kind, options in kinds.items():
        torch.manual_seed(0)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            model = get_peft_model(load(name), LoraConfig(r=3, lora_alpha=5, **options)).eval()
            before = model(ids).logits
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter += 0.1 * torch.randn_like(parameter)
            due = model(ids).logits
            model.save_pretrained(folder / kind)
            out = folder / f"{kind} run"
            train(binary, "sft", str(folder / kind), out, "--steps 1 --set lr=0 --set lora_rank=0")
            gap = float((load(out / "model")(ids).logits - due).abs().max())
        moved = float((due - before).abs().max())
        measured = f"PEFT's adapter with {kind}: logits {gap:.1e} apart, moved by {moved:.1e}"
        checks.append((gap <= 1e-3 and moved > 100 * gap, measured))
    return checks


CHECKS: list[Callable[[str, str, Path], Checks]] = [
    check_policy,
    check_targets,
    check_rater,
    check_import,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    parser.add_argument("models", nargs="*", default=TINY)
    arguments, failed = parser.parse_args(), False
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for name in arguments.models:
        for check in CHECKS:
            with tempfile.TemporaryDirectory() as folder:
                for passed, measured in check(arguments.rollgraph, name, Path(folder)):
                    print("ok    " if passed else "FAILED", f"{name}: {measured}")
                    failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
