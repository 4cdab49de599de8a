//! What training adds to a model: adapters, and the optimizer's moments of what is not frozen.

use crate::{Architecture, Form, Part, Region, Tensor};

/// Values of a row whose packed moments share their scales.
pub const MOMENT_BLOCK: usize = 64;
/// Words of four bytes in such a block.
pub const MOMENT_BLOCK_WORDS: usize = 34;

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
    /// What multiplies the product of the two factors.
    pub fn scale(self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }
}

impl Architecture {
    /// Adds an adapter to each linear module of the layers, and freezes all else but a scalar head.
    pub fn adapt(&mut self, lora: Lora) {
        assert!(self.lora.replace(lora).is_none(), "the model has adapters already");
        self.catalogue.adapt(lora.rank);
        let is_trained = |t: &Tensor| t.is_adapter() || self.has_scalars() && t.part == Part::Head;
        self.freeze(&Vec::from_iter(self.tensors().iter().map(|tensor| !is_trained(tensor))));
    }

    /// Its adapters, if it has any.
    pub fn lora(&self) -> Option<Lora> {
        self.lora
    }

    /// The indices of A and B, if the tensor of this index is a weight with an adapter.
    pub fn adapter_of(&self, weight: usize) -> Option<[usize; 2]> {
        let (tensors, weight) = (self.tensors(), &self.tensors()[weight]);
        let own = (weight.unit, weight.part, Form::AdapterB);
        let b = tensors.iter().rposition(|t| (t.unit, t.part, t.form) == own)?;
        let a = tensors[..b].iter().rposition(|tensor| tensor.form == Form::AdapterA)?;
        (weight.form == Form::Weight).then_some([a, b])
    }

    /// Freezes each tensor that is marked in `frozen`.
    pub fn freeze(&mut self, frozen: &[bool]) {
        let tensors = self.catalogue.tensors.iter_mut();
        tensors.zip(frozen).for_each(|(tensor, frozen)| tensor.frozen |= frozen);
        self.has_frozen |= frozen.contains(&true);
    }

    /// Whether any of its tensors is frozen.
    pub fn has_frozen(&self) -> bool {
        self.has_frozen
    }

    /// Has the optimizer keep its moments in 8 bits each.
    pub fn pack_moments(&mut self) {
        self.packs_moments = true;
    }

    /// Whether the moments of `tensor` have 8 bits. Those of rows shorter than a block never do.
    pub fn has_packed_moments(&self, tensor: &Tensor) -> bool {
        self.packs_moments && tensor.cols >= MOMENT_BLOCK
    }

    /// Words of four bytes that hold both moments of a `region` of `tensor`.
    pub fn moment_words(&self, tensor: &Tensor, region: &Region) -> usize {
        let blocks = region.rows.len() * region.cols.len().div_ceil(MOMENT_BLOCK);
        match (tensor.frozen, self.has_packed_moments(tensor)) {
            (true, _) => 0,
            (false, true) => blocks * MOMENT_BLOCK_WORDS,
            (false, false) => 2 * region.len(),
        }
    }
}

impl Tensor {
    /// Whether it is a factor of an adapter.
    pub fn is_adapter(&self) -> bool {
        matches!(self.form, Form::AdapterA | Form::AdapterB)
    }
}
