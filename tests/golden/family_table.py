"""A tiny random model of each family, as transformers makes it. `families.py` checks every row."""

import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TOKENIZER = Path(__file__).resolve().parents[1] / "fixtures" / "models" / "llama"

# Nothing is a multiple of a vector's lanes, and two ranks divide the heads and layers unevenly.
SIZES: dict[str, Any] = {
    "vocab_size": 301,
    "hidden_size": 36,
    "intermediate_size": 43,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 3,
    "pad_token_id": 3,
}


@dataclass(frozen=True)
class Family:
    """A row of the table."""

    model_type: str
    # The config's keys, over `SIZES`.
    keys: dict[str, Any] = field(default_factory=dict)
    # More layouts than dp, tp and pp: a number of devices, and the keys of a placement's node.
    layouts: tuple[tuple[int, str], ...] = ()
    # For a multimodal checkpoint, its own keys. `keys` then go under its `text_config`.
    outer: dict[str, Any] | None = None
    # The class that loads it.
    auto: Any = AutoModelForCausalLM

    def config(self) -> Any:
        keys = SIZES | self.keys
        if self.outer is not None:
            keys = self.outer | {"text_config": keys}
        return AutoConfig.for_model(self.model_type, **keys)


def rope(kind: str, **keys: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **keys}}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
UNTRUNCATED_YARN = rope(
    "yarn",
    factor=8.0,
    original_max_position_embeddings=64,
    truncate=False,
    beta_fast=8.0,
    beta_slow=0.5,
    mscale=1.0,
    mscale_all_dim=0.4,
)

FAMILIES: dict[str, Family] = {
    "qwen2_yarn": Family("qwen2", YARN),
    "qwen3_yarn": Family("qwen3", {"head_dim": 10, **UNTRUNCATED_YARN}),
}


def randomize(name: str, model: Any) -> None:
    """Gives every tensor values that show in the outputs, as a new model's zeros and ones do not."""
    torch.manual_seed(zlib.crc32(name.encode()))
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if not tensor.is_floating_point() or not tensor.isfinite().all():
                continue
            if key.endswith("bias"):
                tensor.normal_(0.0, 0.2)
            elif tensor.dim() == 1:
                tensor.normal_(1.0, 0.2)
            else:
                tensor.normal_(0.0, 0.25)


def write(name: str, folder: Path) -> None:
    """Saves the model of a row in bf16, with a tokenizer."""
    family = FAMILIES[name]
    model = family.auto.from_config(family.config())
    randomize(name, model)
    model.to(torch.bfloat16).save_pretrained(folder)
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(TOKENIZER / file, folder)
