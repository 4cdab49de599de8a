"""Holds the reading of FP8 and MXFP4 checkpoints against transformers' own dequantisation.

From the repository's root: `python tests/golden/published.py ROLLGRAPH`, where ROLLGRAPH is the binary.
Each tiny checkpoint goes through a step that changes nothing, and its export must be the plain model
that transformers makes of it. It needs compressed-tensors. With `--fixtures`, it also writes a few
tensors of each checkpoint, with transformers' values, to tests/fixtures/quantized.
"""

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from adapters import train
from reference import load
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
    logging,
)

TOKENIZER = Path("tests/fixtures/models/qwen2")
FIXTURES = Path("tests/fixtures/quantized")
SIZES = {
    "vocab_size": 301,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "eos_token_id": 3,
    "pad_token_id": 3,
}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3}
# A tensor of each kind that the fixtures keep, with its scales.
KEPT = ("layers.0.self_attn.k_proj.", "layers.0.mlp.experts.down_proj")


@dataclass
class Format:
    model_type: str
    config: dict[str, Any]
    # The rows and columns that share a scale in FP8. 0 is all of them.
    block: tuple[int, int] = (0, 0)


def compressed(strategy: str, **weights: Any) -> dict[str, Any]:
    weights |= {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


BLOCKS = {"quant_method": "fp8", "weight_block_size": [8, 16]}
FORMATS = {
    "fp8_block": Format("qwen3", BLOCKS, (8, 16)),
    "fp8_ue8m0": Format("qwen3", BLOCKS | {"scale_fmt": "ue8m0"}, (8, 16)),
    "fp8_tensor": Format("qwen3", {"quant_method": "fp8", "weight_block_size": None}),
    "fp8_experts": Format("qwen3_moe", BLOCKS, (8, 16)),
    "compressed_tensor": Format("llama", compressed("tensor")),
    "compressed_channel": Format("llama", compressed("channel"), (1, 0)),
    # The last blocks are cut short.
    "compressed_block": Format("llama", compressed("block", block_structure=[12, 24]), (12, 24)),
    "mxfp4": Format("gpt_oss", {"quant_method": "mxfp4"}),
}


def random_bytes(*shape: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def in_fp8(name: str, shape: torch.Size, form: Format) -> dict[str, Tensor]:
    """Random codes, any but NaN, and their scales."""
    codes = random_bytes(*shape)
    codes[codes % 128 == 127] = 0
    grid = [-(-size // (block or size)) for size, block in zip(shape, form.block, strict=True)]
    scales = (torch.rand(grid) + 0.5) / 2000
    if form.config.get("scale_fmt") == "ue8m0":
        scales = random_bytes(*grid, low=114, high=119).view(torch.float8_e8m0fnu)
    is_compressed = form.config["quant_method"] == "compressed-tensors"
    if form.block == (0, 0):
        scales = scales.reshape([1] if is_compressed else [])
    ending = "_scale" if is_compressed else "_scale_inv"
    return {name: codes.view(torch.float8_e4m3fn), name + ending: scales}


def in_mxfp4(name: str, shape: torch.Size) -> dict[str, Tensor]:
    experts, inputs, outputs = shape
    return {
        f"{name}_blocks": random_bytes(experts, outputs, inputs // 32, 16),
        f"{name}_scales": random_bytes(experts, outputs, inputs // 32, low=119, high=124),
    }


def publish(form: Format, folder: Path) -> None:
    """Writes a tiny random checkpoint in `form`."""
    torch.manual_seed(0)
    keys = {"qwen3_moe": EXPERTS | {"moe_intermediate_size": 32}, "gpt_oss": EXPERTS}
    config = AutoConfig.for_model(form.model_type, **SIZES, **keys.get(form.model_type, {}))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in TOKENIZER.glob("tokenizer*"):
        shutil.copy(file, folder)
    tensors: dict[str, Tensor] = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if form.config["quant_method"] == "mxfp4":
            is_expert = name.endswith("_proj")
            tensors |= in_mxfp4(name, values.shape) if is_expert else {name: values.clone()}
        elif name.endswith("_proj.weight"):
            tensors |= in_fp8(name, values.shape, form)
        else:
            tensors[name] = values.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    written = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(written | {"quantization_config": form.config}))


def dequantized(form: Format, folder: Path) -> dict[str, Tensor]:
    kinds = {
        "fp8": FineGrainedFP8Config,
        "mxfp4": Mxfp4Config,
        "compressed-tensors": CompressedTensorsConfig,
    }
    config = kinds[form.config["quant_method"]](dequantize=True)
    with warnings.catch_warnings():
        # It warns that only `dequantize` is taken from this config.
        warnings.simplefilter("ignore", UserWarning)
        return dict(load(folder, quantization_config=config).state_dict())


def write_fixture(form: Format, published: Path, due: dict[str, Tensor], folder: Path) -> None:
    def kept(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name in tensors if any(part in name for part in KEPT)]
        return {name: tensors[name].contiguous() for name in names}

    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": form.model_type, "quantization_config": form.config}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(kept(load_file(published / "model.safetensors")), folder / "model.safetensors")
    save_file(kept(due), folder / "expected.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--fixtures", action="store_true")
    arguments, failed = parser.parse_args(), False
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as temporary:
            form, folder, out = FORMATS[name], Path(temporary, name), Path(temporary, "run")
            publish(form, folder)
            due = dequantized(form, folder)
            if arguments.fixtures and name != "fp8_experts":
                write_fixture(form, folder, due, FIXTURES / name)
            flags = "--steps 1 --set lr=0 --set lora_rank=0 --set save_every=0"
            train(arguments.rollgraph, "sft", str(folder), out, flags)
            exported = load(out / "model")
            found = exported.state_dict()
            is_plain = not hasattr(exported.config, "quantization_config")
            equal = sum(torch.equal(found[key], values.float()) for key, values in due.items())
            passed = is_plain and equal == len(due) == len(found)
            print("ok    " if passed else "FAILED", f"{name}: {equal} of {len(due)} tensors equal")
            failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
