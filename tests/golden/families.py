"""Holds a tiny random model of each family against transformers and PEFT, and fails if they differ.

From the repository's root: `python tests/golden/families.py ROLLGRAPH [ROW...]`, where ROLLGRAPH is
the binary and the rows are those of `family_table.py`, all by default.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from family_table import FAMILIES, write
from peft import PeftModel
from reference import Sample, clipped, group_advantages, k3, logprobs, read_groups, read_lines
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, logging
from transformers import AutoModelForSequenceClassification as Classifier
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

LOGPROB_LIMIT = 1e-4
GRADIENT_LIMIT = 2e-3
KL_COEF = 0.5
LR = 0.5
# What a run takes of a real GPU, so that several checks can share one.
GPU_MEMORY = "2GB"
# The last is longer than a page of the KV cache.
PROMPTS = ["Two and three?", "The film was good, and", "There are ten apples in the basket. " * 4]
# With an epsilon of 1, AdamW's first step is `lr · g / (|g| + 1)`, so an export gives the gradient.
GRPO = f"""--reward regex:^.{{0,5}}[a-z] --set prompts_per_step=3 --set samples_per_prompt=4
    --set max_new_tokens=9 --set kl_coef={KL_COEF} --set lr={LR} --set update.epsilon=1
    --set max_grad_norm=0 --set save_every=1"""
# With no memory of the step before, so is every later one.
LORA = "--set lora_rank=3 --set lora_alpha=4 --set update.beta1=0 --set update.beta2=0"
PPO = """extends = "ppo"
nodes.logged = { op = "map", value = "old_value", out = "first_value", log = true }
"""

Layout = tuple[int, str]
Checks = Iterator[tuple[bool, str]]
Tensors = dict[str, Tensor]
ONE: Layout = (1, "recompute = true")
LAYOUTS: list[Layout] = [(2, "dp = 2, zero = 3"), (2, "tp = 2"), (2, "pp = 2")]
TP_AND_PP: Layout = (4, "tp = 2, pp = 2")


class Case:
    """The model of a row, and its runs."""

    def __init__(self, arguments: argparse.Namespace, name: str, folder: Path) -> None:
        self.binary, self.stand_ins = arguments.rollgraph, arguments.stand_ins
        self.gpus: int = arguments.gpus
        self.family, self.folder, self.model = FAMILIES[name], folder, folder / "model"
        write(name, self.model)
        self.data = folder / "data.jsonl"
        self.data.write_text("".join(json.dumps({"prompt": own}) + "\n" for own in PROMPTS))

    def command(self, words: str, layout: Layout | None = None, gpus: bool = False) -> str:
        environment = dict(os.environ)
        if layout:
            devices, keys = layout
            placement = self.folder / "placement.toml"
            default = f'default = {{ group = "all", {keys} }}'
            placement.write_text(f"[groups]\nall = {list(range(devices))}\n[nodes]\n{default}\n")
            names = f"cuda:0-{devices - 1}" if gpus else f"cpu:{devices}"
            words += f" --placement {placement} --devices {names}"
        if gpus and self.stand_ins:
            environment["LD_LIBRARY_PATH"] = str(self.stand_ins)
        elif gpus:
            words += f" --memory {GPU_MEMORY}"
        if "--precision" not in words:
            words += " --precision f32"
        command = [self.binary, *words.split(), "--model", self.model]
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
        if done.returncode != 0 or "has no place for" in done.stderr:
            raise RuntimeError(f"`{' '.join(words.split())}` said:\n{done.stderr}")
        return done.stdout

    def grpo(self, name: str, layout: Layout, flags: str = "--steps 1", gpus: bool = False) -> Path:
        out = self.folder / name
        self.command(f"run grpo --data {self.data} {GRPO} --out {out} {flags}", layout, gpus)
        return out

    def resumed(self, run: Path, name: str, layout: Layout, flags: str = "") -> Path:
        shutil.copytree(run, self.folder / name)
        return self.grpo(name, layout, f"{flags} --steps 2 --resume")

    def load(self, folder: Path, auto: Any = None) -> Any:
        """A model in f32 with dropout off, if transformers finds every tensor in its place."""
        model, report = (auto or self.family.auto).from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        if auto is AutoModel:
            report["unexpected_keys"] = set(report["unexpected_keys"]) - {"score.weight"}
        if any(report.values()):
            raise RuntimeError(f"transformers does not load {folder.name}/ as it is: {report}")
        # Torch gives the pad id's embedding no gradient. Here that id also closes turns.
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.padding_idx = None
        return model.eval()

    def adapted(self, adapter: Path) -> Any:
        with warnings.catch_warnings():
            # PEFT only warns of a tensor that is missing.
            warnings.filterwarnings("error", ".*missing")
            return PeftModel.from_pretrained(
                self.load(self.model), adapter, is_trainable=True
            ).eval()

    @cached_property
    def first(self) -> Path:
        """A run of one step on one device."""
        return self.grpo("one", ONE)

    @cached_property
    def replayed(self) -> tuple[Any, list[Tensor]]:
        """The model with that step's gradient, and the log-probs of its samples."""
        actor = self.load(self.model)
        return actor, replay(actor, None, read_groups(self.first, 1))

    def agrees(self, run: Path, what: str) -> tuple[bool, str]:
        """Whether a first step has one device's samples, and transformers' numbers."""
        actor, due = self.replayed
        if responses(run, 1) != responses(self.first, 1):
            return False, f"{what}: other samples than on one CPU device"
        return compare(what, run, 1, due, actor, self.load(run / "model"))


