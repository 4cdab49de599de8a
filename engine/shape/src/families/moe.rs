//! Llamas whose MLPs are mixtures of experts: Qwen3-MoE and GraniteMoE.

use rollgraph_error::Result;
use rollgraph_numerics::Activation;

use super::llama::{MLP, Options, build_with, granite_options};
use crate::architecture::Architecture;
use crate::builder::{Linear, Mlp};
use crate::config::Config;
use crate::experts::{ExpertNames, Moe};
use crate::head::Head;

/// Far above any real model's number.
const EXPERTS_MAX: usize = 4096;
/// Keeps the size of a layer's stacked experts from overflowing.
const STACKED_ROWS_MAX: usize = 1 << 28;

impl Config<'_> {
    /// SwiGLU experts of `width`, with the config's numbers of experts in all and for each token, or
    /// else `defaults`.
    pub(super) fn moe(self, width: usize, [experts, top_k]: [usize; 2]) -> Result<Moe> {
        let has_local = self.get("num_local_experts").is_some();
        let key = if has_local { "num_local_experts" } else { "num_experts" };
        let experts = self.size_or(key, experts)?;
        if self.size_or("num_experts", experts)? != experts {
            return Err(self.malformed("num_experts", "equal to `num_local_experts`"));
        }
        let rows = experts * width.max(self.size("hidden_size")?);
        if experts > EXPERTS_MAX || rows > STACKED_ROWS_MAX {
            return Err(self.malformed(key, &format!("at most {EXPERTS_MAX}, of a usual size")));
        }
        let key = "num_experts_per_tok";
        let top_k = self.size_or(key, top_k)?;
        if top_k > experts {
            return Err(self.malformed(key, &format!("at most the number of experts, {experts}")));
        }
        // These only make transformers add its auxiliary loss, which is an option of the update here.
        self.ignore(&["output_router_logits", "router_aux_loss_coef"]);
        Ok(Moe::new(experts, top_k, width))
    }
}

pub(super) fn qwen3_moe(config: Config, head: Head) -> Result<Architecture> {
    let attention_bias = config.flag("attention_bias", false)?;
    let slides = config.flag("use_sliding_window", false)?;
    let window = if slides { config.sliding_window(4096)? } else { None };
    let options = Options {
        default_kv_heads: Some(4),
        default_positions: 32_768,
        qkv_bias: attention_bias,
        o_bias: attention_bias,
        qk_norm: true,
        // transformers gives the window to every layer, whatever `max_window_layers` says.
        windows: vec![window; config.layers("num_hidden_layers")?],
        ..Options::default()
    };
    config.ignore(&["max_window_layers", "sliding_window"]);
    let moe = Moe {
        normalize: config.flag("norm_topk_prob", false)?,
        ..config.moe(config.size_or("moe_intermediate_size", 768)?, [128, 8])?
    };
    let mlp = Mlp {
        width: config.size_or("intermediate_size", 6144)?,
        activation: Activation::Silu,
        linear: Linear::new(false),
    };
    let sparse_step = config.size_or("decoder_sparse_step", 1)?;
    let dense_layers = dense_layers(config)?;
    build_with(config, head, options, |b, layer, h| {
        if dense_layers.contains(&(layer as u64)) || !(layer + 1).is_multiple_of(sparse_step) {
            return b.gated_mlp(h, MLP, mlp);
        }
        let routing = b.router(h, "mlp.gate", moe);
        b.experts(h, routing, "mlp.experts", ExpertNames::PerExpert, moe)
    })
}

fn dense_layers(config: Config) -> Result<Vec<u64>> {
    let key = "mlp_only_layers";
    let Some(list) = config.get(key) else { return Ok(Vec::new()) };
    let layers = list.as_array().and_then(|list| list.iter().map(|item| item.as_u64()).collect());
    layers.ok_or_else(|| config.malformed(key, "a list of layers' numbers"))
}

pub(super) fn granite_moe(config: Config, head: Head) -> Result<Architecture> {
    let moe = config.moe(config.size("intermediate_size")?, [8, 2])?;
    build_with(config, head, granite_options(config)?, |b, _, h| {
        let routing = b.router(h, "block_sparse_moe.router", moe);
        let y = b.experts(h, routing, "block_sparse_moe.experts", ExpertNames::Fused, moe);
        for (name, published) in [
            ("router.weight", "router.layer.weight"),
            ("experts.gate_up_proj", "input_linear.weight"),
            ("experts.down_proj", "output_linear.weight"),
        ] {
            let [name, published] = [name, published].map(|own| format!("block_sparse_moe.{own}"));
            b.published_as(&name, &published);
        }
        y
    })
}
