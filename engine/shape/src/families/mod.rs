//! The model families. Each has a function that writes its blocks from a Hugging Face `config.json`, and
//! a line in [`FAMILIES`]. An option that would change the arithmetic, and that a family does not
//! implement, is refused by name.

mod gemma3;
mod gpt2;
mod keys;
mod llama;

use rollgraph_error::{Error, Result};
use serde_json::Value;

use crate::architecture::Architecture;
use crate::config::Config;
use crate::head::{Head, Purpose};
use crate::multimodal::{MULTIMODAL, Multimodal, text_config};

struct Family {
    /// The config's `model_type`.
    model_type: &'static str,
    /// What transformers takes for a missing `tie_word_embeddings`.
    tied: bool,
    build: fn(Config, Head) -> Result<Architecture>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "llama", tied: false, build: llama::llama },
    Family { model_type: "mistral", tied: false, build: llama::mistral },
    Family { model_type: "qwen2", tied: false, build: llama::qwen2 },
    Family { model_type: "qwen3", tied: false, build: llama::qwen3 },
    Family { model_type: "smollm3", tied: true, build: llama::smollm3 },
    Family { model_type: "gemma3_text", tied: true, build: gemma3::gemma3 },
    Family { model_type: "gpt2", tied: true, build: gpt2::gpt2 },
];

/// The `model_type` of every language model that [`Architecture::from_config`] reads.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|family| family.model_type)
}

/// Whether a `config.json` makes the embeddings serve as the head, by its key or its family's default.
pub fn ties_embeddings(config: &Value) -> bool {
    let set = [config, text_config(config)].map(|keys| keys["tie_word_embeddings"].as_bool());
    set[0].or(set[1]).unwrap_or_else(|| family_of(config).is_some_and(|family| family.tied))
}

/// The family of the language model of a `config.json`.
fn family_of(config: &Value) -> Option<&'static Family> {
    let text_type = Multimodal::of(config).map(|whole| whole.text_type);
    let model_type = text_type.or(config["model_type"].as_str())?;
    FAMILIES.iter().find(|family| family.model_type == model_type)
}

impl Architecture {
    /// The model that a `config.json` describes, with the head that `purpose` needs.
    pub fn from_config(config: &Value, purpose: Purpose) -> Result<Self> {
        let config = Config(config);
        let model_type = config.text("model_type")?.unwrap_or("(none)");
        config.refuse_if_set(&["quantization_config", "add_cross_attention", "pruned_heads"])?;
        let text = Config(text_config(config.0));
        if !text.flag("is_causal", true)? {
            return Err(text.unsupported("is_causal"));
        }
        let Some(family) = family_of(config.0) else {
            let multimodal = MULTIMODAL.iter().map(|whole| whole.model_type);
            let supported = Vec::from_iter(model_types().chain(multimodal)).join(", ");
            return Err(Error::input(format!("the architecture `{model_type}` is not supported"))
                .hint(format!("the supported values of `model_type` are {supported}")));
        };
        if !text.0.is_object() {
            return Err(config.malformed("text_config", "an object"));
        }
        text.require("model_type", &[family.model_type, model_type])?;
        let tied = text.flag("tie_word_embeddings", family.tied)?;
        let head = Head::of(config, purpose, config.flag("tie_word_embeddings", tied)?)?;
        let padding = text.get("pad_token_id").and_then(Value::as_u64);
        let padding = padding.and_then(|id| id.try_into().ok());
        let mut architecture = Self { padding, ..(family.build)(text, head)? };
        if Multimodal::of(config.0).is_some() {
            architecture.nest_names();
        }
        Ok(architecture)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::op::Op;

    #[test]
    fn smollm3_s_keys_choose_the_layers_that_rotate_and_those_that_slide() {
        let (full, sliding) = ("full_attention", "sliding_attention");
        // Each layer has an `r` for rotary embeddings and a `w` for a window.
        for (change, expected) in [
            (json!({}), ["r", "r", "r", "w"]),
            (json!({"use_sliding_window": false}), ["r", "r", "r", ""]),
            (json!({"sliding_window": null}), ["r", "r", "r", ""]),
            (json!({"no_rope_layer_interval": 2}), ["r", "w", "r", "w"]),
            (json!({"no_rope_layers": [0, 1, 1, 1, 0]}), ["w", "r", "r", "r"]),
            (json!({"layer_types": [sliding, full, full, full]}), ["rw", "r", "r", ""]),
        ] {
            let mut config = json!({"model_type": "smollm3", "hidden_size": 32, "vocab_size": 9,
                "num_attention_heads": 4, "intermediate_size": 8, "num_hidden_layers": 4,
                "use_sliding_window": true, "sliding_window": 8});
            config.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
            let architecture = Architecture::from_config(&config, Purpose::Language).unwrap();
            let found = architecture.layer_blocks().iter().map(|block| {
                let rotates = block.nodes().iter().any(|node| matches!(node.op, Op::Rope { .. }));
                let slides = block.attention().unwrap().sliding_window.is_some();
                "r".repeat(rotates.into()) + &"w".repeat(slides.into())
            });
            assert_eq!(Vec::from_iter(found), expected, "{change}");
        }
    }

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        for (change, named) in [
            (json!({"model_type": "gemma"}), "`gemma`"),
            (json!({"hidden_act": "relu"}), "`hidden_act` = \"relu\""),
            (json!({"rope_scaling": {"type": "dynamic", "factor": 4}}), "\"dynamic\""),
            (json!({"rope_parameters": {"rope_type": "dynamic"}}), "\"dynamic\""),
            (json!({"rope_parameters": {"full_attention": {}}}), "`full_attention`"),
            (json!({"rope_scaling": {}, "rope_parameters": {"rope_type": "axial"}}), "\"axial\""),
            (json!({"is_causal": false}), "`is_causal`"),
            (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
            (json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
            (json!({"num_key_value_heads": 3}), "`num_key_value_heads`"),
            (json!({"hidden_size": 0}), "`hidden_size`"),
            (json!({"num_hidden_layers": 1_000_000}), "`num_hidden_layers`"),
            (json!({"architectures": ["LlamaForSequenceClassification"]}), "causal language model"),
            (json!({"model_type": "gemma3_text", "final_logit_softcapping": 30}), "`final_logit_"),
            (
                json!({"model_type": "gemma3_text", "use_bidirectional_attention": true}),
                "`use_bidi",
            ),
            (json!({"model_type": "gemma3_text", "layer_types": ["chunked"]}), "`layer_types`"),
            (json!({"model_type": "smollm3", "no_rope_layers": [1]}), "`no_rope_layers`"),
            (json!({"model_type": "smollm3", "no_rope_layers": [1, "0"]}), "`no_rope_layers`"),
            (json!({"model_type": "smollm3", "no_rope_layer_interval": 0}), "`no_rope_layer_int"),
            (
                json!({"model_type": "smollm3", "sliding_window": 8,
                    "layer_types": ["full_attention", "sliding_attention"]}),
                "`layer_types`",
            ),
            (
                json!({"model_type": "gpt2", "n_layer": 1, "scale_attn_weights": false}),
                "`scale_attn_",
            ),
        ] {
            let mut config = json!({"model_type": "llama", "hidden_size": 32, "vocab_size": 9,
                "num_attention_heads": 4, "intermediate_size": 8, "num_hidden_layers": 2});
            assert!(Architecture::from_config(&config, Purpose::Language).is_ok());
            config.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
            let error = Architecture::from_config(&config, Purpose::Language).unwrap_err();
            assert!(error.to_string().contains(named), "{error}");
        }
    }
}
