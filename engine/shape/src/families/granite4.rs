//! Those Granite 4 models that have only attention layers and no experts. They are Granite with a
//! fused MLP, under the `model_type` of their relatives with Mamba layers.

use rollgraph_error::Result;
use rollgraph_numerics::Activation;

use super::llama::{Options, build_with, granite_options};
use crate::architecture::Architecture;
use crate::builder::{Linear, Mlp};
use crate::config::Config;
use crate::head::Head;

pub(super) fn granite4(config: Config, head: Head) -> Result<Architecture> {
    let layers = 0..config.layers("num_hidden_layers")?;
    let key =
        if config.get("layers_block_type").is_some() { "layers_block_type" } else { "layer_types" };
    let is_attention = |layer| {
        let kind = config.get(key).and_then(|types| types[layer].as_str());
        matches!(kind, Some("attention" | "full_attention"))
    };
    if !layers.clone().all(is_attention) {
        let hint = "every layer must be `attention`: Mamba layers are not implemented";
        return Err(config.unsupported(key).hint(hint));
    }
    if config.number("num_local_experts")? != Some(0.0) {
        return Err(config.unsupported("num_local_experts").hint("in this family it must be 0"));
    }
    config.ignore(&["num_experts_per_tok"]);
    config.require("normalization_function", &["rmsnorm"])?;
    config.require("position_embedding_type", &["rope", "nope"])?;
    let has_rope = config.text("position_embedding_type")? == Some("rope");
    let nope_layers = layers.filter(|_| !has_rope).collect();
    let options = Options { nope_layers, ..granite_options(config)? };
    if options.mlp_bias {
        return Err(config.unsupported("mlp_bias"));
    }
    let mlp = Mlp {
        width: config.size_or("shared_intermediate_size", 1024)?,
        activation: Activation::Silu,
        linear: Linear::new(false),
    };
    let names = ["shared_mlp.input_linear", "shared_mlp.output_linear"];
    build_with(config, head, options, |b, _, h| b.fused_gated_mlp(h, names, mlp))
}
