//! The sizes and options that define a model.

use crate::Lora;
use crate::tensors::Catalogue;

/// A decoder-only transformer.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// GPT-2's block (layer norm, GELU, learned positions) rather than Llama's.
    pub gpt2: bool,
    /// Tokens in the vocabulary.
    pub vocab: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// The width of the feed-forward block.
    pub ffn: usize,
    /// The longest sequence.
    pub positions: usize,
    /// Added to the variance in norms.
    pub norm_epsilon: f32,
    /// Radians that each pair of a head's values turns for each position; empty for GPT-2.
    pub rotary: Vec<f32>,
    /// Each layer's sliding window.
    pub windows: Vec<Option<usize>>,
    /// What follows the last layer.
    pub head: Head,
    /// The token that a classifier skips at the end of a text.
    pub padding: Option<u32>,
    pub(crate) lora: Option<Lora>,
    pub(crate) packs_moments: bool,
    pub(crate) has_frozen: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) out_bias: bool,
    pub(crate) ffn_bias: bool,
    pub(crate) qk_norm: bool,
    pub(crate) catalogue: Catalogue,
}

/// What a model is loaded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Next-token probabilities.
    Language,
    /// One value a token. A language model gets a new head for it.
    Value,
    /// The checkpoint's own classification head, of this many labels.
    Classify(usize),
    /// A classifier's own head or, for a language model, a new one. It may have to have this many
    /// outputs; a new one has one otherwise.
    Reward(Option<usize>),
}

/// The last projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// To the vocabulary.
    Vocabulary {
        /// It is the input embedding.
        tied: bool,
    },
    /// To a few numbers.
    Scalars {
        /// How many.
        outputs: usize,
        /// The checkpoint has no such head, so it starts at zero.
        fresh: bool,
    },
}

impl Architecture {
    /// Whether its head gives a few numbers, not the vocabulary's logits.
    pub fn has_scalars(&self) -> bool {
        matches!(self.head, Head::Scalars { .. })
    }

    /// Transformer layers.
    pub fn layers(&self) -> usize {
        self.windows.len()
    }
}