def samples_of(run: Path, step: int) -> list[Sample]:
    return [sample for group in read_groups(run, step) for sample in group]


def responses(run: Path, step: int) -> list[list[int]]:
    return [sample.response for sample in samples_of(run, step)]


def replay(actor: Any, reference: Any, groups: list[list[Sample]]) -> list[Tensor]:
    """Leaves GRPO's gradient in `actor`, and gives its log-probs. No `reference` means itself."""
    samples = [sample for group in groups for sample in group]
    rewards = torch.tensor([[s.reward for s in group] for group in groups], dtype=torch.float64)
    tokens, found = sum(len(sample.response) for sample in samples), []
    for sample, advantage in zip(samples, group_advantages(rewards).flatten(), strict=True):
        logprob = logprobs(actor, sample)
        old = logprob.detach()
        with torch.no_grad():
            frozen = old if reference is None else logprobs(reference, sample)
        loss = clipped(logprob - old, advantage) + KL_COEF * k3(logprob, frozen)
        torch.autograd.backward(loss.sum() / tokens)
        found.append(old)
    return found


def worst_error(found: Tensors, due: Tensors) -> tuple[float, str]:
    """The largest relative error of any tensor. One that is nearly 0 is held to the whole's scale."""
    floor = 1e-3 * torch.stack([tensor.norm() for tensor in due.values()]).norm()
    errors = {key: (found[key] - own).norm() / max(own.norm(), floor) for key, own in due.items()}
    return max((float(error.nan_to_num(torch.inf)), key) for key, error in errors.items())


def gradients_of(model: Any) -> Tensors:
    parameters = model.named_parameters()
    return {key: own.grad.float() for key, own in parameters if own.grad is not None}


def compare(
    what: str,
    run: Path,
    step: int,
    due: list[Tensor],
    before: Any,
    after: Any,
    limits: tuple[float, float] = (LOGPROB_LIMIT, GRADIENT_LIMIT),
) -> tuple[bool, str]:
    """A step's log-probs against `due`, and what made `after` against the gradient in `before`."""
    logged = torch.tensor([own for s in samples_of(run, step) for own in s.logprobs or []])
    gap = float((logged - torch.cat(due)).abs().max())
    found, gradients, trained = {}, {}, after.state_dict()
    for key, tensor in before.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.isfinite().all():
            update = (tensor.detach().double() - trained[key]) / LR
            found[key] = update / (1 - update.abs())
            gradients[key] = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    error, key = worst_error(found, gradients)
    measured = f"{what}: log-probs {gap:.1e} apart, gradients at most {error:.1e} ({key})"
    return gap <= limits[0] and error <= limits[1], measured


