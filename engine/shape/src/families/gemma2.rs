//! Gemma 2: norms before and after each branch, GeGLU, a window in every other layer, and soft caps on
//! attention's scores and on the logits.

use rollgraph_error::Result;
use rollgraph_numerics::{Activation, NormKind};

use super::keys::TANH_GELU;
use super::llama::{MLP, QKV};
use crate::architecture::Architecture;
use crate::builder::{Linear, Mlp, ModelBuilder, Sizes};
use crate::config::Config;
use crate::head::Head;
use crate::op::{Attention, Norm};
use crate::rope::RopeDefaults;

pub(super) fn gemma2(config: Config, head: Head) -> Result<Architecture> {
    config.require("hidden_activation", TANH_GELU)?;
    let sizes = Sizes {
        vocab: config.size("vocab_size")?,
        hidden: config.size("hidden_size")?,
        positions: config.size_or("max_position_embeddings", 8192)?,
    };
    let heads = config.attention_heads(config.size("num_attention_heads")?, 4, 256)?;
    let query_scalar = config.positive("query_pre_attn_scalar")?.unwrap_or(256.0);
    let scale = Some(query_scalar.sqrt().recip() as f32);
    let soft_cap = config.soft_cap("attn_logit_softcapping", Some(50.0))?;
    let logit_soft_cap = config.soft_cap("final_logit_softcapping", Some(30.0))?;
    let rope = config.rope(heads.head_dim, RopeDefaults::whole(10_000.0))?;
    let epsilon = config.number("rms_norm_eps")?.unwrap_or(1e-6) as f32;
    let norm = Norm { kind: NormKind::RmsZeroCentered, epsilon };
    let linear = Linear::new(config.flag("attention_bias", false)?);
    let mlp = Mlp {
        width: config.size("intermediate_size")?,
        activation: Activation::GeluTanh,
        linear: Linear::new(false),
    };

    let mut model = ModelBuilder::new(sizes, |b| {
        let x = b.embedding("model.embed_tokens");
        b.scale(x, (sizes.hidden as f32).sqrt())
    });
    let window = config.sliding_window(4096)?;
    let windows = config.layer_windows(window, |layer| layer.is_multiple_of(2))?;
    for (layer, window) in windows.into_iter().enumerate() {
        model.layer(&format!("model.layers.{layer}."), |b, x| {
            let h = b.norm(x, "input_layernorm", norm);
            let [q, k, v] = b.qkv_proj(h, QKV, heads, linear);
            let [q, k] = [q, k].map(|x| b.rope(x, &rope));
            let attention = Attention { scale, soft_cap, ..Attention::new(heads, window) };
            let h = b.attention([q, k, v], attention);
            let h = b.o_proj(h, "self_attn.o_proj", linear);
            let h = b.norm(h, "post_attention_layernorm", norm);
            let x = b.add(x, h);

            let h = b.norm(x, "pre_feedforward_layernorm", norm);
            let h = b.gated_mlp(h, MLP, mlp);
            let h = b.norm(h, "post_feedforward_layernorm", norm);
            b.add(x, h)
        });
    }
    Ok(Architecture { logit_soft_cap, ..model.finish(head, |b, x| b.norm(x, "model.norm", norm)) })
}
