//! Which of its kernels a GPU uses.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use rollgraph_device::KernelShape;
use rollgraph_error::{Error, Result};

/// Kernels that have a slower, plain way to the same result, and that are turned off together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FastKernel {
    /// Copies and sums.
    Rows,
    /// Attention in bf16, forward and backward.
    Attention,
    /// Attention that splits the keys of decoded tokens. It is off whenever the one above is.
    DecodeAttention,
    /// The experts' GEMMs on tensor cores.
    GroupedGemm,
    /// Norms, alone and after a sum.
    Norm,
    /// Activation functions.
    Activation,
    /// The rotary embedding, alone and with the biases of packed modules.
    Packing,
    /// The softmax, its gradient and sampling.
    Logits,
    /// The batch-invariant GEMM on tensor cores.
    InvariantGemm,
}

/// The choices among one GPU's kernels.
#[derive(Default)]
pub(crate) struct Switches {
    /// A bit for each [`FastKernel`] that is turned off.
    plain: AtomicU32,
    batch_invariant: AtomicBool,
    /// While a fast kernel is on trial, whether its launches have succeeded.
    trial: Mutex<Option<Result<()>>>,
    /// The shapes at which the fast kernels have been on trial.
    checked: Mutex<Vec<KernelShape>>,
}

impl Switches {
    pub(crate) fn is_fast(&self, kernel: FastKernel) -> bool {
        self.plain.load(Relaxed) & 1 << kernel as u32 == 0
    }

    pub(crate) fn set_fast(&self, kernel: FastKernel, is_fast: bool) {
        let bit = 1 << kernel as u32;
        let others = self.plain.load(Relaxed) & !bit;
        self.plain.store(if is_fast { others } else { others | bit }, Relaxed);
    }

    /// Whether a forward pass must give a row the same bits whatever shares its batch.
    pub(crate) fn is_batch_invariant(&self) -> bool {
        self.batch_invariant.load(Relaxed)
    }

    pub(crate) fn set_batch_invariant(&self, is_invariant: bool) {
        self.batch_invariant.store(is_invariant, Relaxed);
    }

    /// Those of `shapes` that no earlier call was given, each once.
    pub(crate) fn not_yet_checked(&self, shapes: &[KernelShape]) -> Vec<KernelShape> {
        let mut checked = self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = checked.len();
        for shape in shapes {
            if !checked.contains(shape) {
                checked.push(shape.clone());
            }
        }
        checked[earlier..].to_vec()
    }

    /// Calls `run`, during which a launch that fails is an error of this call and not of the GPU.
    pub(crate) fn on_trial<T>(&self, run: impl FnOnce() -> T) -> (T, Option<Error>) {
        let trial = || self.trial.lock().unwrap_or_else(PoisonError::into_inner);
        *trial() = Some(Ok(()));
        let result = run();
        let failure = trial().take().and_then(Result::err);
        (result, failure)
    }

    /// The result of a launch, unless it failed on trial: that failure is kept for the trial's end.
    pub(crate) fn excuse(&self, launched: Result<()>) -> Result<()> {
        let Err(error) = launched else { return Ok(()) };
        match &mut *self.trial.lock().unwrap_or_else(PoisonError::into_inner) {
            None => return Err(error),
            Some(first @ Ok(())) => *first = Err(error),
            Some(Err(_)) => {}
        }
        Ok(())
    }
}
