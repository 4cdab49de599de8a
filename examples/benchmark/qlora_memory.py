"""Measures the peak memory of a GRPO step with QLoRA, on a random model of Qwen2.5-7B's shape.

python examples/benchmark/qlora_memory.py ROLLGRAPH [--layers N] [--export] [--folder DIR]

It writes the model in bf16, which takes 15 GB of disk, and runs `rollgraph run grpo` on it. The figure is
the process's peak resident set as Linux counts it, mapped files included. The run is stopped after its
step, unless `--export` lets it write `model/`, which takes 30 GB more. Needs numpy.
"""

import argparse
import json
import math
import os
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

LIMIT_BYTES = 8_000_000_000
HIDDEN, WIDTH, KV_WIDTH, VOCAB, LAYERS = 3584, 18944, 512, 152064, 28
PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 2, 32, 4, 8
# The weights repeat after this many, which is a prime, so that no two rows are alike.
PERIOD = 16_777_259


def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer = {
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "self_attn.o_proj.weight": (HIDDEN, HIDDEN),
        "mlp.gate_proj.weight": (WIDTH, HIDDEN),
        "mlp.up_proj.weight": (WIDTH, HIDDEN),
        "mlp.down_proj.weight": (HIDDEN, WIDTH),
    }
    for name, rows in [("q", HIDDEN), ("k", KV_WIDTH), ("v", KV_WIDTH)]:
        layer[f"self_attn.{name}_proj.weight"] = (rows, HIDDEN)
        layer[f"self_attn.{name}_proj.bias"] = (rows,)
    return {
        "model.embed_tokens.weight": (VOCAB, HIDDEN),
        **{f"model.layers.{i}.{name}": own for i in range(layers) for name, own in layer.items()},
        "model.norm.weight": (HIDDEN,),
        "lm_head.weight": (VOCAB, HIDDEN),
    }


def in_bf16(values: Any) -> Any:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype("<u2")


def write_weights(path: Path, layers: int) -> int:
    """Writes a safetensors file a piece at a time, and returns its number of weights."""
    header, total = {}, 0
    for name, shape in shapes(layers).items():
        end = total + math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [2 * total, 2 * end]}
        total = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = in_bf16(0.02 * np.random.default_rng(0).standard_normal(PERIOD, np.float32))
    at = 0
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes(layers).items():
            if name.endswith("norm.weight"):
                file.write(in_bf16(np.ones(shape)))
                continue
            left = math.prod(shape)
            while left:
                piece = noise[at : at + left]
                file.write(piece)
                left, at = left - len(piece), (at + len(piece)) % PERIOD
    return total


def write_model(folder: Path, layers: int) -> int:
    """Writes the model, with a tokenizer whose words are the numbers of its tokens."""
    folder.mkdir()
    config = {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }
    words = {str(token): token for token in range(VOCAB)}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "1"},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "0"}
    files = {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return write_weights(folder / "model.safetensors", layers)


def write_prompts(path: Path) -> None:
    tokens = np.random.default_rng(1).choice([1, 2, 3, 5, 7, 11, 13], (PROMPTS, PROMPT_TOKENS))
    path.write_text("".join(json.dumps({"prompt": " ".join(map(str, p))}) + "\n" for p in tokens))


def run(command: list[str], metrics: Path, to_the_end: bool) -> int:
    """Runs `command` until it has logged a step, or to its end. Returns its peak resident bytes."""
    process = subprocess.Popen(command)
    while True:
        pid, status, usage = os.wait4(process.pid, os.WNOHANG)
        if pid:
            if os.waitstatus_to_exitcode(status) > 0 or to_the_end and status:
                sys.exit("the run failed")
            return usage.ru_maxrss * 1024
        if not to_the_end and metrics.exists() and metrics.read_text().endswith("\n"):
            os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollgraph")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--export", action="store_true")
    parser.add_argument("--folder", help="where the temporary files go: a disk, not memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder or ".") as temporary:
        model, data, out = (Path(temporary, name) for name in ["model", "data.jsonl", "run"])
        weights = write_model(model, arguments.layers)
        write_prompts(data)
        params = {
            "quantize": "nf4",
            "lora_rank": 16,
            "prompts_per_step": PROMPTS,
            "samples_per_prompt": SAMPLES,
            "max_new_tokens": NEW_TOKENS,
            "min_new_tokens": NEW_TOKENS,
        }
        command = [arguments.rollgraph, "run", "grpo", "--steps", "1", "--memory", "8GB"]
        command += ["--model", str(model), "--data", str(data), "--out", str(out)]
        # Half of all responses end in an even number, so a group's rewards differ.
        command += ["--reward", "regex:[02468]$"]
        command += [word for name, own in params.items() for word in ["--set", f"{name}={own}"]]
        peak = run(command, out / "metrics.jsonl", arguments.export)
        step = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])
    print(
        f"{weights / 1e9:.2f} billion weights: a peak resident set of {peak / 1e9:.2f} GB, of which "
        f"tensors took {step['memory/peak_bytes'] / 1e9:.2f} GB; the step took "
        f"{step['time/step']:.0f} s, and its gradient has a norm of {step['grad_norm']:.3g}"
    )
    if not step["grad_norm"] > 0:
        sys.exit("the step had no gradient")
    if peak > LIMIT_BYTES:
        sys.exit("the peak is above 8 GB")


if __name__ == "__main__":
    main()
