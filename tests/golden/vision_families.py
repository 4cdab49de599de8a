"""Holds each tiny vision-language model against transformers and PEFT, and fails if they differ.

`python tests/golden/vision_families.py ROLLGRAPH [MODEL...]` makes the checks of `families.py` on
prompts with images, once with a frozen vision tower and once with a trained one.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import families
import torch
from families import LOGPROB_LIMIT, ONE, PPO, TP_AND_PP, Case, Checks, Layout
from family_table import Family
from image_files import FIXTURES, FOLDER, encode, opened
from reference import read_lines
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForImageTextToText, AutoTokenizer, logging

MODELS = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5_vl"]
ROWS = [
    ("Two and three?", ["rgb.png"]),
    ("The film was good, and", []),
    ("There are ten apples.", ["large.png", "thin.png"]),
]
# With five replicas, some have no prompt, and must still take part in the tower's collectives.
LAYOUTS: tuple[Layout, ...] = ((2, "cp = 2, zero = 3"), (5, "dp = 5, zero = 2"))
TOWER_MODULES = (".visual.", ".vision_model.", ".connector.")


class VisionCase(Case):
    """A tiny checkpoint, and its runs on `ROWS`."""

    def __init__(self, arguments: Any, name: str, folder: Path, trains_tower: bool) -> None:
        self.binary, self.stand_ins = arguments.rollgraph, arguments.stand_ins
        self.gpus = arguments.gpus
        self.folder, self.model = folder, FIXTURES / "models" / name
        self.family = Family(name, layouts=LAYOUTS, auto=AutoModelForImageTextToText)
        self.trains_tower = trains_tower
        self.inputs, lines = [], []
        for text, files in ROWS:
            parts = [{"type": "image"} for _ in files] + [{"type": "text", "text": text}]
            messages = [{"role": "user", "content": parts}]
            paths = [FOLDER / file for file in files]
            self.inputs.append(encode(self.model, messages, [opened(path) for path in paths]))
            row = {"prompt": messages, "images": [str(path) for path in paths]}
            lines.append(json.dumps(row | {"chosen": "Good.", "rejected": "Bad!"}) + "\n")
        folder.mkdir(parents=True)
        self.data = folder / "data.jsonl"
        self.data.write_text("".join(lines))

    def command(self, words: str, layout: Layout | None = None, gpus: bool = False) -> str:
        words += " --set train_vision_tower=true" if self.trains_tower else ""
        return super().command(words, layout, gpus)

    def load(self, folder: Path, auto: Any = None) -> Any:
        """A model that takes ids alone, and finds the images of the prompt that they start with."""
        model = super().load(folder, auto)
        for key, parameter in model.named_parameters():
            if any(module in f".{key}" for module in TOWER_MODULES):
                parameter.requires_grad_(self.trains_tower)
        body = model if auto is AutoModel else model.model
        # A random model may sample the placeholder, which is then text. So an id beyond the
        # vocabulary marks the images.
        placeholder, marker = body.config.image_token_id, body.config.text_config.vocab_size
        body.config.image_token_id = body.image_token_id = marker
        body.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: args[0].masked_fill(args[0] == marker, placeholder)
        )

        def add_images(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            ids = (args[0] if args else kwargs["input_ids"]).clone()
            inputs = self.inputs_of(ids[0].tolist())
            prompt = ids[:, : inputs["input_ids"].shape[1]]
            prompt[prompt == placeholder] = marker
            pixels = {key: own for key, own in inputs.items() if key.startswith(("pixel", "image"))}
            if "image_grid_thw" in pixels:
                pixels["mm_token_type_ids"] = (ids == marker).int()
            return (), kwargs | pixels | {"input_ids": ids}

        body.register_forward_pre_hook(add_images, with_kwargs=True)
        return model

    def inputs_of(self, ids: list[int]) -> dict[str, Any]:
        for inputs in self.inputs:
            # A reward model's text is tokenised as a whole, which may change the prompt's last token.
            prompt = inputs["input_ids"][0, :-1].tolist()
            if ids[: len(prompt)] == prompt:
                return inputs
        raise ValueError("a prompt has other ids than transformers' processor gives")


def check_tower(case: VisionCase) -> Checks:
    """The export has a tower that has moved if it was trained, and is the original's if not."""
    before, after = (case.load(own).state_dict() for own in [case.model, case.first / "model"])
    keys = [key for key in before if any(module in key for module in TOWER_MODULES)]
    moved = sum(not before[key].equal(after[key]) for key in keys)
    passed = moved == (len(keys) if case.trains_tower else 0)
    yield passed, f"{moved} of the tower's {len(keys)} tensors have moved"


def check_scalars(case: VisionCase) -> Checks:
    """A reward model that a run has trained on images, then as PPO's reward and as its critic."""
    rater, out, graph = (case.folder / name for name in ["rater", "ppo", "ppo.toml"])
    flags = f"--data {case.data} --steps 2 --set pairs_per_step=3 --set lr=0.02"
    case.command(f"run bradley_terry {flags} --out {rater}", ONE)
    rater /= "model"
    graph.write_text(PPO)
    flags = f"""--data {case.data} --reward model:{rater} --set critic_model={rater} --steps 1
        --set prompts_per_step=3 --set max_new_tokens=5 --set lora_rank=2"""
    case.command(f"run {graph} {flags} --out {out}", TP_AND_PP)

    body = case.load(rater, AutoModel)
    head = load_file(rater / "model.safetensors")["score.weight"][0]
    tokenizer: Any = AutoTokenizer.from_pretrained(rater)

    @torch.no_grad()
    def scores(ids: list[int]) -> Any:
        return body(torch.tensor([ids])).last_hidden_state[0] @ head

    gaps, values, opening = [], [], "<|im_start|>assistant\n"
    for line in read_lines(out / "rollouts.jsonl"):
        prompt = line["prompt_ids"]
        reply = tokenizer.encode(f"{opening}{line['response']}<|im_end|>\n")
        gaps.append(scores(prompt[: -len(tokenizer.encode(opening))] + reply)[-1] - line["reward"])
        values.append(scores(prompt + line["response_ids"][:-1])[len(prompt) - 1 :])
    metrics, every_value = read_lines(out / "metrics.jsonl")[0], torch.cat(values)
    gap, spread = float(torch.stack(gaps).abs().max()), float(every_value.std())
    yield gap <= LOGPROB_LIMIT < spread / 100, f"as a reward model: scores {gap:.1e} apart"
    gap = abs(metrics["first_value"] - float(every_value.mean()))
    learns = metrics["update_critic/grad_norm"] > 0
    yield gap <= LOGPROB_LIMIT and learns, f"as a critic: mean values {gap:.1e} apart"


CHECKS: dict[str, Any] = families.CHECKS | {"tower": check_tower, "scalars": check_scalars}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--checks", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    families.add_gpu_flags(parser)
    arguments, failed = parser.parse_args(), False
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    checks = {name: CHECKS[name] for name in arguments.checks}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            for tower in ["frozen", "trained"]:
                case = VisionCase(arguments, name, Path(scratch, name, tower), tower == "trained")
                for passed, measured in families.verdicts(case, checks):
                    verdict = "ok    " if passed else "FAILED"
                    print(verdict, f"{name}, {tower} tower: {measured}", flush=True)
                    failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
