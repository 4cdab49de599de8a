//! Refuses the keys of a config that ask for arithmetic which its family does not do.
//!
//! [`Config`] notes each key that a family reads. Any other key that is switched on, and whose name
//! tells of arithmetic, is refused. The rest pass, since published configs carry many tools' notes.

use rollgraph_error::Result;
use serde_json::Value;

use crate::config::Config;

/// Words, between underscores, that only the names of arithmetic have.
const WORDS: &[&str] = &[
    "alibi",
    "bidirectional",
    "clip",
    "expert",
    "experts",
    "moe",
    "mscale",
    "multiplier",
    "mup",
    "qk",
    "rotary",
    "scaling",
    "sink",
    "sinks",
    "softcap",
    "softcapping",
    "swiglu",
];

/// Keys that change the arithmetic in some family, and have none of those words.
const KEYS: &[&str] = &[
    "attention_bias",
    "attention_chunk_size",
    "attention_k_eq_v",
    "attn_temperature_tuning",
    "hidden_size_per_layer_input",
    "kv_lora_rank",
    "layer_types",
    "lm_head_bias",
    "logit_scale",
    "mlp_bias",
    "no_rope_layers",
    "num_kv_shared_layers",
    "parallel_attn",
    "per_layer_config",
    "q_lora_rank",
    "query_pre_attn_scalar",
    "rope_interleave",
    "rope_interleaved",
    "scale_depth",
    "scale_emb",
    "sliding_window",
    "use_parallel_residual",
    "use_sliding_window",
];

/// Keys with one of those words that only repeat another key, or choose among equal kernels.
const HARMLESS: &[&str] = &[
    "expert_intermediate_size",
    "experts_implementation",
    "experts_per_token",
    "ffn_dim_multiplier",
];

impl Config<'_> {
    /// Fails if this object, or one within it that was read, has such a key.
    pub(crate) fn refuse_unread_keys(self) -> Result<()> {
        for (key, value) in self.0.as_object().into_iter().flatten() {
            // Many configs give a window that they do not use.
            let is_unused = key == "sliding_window" && self.0["use_sliding_window"] == false;
            if is_unused {
                continue;
            }
            if self.was_read(value) {
                self.within(value).refuse_unread_keys()?;
            } else if is_arithmetic(key) && !is_off(key, value) {
                return Err(self.unsupported(key).hint(
                    "this family is implemented without it; if the model was trained without it \
                     too, take the key out of a copy of the folder",
                ));
            }
        }
        Ok(())
    }
}

fn is_arithmetic(key: &str) -> bool {
    let has_word = key.split('_').any(|word| WORDS.contains(&word));
    KEYS.contains(&key) || has_word && !HARMLESS.contains(&key)
}

/// Whether `value` is the one with which `key` changes nothing.
fn is_off(key: &str, value: &Value) -> bool {
    let factors = ["factor", "multiplier", "pct", "scale", "scaling"];
    let is_factor = factors.iter().any(|end| key.ends_with(end));
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(if is_factor { 1.0 } else { 0.0 }),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(|item| item == "full_attention"),
        Value::Object(keys) => keys.is_empty(),
    }
}
