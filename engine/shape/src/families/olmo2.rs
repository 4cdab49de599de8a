//! OLMo 2: a norm after each branch and none before it, and norms of queries and keys over all heads.

use rollgraph_error::Result;
use rollgraph_numerics::{Activation, NormKind};

use super::llama::{MLP, QKV};
use crate::architecture::Architecture;
use crate::builder::{Linear, Mlp, ModelBuilder, Sizes};
use crate::config::Config;
use crate::head::Head;
use crate::op::{Attention, Norm};
use crate::rope::RopeDefaults;

pub(super) fn olmo2(config: Config, head: Head) -> Result<Architecture> {
    config.require("hidden_act", &["silu", "swish"])?;
    let sizes = Sizes {
        vocab: config.size("vocab_size")?,
        hidden: config.size("hidden_size")?,
        positions: config.size_or("max_position_embeddings", 2048)?,
    };
    let num_heads = config.size("num_attention_heads")?;
    let heads = config.attention_heads(num_heads, num_heads, sizes.hidden / num_heads)?;
    let rope = config.rope(heads.head_dim, RopeDefaults::whole(10_000.0))?;
    let epsilon = config.number("rms_norm_eps")?.unwrap_or(1e-5) as f32;
    let norm = Norm { kind: NormKind::Rms, epsilon };
    let linear = Linear::new(config.flag("attention_bias", false)?);
    let mlp = Mlp {
        width: config.size("intermediate_size")?,
        activation: Activation::Silu,
        linear: Linear::new(false),
    };

    let mut model = ModelBuilder::new(sizes, |b| b.embedding("model.embed_tokens"));
    for layer in 0..config.layers("num_hidden_layers")? {
        model.layer(&format!("model.layers.{layer}."), |b, x| {
            let [q, k, v] = b.qkv_proj(x, QKV, heads, linear);
            let q = b.norm_across_heads(q, "self_attn.q_norm", norm);
            let k = b.norm_across_heads(k, "self_attn.k_norm", norm);
            let [q, k] = [q, k].map(|x| b.rope(x, &rope));
            let h = b.attention([q, k, v], Attention::new(heads, None));
            let h = b.o_proj(h, "self_attn.o_proj", linear);
            let h = b.norm(h, "post_attention_layernorm", norm);
            let x = b.add(x, h);

            let h = b.gated_mlp(x, MLP, mlp);
            let h = b.norm(h, "post_feedforward_layernorm", norm);
            b.add(x, h)
        });
    }
    Ok(model.finish(head, |b, x| b.norm(x, "model.norm", norm)))
}
