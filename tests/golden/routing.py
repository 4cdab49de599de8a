"""Holds the routers' auxiliary loss, routing replay and the experts' files against transformers.

From the repository's root: `python tests/golden/routing.py ROLLGRAPH [ROW...]`. `families.py` checks
all that these rows of `family_table.py` share with other families.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from families import (
    KL_COEF,
    LOGPROB_LIMIT,
    LORA,
    ONE,
    Case,
    Checks,
    add_gpu_flags,
    compare,
    replay,
    samples_of,
)
from family_table import FAMILIES, Family
from reference import Sample, clipped, group_advantages, k3, logprobs, read_groups, read_lines
from safetensors.torch import save_file
from torch import Tensor
from transformers import logging

AUX_LOSS_COEF = 0.7
SPLIT = (4, "pp = 2, ep = 2")
# With so many choices a token, the experts take a batch in several rounds.
MANY = {"num_experts": 260, "num_experts_per_tok": 230, "moe_intermediate_size": 2}
FAMILIES["many_rounds"] = Family("qwen3_moe", {**MANY, "num_hidden_layers": 2})
# These sizes suit the grouped GEMMs on tensor cores. Every expert is chosen, so rounding flips none.
ALIGNED = {"hidden_size": 48, "intermediate_size": 16, "num_hidden_layers": 2}
FAMILIES["aligned"] = Family(
    "granitemoe", {**ALIGNED, "num_local_experts": 3, "num_experts_per_tok": 3}
)


def routers(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


@contextmanager
def hooked(model: Any, hook: Any) -> Iterator[None]:
    handles = [router.register_forward_hook(hook) for router in routers(model)]
    yield
    for handle in handles:
        handle.remove()


def choices_of(model: Any, sample: Sample) -> list[Tensor]:
    """Each router's `[token, top_k]` experts."""
    choices: list[Tensor] = []
    with hooked(model, lambda _router, _inputs, outputs: choices.append(outputs[2])):
        logprobs(model, sample)
    return choices


