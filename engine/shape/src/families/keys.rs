//! The groups of config keys that several families read alike: heads, windows and multipliers.

use rollgraph_error::Result;
use serde_json::Value;

use crate::config::Config;
use crate::op::AttentionHeads;

const HEAD_DIM_MAX: usize = 4096;

/// transformers' names for GELU in its tanh approximation.
pub(super) const TANH_GELU: &[&str] = &["gelu_pytorch_tanh", "gelu_new", "gelu_fast"];

/// Granite's four constant factors.
#[derive(Clone, Copy)]
pub(super) struct Multipliers {
    /// Multiplies the embeddings.
    pub(super) embedding: f32,
    /// Multiplies attention's scores, in place of `1 / √head_dim`.
    pub(super) attention: Option<f32>,
    /// Multiplies each branch before it joins the residual stream.
    pub(super) residual: f32,
    /// Multiplies the vocabulary's logits.
    pub(super) logits: f32,
}

impl Default for Multipliers {
    fn default() -> Self {
        Self { embedding: 1.0, attention: None, residual: 1.0, logits: 1.0 }
    }
}

impl Config<'_> {
    /// The multipliers of a config of Granite's, all of which are 1 by default.
    pub(super) fn granite_multipliers(self) -> Result<Multipliers> {
        let factor = |key| self.positive(key).map(|factor| factor.unwrap_or(1.0));
        Ok(Multipliers {
            embedding: factor("embedding_multiplier")? as f32,
            attention: Some(factor("attention_multiplier")? as f32),
            residual: factor("residual_multiplier")? as f32,
            logits: factor("logits_scaling")?.recip() as f32,
        })
    }

    /// `num_heads` query heads, with the config's `num_key_value_heads` and `head_dim`. The defaults are
    /// what the family's config class in transformers takes for a missing key. If `default_kv_heads`
    /// does not divide `num_heads`, or the key is null, each query head has its own KV head.
    pub(super) fn attention_heads(
        self,
        num_heads: usize,
        default_kv_heads: usize,
        default_head_dim: usize,
    ) -> Result<AttentionHeads> {
        let key = "num_key_value_heads";
        let has_default = !self.is_null(key) && num_heads.is_multiple_of(default_kv_heads);
        let num_kv_heads = if has_default { default_kv_heads } else { num_heads };
        let default = AttentionHeads { num_heads, num_kv_heads, head_dim: default_head_dim };
        self.heads_by(Some(key), "head_dim", default)
    }

    /// `default`, with the KV heads and the size of a head that these keys give.
    pub(super) fn heads_by(
        self,
        kv_key: Option<&str>,
        dim_key: &str,
        default: AttentionHeads,
    ) -> Result<AttentionHeads> {
        let AttentionHeads { num_heads, mut num_kv_heads, head_dim } = default;
        if let Some(key) = kv_key {
            num_kv_heads = self.size_or(key, num_kv_heads)?;
            if !num_heads.is_multiple_of(num_kv_heads) {
                return Err(self.malformed(key, "a divisor of `num_attention_heads`"));
            }
        }
        let head_dim = self.size_or(dim_key, head_dim)?;
        if head_dim == 0 || head_dim > HEAD_DIM_MAX || !head_dim.is_multiple_of(2) {
            return Err(self.malformed(dim_key, &format!("an even number up to {HEAD_DIM_MAX}")));
        }
        Ok(AttentionHeads { num_heads, num_kv_heads, head_dim })
    }

    /// The soft cap under `key`. A missing key means `default`, and a null means no cap.
    pub(super) fn soft_cap(self, key: &str, default: Option<f32>) -> Result<Option<f32>> {
        let cap = self.positive(key)?.map(|cap| cap as f32);
        Ok(cap.or(default.filter(|_| !self.is_null(key))))
    }

    /// The config's `sliding_window`. A missing key means `default`, and a null means no window.
    pub(super) fn sliding_window(self, default: usize) -> Result<Option<usize>> {
        let key = "sliding_window";
        (!self.is_null(key)).then(|| self.size_or(key, default)).transpose()
    }

    /// Each layer's sliding window: `window` where `layer_types` says so, or, without that key, where
    /// `slides_by_default` holds of the layer's index.
    pub(super) fn layer_windows(
        self,
        window: Option<usize>,
        slides_by_default: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let layers = 0..self.layers("num_hidden_layers")?;
        let Some(types) = self.get("layer_types") else {
            return Ok(layers.map(|layer| window.filter(|_| slides_by_default(layer))).collect());
        };
        let of_layer = |layer: usize| match types.get(layer).and_then(Value::as_str) {
            Some("full_attention") => Ok(None),
            Some("sliding_attention") if window.is_some() => Ok(window),
            _ => Err(self.unsupported("layer_types").hint(
                "each layer needs `full_attention`, or `sliding_attention` with a `sliding_window` \
                 and, in a family that has the key, `use_sliding_window`",
            )),
        };
        layers.map(of_layer).collect()
    }
}
