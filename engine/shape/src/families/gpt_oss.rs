//! gpt-oss: attention with sinks, in a window in every other layer, and experts with biases and a
//! clamped gated linear unit.

use rollgraph_error::Result;
use rollgraph_numerics::{Glu, NormKind};
use serde_json::json;

use super::llama::QKV;
use crate::architecture::Architecture;
use crate::builder::{Linear, ModelBuilder, Sizes};
use crate::config::Config;
use crate::experts::{ExpertNames, Moe};
use crate::head::Head;
use crate::op::{Attention, Norm};
use crate::rope::{Rope, RopeDefaults};

const ROPE_THETA: f64 = 150_000.0;

pub(super) fn gpt_oss(config: Config, head: Head) -> Result<Architecture> {
    config.require("hidden_act", &["silu", "swish"])?;
    let sizes = Sizes {
        vocab: config.size("vocab_size")?,
        hidden: config.size("hidden_size")?,
        positions: config.size_or("max_position_embeddings", 131_072)?,
    };
    let heads = config.attention_heads(config.size("num_attention_heads")?, 8, 64)?;
    let rope = rope(config, heads.head_dim)?;
    let windows = config.layer_windows(config.sliding_window(128)?, |layer| layer % 2 == 0)?;
    let linear = Linear::new(config.flag("attention_bias", true)?);
    let epsilon = config.number("rms_norm_eps")?.unwrap_or(1e-5) as f32;
    let norm = Norm { kind: NormKind::Rms, epsilon };
    let glu = Glu::Clamped {
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
    };
    let moe = Moe { glu, bias: true, ..config.moe(config.size("intermediate_size")?, [128, 4])? };
    // Published configs repeat the number under the name that OpenAI's own code reads.
    if config.size_or("experts_per_token", moe.top_k)? != moe.top_k {
        return Err(config.malformed("experts_per_token", "equal to `num_experts_per_tok`"));
    }

    let mut model = ModelBuilder::new(sizes, |b| b.embedding("model.embed_tokens"));
    for (layer, window) in windows.into_iter().enumerate() {
        model.layer(&format!("model.layers.{layer}."), |b, x| {
            let h = b.norm(x, "input_layernorm", norm);
            let [q, k, v] = b.qkv_proj(h, QKV, heads, linear);
            let [q, k] = [q, k].map(|x| b.rope(x, &rope));
            let sinks = Some(b.attention_sinks("self_attn.sinks", heads));
            let h = b.attention([q, k, v], Attention { sinks, ..Attention::new(heads, window) });
            let h = b.o_proj(h, "self_attn.o_proj", linear);
            let x = b.add(x, h);

            let h = b.norm(x, "post_attention_layernorm", norm);
            let routing = b.router(h, "mlp.router", moe);
            let h = b.experts(h, routing, "mlp.experts", ExpertNames::Interleaved, moe);
            b.add(x, h)
        });
    }
    Ok(model.finish(head, |b, x| b.norm(x, "model.norm", norm)))
}

/// The config's rotary embedding. Without RoPE parameters, transformers takes the published YaRN.
fn rope(config: Config, head_dim: usize) -> Result<Rope> {
    if config.get("rope_scaling").or(config.get("rope_parameters")).is_some() {
        return config.rope(head_dim, RopeDefaults::whole(ROPE_THETA));
    }
    let yarn = json!({"rope_type": "yarn", "factor": 32.0, "truncate": false,
        "original_max_position_embeddings": 4096});
    let theta = config.positive("rope_theta")?.unwrap_or(ROPE_THETA);
    config.within(&yarn).rope_within(config, head_dim, RopeDefaults::whole(theta))
}
