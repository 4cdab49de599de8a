"""Writes the models that the hub does not serve as they are needed.

model_files.py gguf MODEL OUT     A Llama model as OUT/{f16,bf16,f32}.gguf, for llama.cpp
model_files.py shape MODEL OUT    Qwen2.5-1.5B's config with MODEL's tokenizer, and no weights
"""

import json
import re
import shutil
import sys
from pathlib import Path

import gguf
import huggingface_hub
import safetensors.torch

GGUF_TYPES = {
    "f16": gguf.GGMLQuantizationType.F16,
    "bf16": gguf.GGMLQuantizationType.BF16,
    "f32": gguf.GGMLQuantizationType.F32,
}
QWEN_1_5B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
}


def write_shape(model: Path, out: Path) -> None:
    for file in [*model.glob("*token*.json"), *model.glob("chat_template.jinja")]:
        shutil.copyfile(file, out / file.name)
    config = json.loads((model / "config.json").read_text())
    ends = {name: config[name] for name in ["bos_token_id", "eos_token_id"]}
    (out / "config.json").write_text(json.dumps(QWEN_1_5B | ends))


def write_gguf(model: Path, file: Path, kind: gguf.GGMLQuantizationType) -> None:
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "llama":
        sys.exit(f"error: {model} is a {config['model_type']} model, and only llama is converted")
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    head_dim = config.get("head_dim") or config["hidden_size"] // heads["q"]
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    add_tokenizer(writer, model, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.torch.load_file(model / "model.safetensors").items():
        values = tensor.float().numpy()
        if rotated := re.search(r"\.([qk])_proj\.", name):
            # llama.cpp rotates neighbours, and transformers the two halves of a head.
            halves = values.reshape(heads[rotated[1]], 2, head_dim // 2, -1)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        there = names.get_name(name, try_suffixes=[".weight", ".bias"])
        writer.add_tensor(there, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, model: Path, vocab_size: int) -> None:
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(index, f"<unused {index}>") for index in range(vocab_size)])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])


def main() -> None:
    action, name, out = sys.argv[1:]
    if not Path(name).is_dir():
        wanted = ["*.json", "*.jinja", "model.safetensors"]
        name = huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")
    if action == "shape":
        write_shape(Path(name), Path(out))
        return
    for label, kind in GGUF_TYPES.items():
        write_gguf(Path(name), Path(out, f"{label}.gguf"), kind)


if __name__ == "__main__":
    main()
