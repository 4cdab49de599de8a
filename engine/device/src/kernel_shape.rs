//! The sizes at which a model calls the kernels.

use rollgraph_numerics::{Activation, Heads, NormKind};

/// One use that a model makes of a kernel, on one rank.
#[derive(Clone, Debug, PartialEq)]
pub enum KernelShape {
    /// A norm.
    Norm {
        /// The number of values in a row.
        width: usize,
        /// The kind of norm.
        kind: NormKind,
    },
    /// Linear modules that read one input.
    Linear {
        /// The number of values in a row of the input.
        inputs: usize,
        /// The number of outputs of each module.
        outputs: Vec<usize>,
    },
    /// One projection of each of a layer's experts.
    Experts {
        /// The number of values in a row of the input.
        inputs: usize,
        /// The number of outputs of one expert.
        outputs: usize,
    },
    /// An activation function.
    Activation {
        /// The number of values in a row.
        width: usize,
        /// The function.
        function: Activation,
    },
    /// Attention, with the rotary embedding of its heads.
    Attention(Heads),
    /// Log-probabilities and sampling.
    Logits {
        /// The number of logits in a row.
        width: usize,
    },
}
