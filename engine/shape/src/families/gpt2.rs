//! GPT-2: learned positions, LayerNorm, and an MLP with no gate.

use rollgraph_error::Result;
use rollgraph_numerics::{Activation, NormKind};

use crate::architecture::Architecture;
use crate::builder::{Linear, Mlp, ModelBuilder, Sizes};
use crate::config::Config;
use crate::head::Head;
use crate::op::{Attention, AttentionHeads, Norm};

pub(super) fn gpt2(config: Config, head: Head) -> Result<Architecture> {
    config.require("activation_function", &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])?;
    config.refuse_if_set(&["scale_attn_by_inverse_layer_idx"])?;
    if !config.flag("scale_attn_weights", true)? {
        return Err(config.unsupported("scale_attn_weights"));
    }
    // transformers also takes the other families' names for these, and prefers them.
    let key = |own, usual| if config.get(usual).is_some() { usual } else { own };
    let hidden = config.size_or(key("n_embd", "hidden_size"), 768)?;
    let num_heads = config.size_or(key("n_head", "num_attention_heads"), 12)?;
    if !hidden.is_multiple_of(num_heads) {
        return Err(config.malformed("n_head", "a divisor of `n_embd`"));
    }
    let sizes = Sizes {
        vocab: config.size_or("vocab_size", 50257)?,
        hidden,
        positions: config.size_or(key("n_positions", "max_position_embeddings"), 1024)?,
    };
    let heads = AttentionHeads { num_heads, num_kv_heads: num_heads, head_dim: hidden / num_heads };
    let epsilon = config.number("layer_norm_epsilon")?.unwrap_or(1e-5) as f32;
    let norm = Norm { kind: NormKind::Layer, epsilon };
    let linear = Linear::CONV_1D;
    let width = config.size_or("n_inner", 4 * hidden)?;
    let mlp = Mlp { width, activation: Activation::GeluTanh, linear };

    let mut model = ModelBuilder::new(sizes, |b| {
        let x = b.embedding("transformer.wte");
        b.add_position_embedding(x, "transformer.wpe")
    });
    for layer in 0..config.layers(key("n_layer", "num_hidden_layers"))? {
        model.layer(&format!("transformer.h.{layer}."), |b, x| {
            let h = b.norm(x, "ln_1", norm);
            let qkv = b.fused_qkv_proj(h, "attn.c_attn", heads, linear);
            let h = b.attention(qkv, Attention::new(heads, None));
            let h = b.o_proj(h, "attn.c_proj", linear);
            let x = b.add(x, h);

            let h = b.norm(x, "ln_2", norm);
            let h = b.mlp(h, ["mlp.c_fc", "mlp.c_proj"], mlp);
            b.add(x, h)
        });
    }
    Ok(model.finish(head, |b, x| b.norm(x, "transformer.ln_f", norm)))
}
