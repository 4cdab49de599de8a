//! What Gemma 4's config says of each layer's attention.

use rollgraph_error::Result;
use serde_json::json;

use crate::config::Config;
use crate::op::{Attention, AttentionHeads};
use crate::rope::{Rope, RopeDefaults};

/// One layer's attention.
pub(super) struct Layer {
    pub(super) attention: Attention,
    pub(super) rope: Rope,
    /// Whether the values come from the keys' linear module.
    pub(super) values_are_keys: bool,
}

pub(super) fn layers(config: Config) -> Result<Vec<Layer>> {
    let Some(window) = config.sliding_window(512)? else {
        return Err(config.unsupported("sliding_window"));
    };
    let mut windows = config.layer_windows(Some(window), |layer| !(layer + 1).is_multiple_of(6))?;
    // transformers gives the last layer full attention, whatever the config says.
    windows.iter_mut().rev().take(1).for_each(|window| *window = None);
    let key = "num_kv_shared_layers";
    let shared = config.number(key)?.unwrap_or(0.0) as usize;
    let first_shared = windows.len().saturating_sub(shared);
    let k_eq_v = config.flag("attention_k_eq_v", false)?;

    let mut layers = Vec::<Layer>::new();
    for (index, window) in windows.into_iter().enumerate() {
        let is_full = window.is_none();
        let heads = heads(config, index, is_full, k_eq_v)?;
        let mut attention = Attention { scale: Some(1.0), ..Attention::new(heads, window) };
        if index >= first_shared {
            let is_alike = |own: &Layer| own.attention.sliding_window == window;
            let source = layers[..first_shared].iter().rposition(is_alike);
            attention.kv_source = source.filter(|source| layers[*source].attention.heads == heads);
            if attention.kv_source.is_none() {
                let what = "so few that each has an earlier layer of its type and heads to read";
                return Err(config.malformed(key, what));
            }
        }
        let rope = rope(config, is_full, heads.head_dim)?;
        layers.push(Layer { attention, rope, values_are_keys: k_eq_v && is_full });
    }
    Ok(layers)
}

/// Published configs give the full-attention layers' heads by keys of their own. transformers writes
/// an object for each layer that differs instead.
fn heads(config: Config, layer: usize, is_full: bool, k_eq_v: bool) -> Result<AttentionHeads> {
    let usual = config.attention_heads(config.size_or("num_attention_heads", 8)?, 4, 256)?;
    let Some(by_layer) = config.get("per_layer_config") else {
        let kv_key = k_eq_v.then_some("num_global_key_value_heads");
        let global = AttentionHeads { head_dim: 512, ..usual };
        return if is_full {
            config.heads_by(kv_key, "global_head_dim", global)
        } else {
            Ok(usual)
        };
    };
    let malformed = || config.malformed("per_layer_config", "an object for each of some layers");
    let mut by_layer = by_layer.as_object().ok_or_else(malformed)?.iter();
    let Some((_, own)) = by_layer.find(|(index, _)| index.parse() == Ok(layer)) else {
        return Ok(usual);
    };
    let known = ["head_dim", "num_key_value_heads"];
    let mut keys = own.as_object().ok_or_else(malformed)?.keys();
    if let Some(key) = keys.find(|key| !known.contains(&key.as_str())) {
        let hint = "in `per_layer_config`, only `head_dim` and `num_key_value_heads` are";
        return Err(config.within(own).unsupported(key).hint(hint));
    }
    config.within(own).heads_by(Some("num_key_value_heads"), "head_dim", usual)
}

fn rope(config: Config, is_full: bool, head_dim: usize) -> Result<Rope> {
    let default = json!({
        "full_attention":
            {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {},
    });
    let by_type = config.within(config.get("rope_parameters").unwrap_or(&default));
    let key = if is_full { "full_attention" } else { "sliding_attention" };
    if by_type.get(key).is_none() {
        return Err(config.malformed("rope_parameters", &format!("an object with `{key}`")));
    }
    let theta = config.number("rope_theta")?.unwrap_or(10_000.0);
    by_type.section(key).rope_within(config, head_dim, RopeDefaults::whole(theta))
}