def check_step(case: Case) -> Checks:
    yield case.agrees(case.first, "one device")
    metrics = read_lines(case.first / "metrics.jsonl")[0]
    gap, kl, reused = (metrics[name] for name in ["logprob_gap", "kl", "memory/reused"])
    yield gap == kl == reused == 0, f"with recompute, logprob_gap is {gap} and the KL {kl}"


def check_layouts(case: Case) -> Checks:
    """Each layout's first step, and a second one from its checkpoint under the next layout."""
    layouts = [*LAYOUTS, *case.family.layouts]
    straight = case.grpo("straight", ONE, "--steps 2")
    before = case.load(case.first / "model").state_dict()

    def update(run: Path) -> Tensors:
        after = case.load(run / "model").named_parameters()
        return {key: tensor.detach() - before[key] for key, tensor in after}

    due = update(straight)
    for index, (layout, other) in enumerate(zip(layouts, [*layouts[1:], layouts[0]], strict=True)):
        run = case.grpo(f"layout-{index}", layout)
        yield case.agrees(run, layout[1])
        resumed = case.resumed(run, f"resumed-{index}", other)
        is_same = responses(resumed, 2) == responses(straight, 2)
        error, _ = worst_error(update(resumed), due)
        samples = "the same samples" if is_same else "other samples"
        measured = f"resumed under {other[1]}: {samples}, updates at most {error:.1e} apart"
        yield is_same and error <= GRADIENT_LIMIT, measured


def check_lora(case: Case) -> Checks:
    """The second step, in which neither factor is zero and the reference differs from the actor."""
    first = case.grpo("lora", ONE, f"{LORA} --steps 1")
    second = case.resumed(first, "lora-resumed", TP_AND_PP, LORA)
    actor, trained = case.adapted(first / "adapter"), case.adapted(second / "adapter")
    base = case.load(case.model)
    due = replay(actor, base, read_groups(second, 2))
    yield compare(f"LoRA in PEFT, {TP_AND_PP[1]}", second, 2, due, actor, trained)
    sample = samples_of(second, 2)[0]
    with torch.no_grad():
        models = [trained, case.load(second / "model"), base]
        adapted, merged, plain = (logprobs(model, sample) for model in models)
    gap, moved = float((merged - adapted).abs().max()), float((plain - adapted).abs().max())
    measured = f"adapter/ and model/: log-probs {gap:.1e} apart, and {moved:.1e} from the base's"
    yield gap <= LOGPROB_LIMIT and moved > 100 * LOGPROB_LIMIT, measured


def check_scalars(case: Case) -> Checks:
    """A reward model that a run has trained, then as PPO's reward and as its critic with LoRA."""
    rater, out, graph = (case.folder / name for name in ["rater", "ppo", "ppo.toml"])
    flags = "--data graphs/data/review_pairs.jsonl --steps 2 --set pairs_per_step=2 --set lr=0.02"
    case.command(f"run bradley_terry {flags} --out {rater}", LAYOUTS[1])
    rater /= "model"
    graph.write_text(PPO)
    flags = f"""--data {case.data} --reward model:{rater} --set critic_model={rater} --steps 1
        --set prompts_per_step=3 --set max_new_tokens=5 --set lora_rank=2"""
    case.command(f"run {graph} {flags} --out {out}", TP_AND_PP)

    # For some families transformers has no classifier, and loads only the body.
    if case.family.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        body = case.load(rater, Classifier).base_model
    else:
        body = case.load(rater, AutoModel)
    head = load_file(rater / "model.safetensors")["score.weight"][0]
    tokenizer: Any = AutoTokenizer.from_pretrained(rater)

    def scores(ids: list[int]) -> Tensor:
        with torch.no_grad():
            states: Tensor = body(torch.tensor([ids])).last_hidden_state[0]
        return states @ head

    gaps, values = [], []
    for line in read_lines(out / "rollouts.jsonl"):
        turns = {"user": PROMPTS[line["row"]], "assistant": line["response"]}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        gaps.append(
            scores(tokenizer.apply_chat_template(messages)["input_ids"])[-1] - line["reward"]
        )
        prompt = line["prompt_ids"]
        values.append(scores(prompt + line["response_ids"][:-1])[len(prompt) - 1 :])
    metrics, every_value = read_lines(out / "metrics.jsonl")[0], torch.cat(values)
    gap, spread = float(torch.stack(gaps).abs().max()), float(every_value.std())
    yield gap <= LOGPROB_LIMIT < spread / 100, f"as a reward model: scores {gap:.1e} apart"
    gap = abs(metrics["first_value"] - float(every_value.mean()))
    learns = metrics["update_critic/grad_norm"] > 0
    yield gap <= LOGPROB_LIMIT and learns, f"as a critic: mean values {gap:.1e} apart"


