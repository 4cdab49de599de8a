//! Phi-3 and Phi-4: a Llama whose checkpoint fuses the modules that read the same input.

use rollgraph_error::Result;
use rollgraph_numerics::Activation;

use super::llama::{Options, build_with};
use crate::architecture::Architecture;
use crate::builder::{Linear, Mlp};
use crate::config::Config;
use crate::head::Head;

pub(super) fn phi3(config: Config, head: Head) -> Result<Architecture> {
    let key = "sliding_window";
    let window = config.get(key).map(|_| config.size(key)).transpose()?;
    let options = Options {
        default_positions: 4096,
        default_epsilon: Some(1e-5),
        default_partial_rope: Some(1.0),
        fused_qkv: true,
        windows: vec![window; config.layers("num_hidden_layers")?],
        ..Options::default()
    };
    let mlp = Mlp {
        width: config.size("intermediate_size")?,
        activation: Activation::Silu,
        linear: Linear::new(false),
    };
    let names = ["mlp.gate_up_proj", "mlp.down_proj"];
    build_with(config, head, options, |b, _, h| b.fused_gated_mlp(h, names, mlp))
}
