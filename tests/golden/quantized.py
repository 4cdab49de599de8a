"""Holds `quantize` against bitsandbytes and PEFT, prints how far they agree, and fails if they do not.

From the repository's root: `python tests/golden/quantized.py ROLLGRAPH [--model NAME]`, where ROLLGRAPH
is the binary. It needs bitsandbytes, whose CPU back end will do. With no model named, it replays a
QLoRA step of a tiny model in PEFT. With one, it measures how far NF4 moves that model's log-probs.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from adapters import GRPO, Checks, check_policy, train
from reference import Run, load, logprobs
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, logging

TINY = Path("tests/fixtures/models/qwen2")


def in_nf4(name: str | Path, nested: bool = False) -> Any:
    """A model as bitsandbytes quantises it, computing in f32."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.float32,
        bnb_4bit_use_double_quant=nested,
    )
    return load(name, quantization_config=config, device_map="cpu")


def check_qlora(binary: str, folder: Path) -> Checks:
    """A step on a bf16 checkpoint whose rows are whole blocks, as those of real models are."""
    base = folder / "base"
    shutil.copytree(TINY, base, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "initializer_range": 0.1}
    config = AutoConfig.from_pretrained(TINY, tie_word_embeddings=False, **sizes)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(base)
    return check_policy(binary, str(base), folder, "--set quantize=nf4", in_nf4)


def check_distance(binary: str, name: str, folder: Path) -> Checks:
    """The log-probs of responses that the quantised model sampled, beside the full model's."""
    out = folder / "run"
    sizes = "--set prompts_per_step=4 --set samples_per_prompt=2 --set max_new_tokens=64"
    idle = "--set lr=0 --set kl_coef=0 --set save_every=0 --set lora_targets=v_proj"
    train(binary, "grpo", name, out, f"{GRPO} {sizes} {idle} --steps 1 --set quantize=nf4")
    samples = [sample for group in Run(out).groups(1) for sample in group]

    @torch.no_grad()
    def scored(model: Any) -> torch.Tensor:
        return torch.cat([logprobs(model, sample) for sample in samples])

    full, theirs, nested = scored(load(name)), scored(in_nf4(name)), scored(in_nf4(name, True))
    ours = torch.tensor([logprob for sample in samples for logprob in sample.logprobs or []])
    own, plain, double = (float((each - full).abs().mean()) for each in [ours, theirs, nested])
    gap = float((ours - theirs).abs().max())
    distances = (
        f"over {len(full)} tokens, log-probs are on average {own:.5f} from the full model's; "
        f"those of bitsandbytes {plain:.5f}, and {double:.5f} with nested quantisation"
    )
    return [
        (0 < own <= 1.001 * plain, distances),
        (gap <= 1e-3, f"log-probs: at most {gap:.1e} from those of bitsandbytes"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model:
            checks = check_distance(arguments.rollgraph, arguments.model, Path(folder))
        else:
            checks = check_qlora(arguments.rollgraph, Path(folder))
    for passed, measured in checks:
        print("ok    " if passed else "FAILED", measured)
    sys.exit(int(not all(passed for passed, _ in checks)))


if __name__ == "__main__":
    main()
