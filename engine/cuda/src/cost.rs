//! What a kernel's launch asks of a GPU, for the dry run's clock. A real GPU ignores it.

use rollgraph_device::View;

/// The work of one launch, counted from its arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// The bytes of global memory that it reads and writes. A second read counts again, unless the
    /// values have stayed in the multiprocessor.
    pub bytes: usize,
    /// Its floating-point operations, those on masked values included. A kernel that is bound by
    /// memory may leave them out.
    pub flops: usize,
    /// The units that do those operations.
    pub math: Math,
    /// The share of its thread blocks that have any work.
    pub busy_share: f64,
    /// The work of its largest block, over the mean of those that have any.
    pub largest_block: f64,
}

/// The units of a multiprocessor that do a kernel's arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Math {
    /// Tensor cores, on bf16 operands.
    Bf16,
    /// Tensor cores, on TF32 operands.
    Tf32,
    /// CUDA cores.
    F32,
}

impl Cost {
    /// The cost of moving `bytes`, in blocks that are all alike.
    pub fn bytes(bytes: usize) -> Self {
        Self { bytes, flops: 0, math: Math::F32, busy_share: 1.0, largest_block: 1.0 }
    }

    /// The cost of reading or writing each of `views` once.
    pub fn of(views: &[View]) -> Self {
        Self::bytes(views.iter().map(|view| view.dtype().bytes(view.len())).sum())
    }

    /// This cost, with `flops` operations on the units `math`.
    #[must_use]
    pub fn flops(self, flops: usize, math: Math) -> Self {
        Self { flops, math, ..self }
    }

    /// This cost, shared among blocks in proportion to `work`, in any unit. Blocks that differ only
    /// along an axis where all are alike may be given once.
    #[must_use]
    pub fn blocks(self, work: impl IntoIterator<Item = usize>) -> Self {
        let [mut blocks, mut busy, mut total, mut largest] = [0; 4];
        for work in work {
            blocks += 1;
            busy += usize::from(work > 0);
            total += work;
            largest = largest.max(work);
        }
        if total == 0 {
            return self;
        }
        let largest_block = largest as f64 * busy as f64 / total as f64;
        Self { busy_share: busy as f64 / blocks as f64, largest_block, ..self }
    }
}
