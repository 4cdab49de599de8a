//! Gemma 3's text model: norms before and after each branch, GeGLU, and mostly sliding-window layers,
//! which have rotary frequencies of their own.

use rollgraph_error::Result;
use rollgraph_numerics::{Activation, NormKind};

use super::keys::TANH_GELU;
use super::llama::{MLP, QKV};
use crate::architecture::Architecture;
use crate::builder::{Linear, Mlp, ModelBuilder, Sizes};
use crate::config::Config;
use crate::head::Head;
use crate::op::{Attention, Norm};
use crate::rope::{Rope, RopeDefaults};

pub(super) fn gemma3(config: Config, head: Head) -> Result<Architecture> {
    config.require("hidden_activation", TANH_GELU)?;
    let sizes = Sizes {
        vocab: config.size_or("vocab_size", 262_208)?,
        hidden: config.size_or("hidden_size", 2304)?,
        positions: config.size_or("max_position_embeddings", 131_072)?,
    };
    let heads = config.attention_heads(config.size_or("num_attention_heads", 8)?, 4, 256)?;
    // Attention divides its scores by √head_dim, and this model by √query_pre_attn_scalar.
    let query_scalar = config.number("query_pre_attn_scalar")?.unwrap_or(256.0);
    if query_scalar == 0.0 {
        return Err(config.malformed("query_pre_attn_scalar", "above 0"));
    }
    let query_scale = (heads.head_dim as f64 / query_scalar).sqrt() as f32;
    let period = config.size_or("sliding_window_pattern", 6)?;
    let slides = |layer: usize| !(layer + 1).is_multiple_of(period);
    let Some(window) = config.sliding_window(4096)? else {
        return Err(config.unsupported("sliding_window"));
    };
    let (global_rope, local_rope) = rope(config, heads.head_dim)?;
    let epsilon = config.number("rms_norm_eps")?.unwrap_or(1e-6) as f32;
    let norm = Norm { kind: NormKind::RmsZeroCentered, epsilon };
    let linear = Linear::new(config.flag("attention_bias", false)?);
    let mlp = Mlp {
        width: config.size_or("intermediate_size", 9216)?,
        activation: Activation::GeluTanh,
        linear: Linear::new(false),
    };

    let mut model = ModelBuilder::new(sizes, |b| {
        let x = b.embedding("model.embed_tokens");
        b.scale(x, (sizes.hidden as f32).sqrt())
    });
    let windows = config.layer_windows(Some(window), slides)?;
    for (layer, sliding_window) in windows.into_iter().enumerate() {
        let rope = if sliding_window.is_some() { &local_rope } else { &global_rope };
        model.layer(&format!("model.layers.{layer}."), |b, x| {
            let h = b.norm(x, "input_layernorm", norm);
            let [q, k, v] = b.qkv_proj(h, QKV, heads, linear);
            let q = b.head_norm(q, "self_attn.q_norm", norm, heads);
            let k = b.head_norm(k, "self_attn.k_norm", norm, heads);
            let [q, k] = [q, k].map(|x| b.rope(x, rope));
            let q = b.scale(q, query_scale);
            let h = b.attention([q, k, v], Attention::new(heads, sliding_window));
            let h = b.o_proj(h, "self_attn.o_proj", linear);
            let h = b.norm(h, "post_attention_layernorm", norm);
            let x = b.add(x, h);

            let h = b.norm(x, "pre_feedforward_layernorm", norm);
            let h = b.gated_mlp(h, MLP, mlp);
            let h = b.norm(h, "post_feedforward_layernorm", norm);
            b.add(x, h)
        });
    }
    Ok(model.finish(head, |b, x| b.norm(x, "model.norm", norm)))
}

/// The rotary frequencies of the full-attention layers, and those of the sliding-window layers.
/// Published configs have `rope_theta`, `rope_scaling` and `rope_local_base_freq`, and transformers 5
/// writes an object for each type of layer instead.
fn rope(config: Config, head_dim: usize) -> Result<(Rope, Rope)> {
    let by_type = config.section("rope_parameters");
    let mut global = by_type.section("full_attention");
    let global_theta = global.number("rope_theta")?.or(config.number("rope_theta")?);
    if config.get("rope_scaling").is_some() {
        global = config.section("rope_scaling");
    }
    let local_theta = config.number("rope_local_base_freq")?.unwrap_or(10_000.0);
    Ok((
        global.rope_within(
            config,
            head_dim,
            RopeDefaults::whole(global_theta.unwrap_or(1_000_000.0)),
        )?,
        by_type.section("sliding_attention").rope_within(
            config,
            head_dim,
            RopeDefaults::whole(local_theta),
        )?,
    ))
}