def forced_logprobs(model: Any, sample: Sample, choices: list[Tensor]) -> Tensor:
    left = iter(choices)

    def force(router: Any, _inputs: Any, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        chosen = next(left)
        weights = outputs[0].softmax(-1).gather(-1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return outputs[0], weights, chosen

    with hooked(model, force):
        return logprobs(model, sample)


def check_aux_loss(case: Case) -> Checks:
    """transformers takes the step as one padded batch, and we take it in small micro-batches."""
    flags = (
        f"--steps 1 --set update.router_aux_loss_coef={AUX_LOSS_COEF} --set micro_batch_tokens=40"
    )
    run, actor = case.grpo("aux", SPLIT, flags), case.load(case.model)
    due = replay(actor, None, read_groups(run, 1))
    rows = [torch.tensor(own.prompt + own.response[:-1]) for own in samples_of(run, 1)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    outputs = actor(ids.clamp(min=0), attention_mask=ids >= 0, output_router_logits=True)
    (AUX_LOSS_COEF * outputs.aux_loss).backward()
    yield compare("the auxiliary loss", run, 1, due, actor, case.load(run / "model"))

    metrics = read_lines(run / "metrics.jsonl")[0]
    top_k, kept = actor.config.num_experts_per_tok, (ids >= 0).flatten()
    counts = torch.stack(
        [
            logits[kept].topk(top_k).indices.flatten().bincount(minlength=logits.shape[1])
            for logits in outputs.router_logits
        ]
    ).double()
    for name, value in {
        "router/aux_loss": outputs.aux_loss.detach(),
        "router/max_load": (counts.amax(1) / counts.mean(1)).max(),
        "router/idle_experts": (counts == 0).double().mean(),
    }.items():
        yield abs(metrics[name] - value) <= 1e-4 * value, f"{name} is {metrics[name]:.5f}"


def check_replay(case: Case) -> Checks:
    """A step's second update, before which the first has changed what the routers would choose."""
    flags = "--steps 1 --set update.epochs=2 --set update.beta1=0 --set update.beta2=0"
    run = case.grpo("replay", SPLIT, flags)
    sampler, actor = case.load(case.model), case.load(case.first / "model")
    groups, samples = read_groups(run, 1), samples_of(run, 1)
    rewards = torch.tensor([[s.reward for s in group] for group in groups], dtype=torch.float64)
    tokens, due, changed = sum(len(sample.response) for sample in samples), [], []
    for sample, advantage in zip(samples, group_advantages(rewards).flatten(), strict=True):
        with torch.no_grad():
            old, choices = logprobs(sampler, sample), choices_of(sampler, sample)
            pairs = zip(choices, choices_of(actor, sample), strict=True)
            changed += [(a.sort().values != b.sort().values).any(1) for a, b in pairs]
        logprob = forced_logprobs(actor, sample, choices)
        loss = clipped(logprob - old, advantage) + KL_COEF * k3(logprob, old)
        torch.autograd.backward(loss.sum() / tokens)
        due.append(old)
    share = float(torch.cat(changed).double().mean())
    yield share > 0.05, f"the first update changes {share:.0%} of the choices"
    yield compare("replayed", run, 1, due, actor, case.load(run / "model"))
    free = case.grpo("free", ONE, f"{flags} --set update.replay_routing=false")
    agrees, measured = compare("not replayed", free, 1, due, actor, case.load(free / "model"))
    yield not agrees, measured

    stale = case.grpo("stale", (2, "pp = 2"), "--steps 3 --set max_staleness=1")
    steps = read_lines(stale / "metrics.jsonl")
    shares, lags = ([step[name] for step in steps] for name in ["router/replayed", "staleness/max"])
    yield shares == [1, 1, 1] and 1 in lags, f"with staleness {lags}, {shares} is replayed"


def check_files(case: Case) -> Checks:
    """The names that transformers 5 has in memory, and an adapter's folder, as the model of a run."""
    original, fused = case.model, case.folder / "fused"
    shutil.copytree(original, fused)
    tensors = {key: own.clone() for key, own in case.load(original).state_dict().items()}
    save_file(tensors, fused / "model.safetensors")
    adapter = case.grpo("lora", SPLIT, f"{LORA} --steps 1") / "adapter"
    flags = f"{LORA} --steps 1 --set lora_targets=gate_proj,up_proj"
    partial = case.grpo("lora-partial", ONE, flags) / "adapter"
    for what, folder, model in [
        ("fused names", fused, case.load(original)),
        ("an adapter", adapter, case.adapted(adapter)),
        ("an adapter of one projection", partial, case.adapted(partial)),
    ]:
        case.model = folder
        samples = samples_of(case.grpo(what.replace(" ", "-"), (2, "ep = 2")), 1)
        with torch.no_grad():
            gaps = [logprobs(model, own) - torch.tensor(own.logprobs) for own in samples]
        gap = float(torch.cat(gaps).abs().max())
        yield gap <= LOGPROB_LIMIT, f"from {what}: log-probs {gap:.1e} apart"
    case.model = original


def check_rounds(case: Case) -> Checks:
    yield case.agrees(case.first, "one device")
    yield case.agrees(case.grpo("ep", (2, "ep = 2")), "ep = 2")


def check_gpus(case: Case) -> Checks:
    """Expert parallelism on four GPUs, or on the stand-ins for NVIDIA's libraries."""
    if not (case.stand_ins or case.gpus):
        return
    yield case.agrees(case.grpo("gpus", SPLIT, gpus=True), f"CUDA, {SPLIT[1]}")
    run = case.grpo("bf16", (2, "ep = 2, zero = 1"), "--steps 1 --precision bf16", gpus=True)
    actor = case.load(case.model)
    due = replay(actor, None, read_groups(run, 1))
    yield compare("CUDA, bf16, ep = 2", run, 1, due, actor, case.load(run / "model"), (0.5, 0.25))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    special = {"many_rounds": [check_rounds], "aligned": [check_gpus]}
    usual = [check_aux_loss, check_replay, check_files]
    parser.add_argument("rows", nargs="*", default=["qwen3_moe", "granitemoe", "gpt_oss", *special])
    add_gpu_flags(parser)
    arguments, failed = parser.parse_args(), False
    if 0 < arguments.gpus < SPLIT[0]:
        parser.error(f"expert parallelism is checked on {SPLIT[0]} GPUs")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows:
            case = Case(arguments, name, Path(scratch) / name)
            for check in special.get(name, usual):
                for passed, measured in check(case):
                    print("ok    " if passed else "FAILED", f"{name}: {measured}", flush=True)
                    failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
