//! A model's parameters, and how a checkpoint stores them.
//!
//! Every tensor is a matrix with one row for each output; a vector is one column.

use rollgraph_numerics::{DType, NormKind};

/// The index of a tensor in [`Architecture::tensors`](crate::Architecture::tensors).
pub type TensorId = usize;

/// One block's tensors, which ZeRO gathers together, as FSDP does a unit's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// The embeddings.
    Input,
    /// A transformer layer.
    Layer(usize),
    /// The final norm and the head.
    Output,
}

/// What a tensor is used as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    /// The table of token embeddings.
    Embedding,
    /// A table of position embeddings.
    PositionEmbedding,
    /// The weight of a norm.
    Norm(NormKind),
    /// The weight of a linear module in a layer. These are what LoRA adapts.
    Linear,
    /// The weight of the head, unless that is tied to the embeddings.
    Head,
    /// The bias of a norm or of a linear module.
    Bias,
    /// A value of the checkpoint that is never trained: a buffer, in PyTorch's terms.
    Constant,
    /// A small parameter of a recurrent layer: a convolution's filters, or a rate of decay.
    Recurrence,
    /// LoRA's A, which reads a linear module's input.
    LoraA,
    /// LoRA's B, which gives what is added to the module's output.
    LoraB,
}

/// How the TP ranks divide a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharding {
    /// Every rank has all of it, and computes all of its gradient.
    Replicated,
    /// Every rank has all of it, but computes only a part of its gradient, so that is all-reduced.
    ReplicatedWithPartialGradient,
    /// The ranks divide the rows, in this many whole units.
    Rows(usize),
    /// The ranks divide the columns, in this many whole units.
    Cols(usize),
}

/// Low-rank adapters: a linear module gives `x Wᵀ + alpha / rank · x Aᵀ Bᵀ`, and W stays as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lora {
    /// Rows of A, and columns of B.
    pub rank: usize,
    /// Scales what an adapter adds.
    pub alpha: f64,
    /// Decides the first A. The first B is zero.
    pub seed: u64,
}

impl Lora {
    /// What multiplies `x Aᵀ Bᵀ`.
    pub fn scale(self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }
}

/// The LoRA matrices of one linear module. Modules that a checkpoint fuses share their A.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// The matrix that reads the module's input.
    pub a: TensorId,
    /// The matrix that gives the module's output.
    pub b: TensorId,
}

/// One parameter.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The tensor's name in the checkpoint, followed by a label in brackets where the checkpoint fuses several modules.
    pub name: String,
    /// The FSDP unit that owns the tensor.
    pub unit: Unit,
    /// What the tensor is used as.
    pub kind: TensorKind,
    /// The module's outputs.
    pub rows: usize,
    /// The module's inputs, or 1 for a vector.
    pub cols: usize,
    /// The format in memory.
    pub dtype: DType,
    /// How the TP ranks divide the tensor.
    pub sharding: Sharding,
    /// For a module's weight, the module's bias.
    pub bias: Option<TensorId>,
    /// For a linear module's weight, the module's LoRA adapter.
    pub adapter: Option<Adapter>,
    /// Whether the tensor stays as in its files while the rest is trained, so it has no gradient and no optimizer
    /// state, and is neither synced nor saved.
    pub frozen: bool,
}

impl Tensor {
    /// Whether the tensor is one of LoRA's matrices.
    pub fn is_adapter(&self) -> bool {
        matches!(self.kind, TensorKind::LoraA | TensorKind::LoraB)
    }
}

/// A tensor of a checkpoint: one or more of ours, stacked by rows.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The stored tensor's name, as transformers writes it.
    pub name: String,
    /// The parameters that the stored tensor holds, in the order of their rows.
    pub tensors: Vec<TensorId>,
    /// Whether the parameters' rows are the file's columns. True of vectors, and of GPT-2's linear modules.
    pub transposed: bool,
    /// The stored tensor's shape in the file.
    pub shape: Vec<usize>,
}

impl Stored {
    /// The name of the module whose weight this is, such as `model.layers.0.mlp.up_proj`.
    pub fn module(&self) -> &str {
        self.name.trim_end_matches(".weight")
    }

    /// The last part of the module's name, such as `up_proj`.
    pub fn short_name(&self) -> &str {
        self.module().rsplit('.').next().unwrap_or_default()
    }

    /// Whether `target` names the module as it would in PEFT: it is the name, or its last parts.
    pub fn is_named(&self, target: &str) -> bool {
        self.module()
            .strip_suffix(target)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }
}
