"""A tiny random model of each family, as transformers makes it. `families.py` checks every row."""

import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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
    # The endings of the names of tensors that get smaller values, or attention would be all but
    # one-hot.
    damped: tuple[str, ...] = ()
    # Whether its step is also compared in bf16.
    in_bf16: bool = True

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


def longrope(pairs: int, original: int, **keys: Any) -> dict[str, Any]:
    factors = {
        "short_factor": [1.0 + 0.2 * pair for pair in range(pairs)],
        "long_factor": [1.5 + 2.0 * pair for pair in range(pairs)],
    }
    return rope("longrope", **factors, **keys) | {"original_max_position_embeddings": original}


GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
QK_NORMS = ("q_norm.weight", "k_norm.weight")
SLIDING, FULL = "sliding_attention", "full_attention"
# As E2B and E4B are: embeddings for each layer, and layers that share keys and values.
SMALL_GEMMA4 = {
    "hidden_size": 24,
    "intermediate_size": 19,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "sliding_window": 7,
    "head_dim": 6,
    "global_head_dim": 12,
    "vocab_size_per_layer_input": 301,
    "hidden_size_per_layer_input": 5,
    "final_logit_softcapping": 4.0,
}
# As 31B is: the full-attention layers have fewer KV heads, whose keys serve as values.
LARGE_GEMMA4 = {
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 7,
    "head_dim": 6,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 11,
}
GEMMA4_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
}
# Under pp = 2, the second stage has no attention.
QWEN3_5: dict[str, Any] = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 12,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    **rope("default", partial_rotary_factor=0.5, mrope_section=[1, 1, 1], mrope_interleaved=True),
}
QWEN3_5_VISION: dict[str, Any] = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 5,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": SIZES["hidden_size"],
    "num_position_embeddings": 4,
}
EP = ((2, "dp = 2, ep = 2"), (4, "tp = 2, ep = 2, zero = 1"), (4, "ep = 2, zero = 3"))
QWEN3_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 9}
# The norm of a head that reads almost nothing magnifies rounding. With the usual epsilon,
# transformers' own log-probs of such a model can differ by 1e-4 between f32 and f64.
SMOOTH_QWEN3_5 = QWEN3_5 | {"rms_norm_eps": 1e-3}
QWEN3_5_MOE = SMOOTH_QWEN3_5 | QWEN3_MOE | {"shared_expert_intermediate_size": 13}

FAMILIES: dict[str, Family] = {
    "phi3": Family("phi3", {"sliding_window": 20, **longrope(2, 256, partial_rotary_factor=0.7)}),
    # Of the prompts, two stay short with their responses, and one is long.
    "phi3_long": Family("phi3", longrope(3, 60)),
    "olmo2": Family("olmo2", {"attention_bias": True}),
    "granite": Family("granite", {**GRANITE, "mlp_bias": True, "tie_word_embeddings": True}),
    "granite4": Family(
        "granitemoehybrid",
        {
            **GRANITE,
            "layer_types": [FULL] * 3,
            "num_local_experts": 0,
            "shared_intermediate_size": 29,
            "position_embedding_type": "rope",
            "mamba_n_heads": 2,
        },
    ),
    "gemma2": Family(
        "gemma2",
        {
            "head_dim": 10,
            "query_pre_attn_scalar": 7,
            "sliding_window": 7,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 4.0,
        },
        damped=("norm.weight", "q_proj.weight", "k_proj.weight"),
    ),
    # With five values in a layer's own embedding, bf16 can move one token's log-prob by a whole nat.
    # So bf16 is compared on the next row, which is too large to be a fixture.
    "gemma4": Family("gemma4_text", SMALL_GEMMA4, damped=QK_NORMS, in_bf16=False),
    "gemma4_wide": Family(
        "gemma4_text",
        SMALL_GEMMA4 | {"hidden_size_per_layer_input": 21},
        damped=(*QK_NORMS, "per_layer_input_gate.weight"),
    ),
    "gemma4_moe": Family(
        "gemma4_text", SMALL_GEMMA4 | GEMMA4_EXPERTS, EP, damped=QK_NORMS, in_bf16=False
    ),
    "gemma4_moe_wide": Family(
        "gemma4_text",
        SMALL_GEMMA4 | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 21},
        damped=(*QK_NORMS, "per_layer_input_gate.weight"),
    ),
    "gemma4_vision": Family(
        "gemma4", LARGE_GEMMA4, outer={"vision_config": GEMMA4_VISION}, damped=QK_NORMS
    ),
    "qwen2_yarn": Family("qwen2", YARN),
    "qwen3_yarn": Family("qwen3", {"head_dim": 10, **UNTRUNCATED_YARN}),
    "qwen3_5": Family(
        "qwen3_5",
        QWEN3_5 | {"tie_word_embeddings": True},
        outer={"vision_config": QWEN3_5_VISION, "tie_word_embeddings": True},
        auto=AutoModelForImageTextToText,
    ),
    "qwen3_5_text": Family(
        "qwen3_5_text", SMOOTH_QWEN3_5 | {"attention_bias": True, "linear_conv_kernel_dim": 3}
    ),
    "qwen3_5_moe": Family(
        "qwen3_5_moe",
        QWEN3_5_MOE,
        EP,
        outer={"vision_config": QWEN3_5_VISION},
        auto=AutoModelForImageTextToText,
    ),
    "qwen3_5_moe_text": Family("qwen3_5_moe_text", QWEN3_5_MOE, EP[:1]),
    "qwen3_moe": Family("qwen3_moe", {**QWEN3_MOE, "head_dim": 10, "mlp_only_layers": [1]}, EP),
    "granitemoe": Family(
        "granitemoe",
        {
            **EXPERTS,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
            "tie_word_embeddings": True,
        },
        EP,
    ),
    "gpt_oss": Family(
        "gpt_oss",
        {**EXPERTS, "head_dim": 10, "sliding_window": 8, "swiglu_limit": 2.0, **UNTRUNCATED_YARN},
        EP,
    ),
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
            elif key.endswith("A_log"):
                # Some heads forget within a token or two, and others remember a whole prompt.
                tensor.copy_(torch.linspace(-5.0, 1.0, len(tensor)))
            elif tensor.dim() == 1:
                tensor.normal_(1.0, 0.2)
            else:
                tensor.normal_(0.0, 0.25)
            # Qwen3.5 adds one to these weights, so this gives them the other families' scale.
            if name.startswith("qwen3_5") and key.endswith("layernorm.weight"):
                tensor -= 1.0
            if key.endswith(FAMILIES[name].damped):
                tensor *= 0.4


def write(name: str, folder: Path) -> None:
    """Saves the model of a row in bf16, with a tokenizer."""
    family = FAMILIES[name]
    model = family.auto.from_config(family.config())
    randomize(name, model)
    model.to(torch.bfloat16).save_pretrained(folder)
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(TOKENIZER / file, folder)