def check_plan(case: Case) -> Checks:
    words = f"plan grpo --data {case.data} {GRPO} --devices cpu:2 --json"
    plan = json.loads(case.command(words))
    seconds, peak = plan["predicted_seconds"], plan["predicted_peak_bytes"]
    size = (case.model / "model.safetensors").stat().st_size
    yield seconds > 0 and peak > size, f"the planner predicts {seconds:.1e} s and {peak} bytes"


def check_gpus(case: Case) -> Checks:
    """On GPUs, or on the stand-ins for NVIDIA's libraries, if there are any."""
    if not (case.stand_ins or case.gpus):
        return
    layout = TP_AND_PP if case.stand_ins or case.gpus >= TP_AND_PP[0] else (1, "dp = 1")
    yield case.agrees(case.grpo("gpus", layout, gpus=True), f"CUDA, {layout[1]}")
    if not case.family.in_bf16:
        return
    run = case.grpo("bf16", (1, "dp = 1"), "--steps 1 --precision bf16", gpus=True)
    # What rounding does differs greatly between these models, so transformers' own error in bf16
    # sets the limits.
    actor, rounded = case.load(case.model), case.load(case.model).bfloat16()
    due, coarse = (replay(model, None, read_groups(run, 1)) for model in [actor, rounded])
    gap = float((torch.cat(coarse) - torch.cat(due)).abs().max())
    error, _ = worst_error(gradients_of(rounded), gradients_of(actor))
    what = f"CUDA, bf16, where transformers in bf16 is {gap:.1e} and {error:.1e} off"
    yield compare(what, run, 1, due, actor, case.load(run / "model"), (2 * gap, 2 * error))


CHECKS: dict[str, Callable[[Case], Checks]] = {
    "step": check_step,
    "layouts": check_layouts,
    "lora": check_lora,
    "scalars": check_scalars,
    "plan": check_plan,
    "gpus": check_gpus,
}


def verdicts(case: Case, checks: dict[str, Callable[[Case], Checks]]) -> Checks:
    for name, check in checks.items():
        try:
            yield from check(case)
        except (RuntimeError, ValueError, UserWarning) as error:
            yield False, f"{name}: {error}"


def add_gpu_flags(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--stand-ins", type=Path, help="what engine/cuda/host/libraries/build made")
    either.add_argument("--gpus", type=int, default=0, help="how many real GPUs there are")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    parser.add_argument("rows", nargs="*", default=list(FAMILIES))
    parser.add_argument("--checks", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    add_gpu_flags(parser)
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep models and runs")
    arguments, failed = parser.parse_args(), False
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    checks = {name: CHECKS[name] for name in arguments.checks}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows:
            case = Case(arguments, name, (arguments.keep or Path(scratch)) / name)
            for passed, measured in verdicts(case, checks):
                print("ok    " if passed else "FAILED", f"{name}: {measured}", flush=True)
                failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
