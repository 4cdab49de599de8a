//! The kinds of device that a plan can be for.

use rollgraph_numerics::DType;

/// The kind of device that a plan is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    /// CPU devices, which share the host's memory and offload to disk.
    #[default]
    Cpu,
    /// GPUs, which offload to the host's memory.
    Gpu {
        /// Whether working weights, activations and the KV cache are in bf16.
        bf16: bool,
    },
}

impl Backend {
    /// Whether working weights, activations and the KV cache are in bf16.
    pub fn stores_bf16(self) -> bool {
        self == Self::Gpu { bf16: true }
    }

    /// The dtype of working weights, activations and the KV cache.
    pub(crate) fn storage_dtype(self) -> DType {
        if self.stores_bf16() { DType::Bf16 } else { DType::F32 }
    }
}
