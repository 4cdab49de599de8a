//! The forward GEMM of a linear layer.
//!
//! The weights are the broadcast operand, streamed from memory as they lie, and the activations are
//! the packed one. So weights are never repacked: not for decoding, not after an update, and not
//! after resharding.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use crate::blocks::{blocks, even_parts};
use crate::caches::block_words;
use crate::pack::{Operand, aligned, transpose_to};
use crate::tile::{Microkernel, Prefetch, Tile};
use crate::{Cpu, Mat, MatMut, Precision, Simd};

/// The number of rows of weights whose results are stored at once. It is a whole number of tiles at
/// every SIMD level.
const STRIP_ROWS: usize = 48;
/// The number of multiply-adds below which a second thread costs more than it saves.
pub(crate) const TASK_WORK_MIN: usize = 200_000;

impl Cpu {
    /// `y = x · wᵀ` for each `(w, y)`. Layers that read the same `x` share one packing of it.
    pub fn linear<'a>(&self, x: Mat, layers: impl IntoIterator<Item = (Mat<'a>, MatMut<'a>)>) {
        assert!(x.cols > 0, "a GEMM with an inner dimension of 0");
        let layers = Vec::from_iter(layers.into_iter().map(|(w, y)| {
            assert!((y.rows, y.cols, w.cols) == (x.rows, w.rows, x.cols), "shapes disagree");
            (w, SharedOutput::new(y))
        }));
        let simd = self.simd;
        let precision = self.precision;
        let gemm =
            ForwardGemm { simd, precision, kernel: Microkernel::new(simd, precision), x, layers };
        let tasks = gemm.tasks(self.pool.threads());
        // SAFETY: tasks are disjoint rectangles of outputs that are borrowed exclusively.
        let run = |packed: &mut _, task| unsafe { gemm.run(task, packed) };
        self.pool.each_with(tasks.into_iter(), || None, run);
    }
}

/// A result that several threads write, each its own rectangles.
pub(crate) struct SharedOutput<'a> {
    data: *mut f32,
    pub(crate) cols: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it only hands out pointers, and those who write through them keep threads apart.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub(crate) fn new(c: MatMut<'a>) -> Self {
        Self { data: c.data.as_mut_ptr(), cols: c.cols, borrow: PhantomData }
    }

    pub(crate) fn at(&self, row: usize, col: usize) -> *mut f32 {
        self.data.wrapping_add(row * self.cols + col)
    }
}

struct ForwardGemm<'a> {
    simd: Simd,
    precision: Precision,
    kernel: Microkernel,
    x: Mat<'a>,
    layers: Vec<(Mat<'a>, SharedOutput<'a>)>,
}

/// A rectangle of one layer's result, which one thread computes.
pub(crate) struct GemmTask {
    pub(crate) layer: usize,
    pub(crate) outputs: Range<usize>,
    pub(crate) tokens: Range<usize>,
}

impl GemmTask {
    /// Cuts the results of layers with these numbers of `outputs` into rectangles that shrink towards
    /// the end. So threads finish together, while most of the work goes in long runs of weights,
    /// which a thread prefetches for itself.
    pub(crate) fn cut(x: Mat, outputs: &[usize], block_tokens: usize, threads: usize) -> Vec<Self> {
        let mut values_left = outputs.iter().sum::<usize>() * x.rows;
        let mut tasks = Vec::new();
        for tokens in blocks(x.rows, block_tokens) {
            let rows_min = (TASK_WORK_MIN / (tokens.len().max(8) * x.cols)).max(1);
            for (layer, &all) in outputs.iter().enumerate() {
                let mut first = 0;
                while first < all {
                    let share =
                        if threads == 1 { values_left } else { 2 * values_left / (3 * threads) };
                    let rows = (share / tokens.len()).max(rows_min);
                    let end = all.min(first + rows.next_multiple_of(STRIP_ROWS / 2));
                    values_left -= (end - first) * tokens.len();
                    tasks.push(Self { layer, outputs: first..end, tokens: tokens.clone() });
                    first = end;
                }
            }
        }
        tasks
    }
}

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 3]> = RefCell::default());

impl ForwardGemm<'_> {
    fn depth_words(&self) -> usize {
        self.x.cols.div_ceil(self.simd.values_per_word(self.precision))
    }

    fn tasks(&self, threads: usize) -> Vec<GemmTask> {
        let panel = self.kernel.cols;
        let tokens_max = (block_words() / self.depth_words() / panel).max(1) * panel;
        let outputs = Vec::from_iter(self.layers.iter().map(|(w, _)| w.rows));
        GemmTask::cut(self.x, &outputs, even_parts(self.x.rows, tokens_max, panel), threads)
    }

    /// Computes one task. `packed` is the first token of the block that this thread has packed.
    ///
    /// # Safety
    /// No other thread may run a task that overlaps this one.
    unsafe fn run(
        &self,
        GemmTask { layer, outputs, tokens }: GemmTask,
        packed: &mut Option<usize>,
    ) {
        let Self { simd, precision, kernel, x, .. } = *self;
        let (w, y) = &self.layers[layer];
        let depth = self.depth_words();
        SCRATCH.with_borrow_mut(|[panels, words, results]| {
            let panels = aligned(panels, tokens.len().next_multiple_of(kernel.cols) * depth);
            if packed.replace(tokens.start) != Some(tokens.start) {
                let x = Operand::rows(x.part(tokens.clone(), 0..x.cols));
                x.words(simd, precision, words).pack_panels(simd, kernel.cols, panels);
            }
            let wide = tokens.len().next_multiple_of(kernel.lanes);
            for first in outputs.clone().step_by(STRIP_ROWS) {
                let strip = w.part(first..outputs.end.min(first + STRIP_ROWS), 0..w.cols);
                let left = Operand::rows(strip).words(simd, precision, words).mat;
                // What is read next: the rows below, or the next strip if this one is a copy.
                let ahead = if precision == Precision::F32 { kernel.rows } else { STRIP_ROWS };
                let results = aligned(results, strip.rows * wide);
                let block = Tile {
                    rows: strip.rows,
                    cols: wide,
                    depth,
                    p: left.data.as_ptr(),
                    p_stride: left.stride,
                    q: panels.as_ptr(),
                    q_stride: kernel.cols,
                    c: results.as_mut_ptr(),
                    c_stride: wide,
                    resume: false,
                    ahead: Prefetch::from(strip, ahead),
                };
                // SAFETY: the panels are padded to whole vectors and `results` is sized for the
                // block. Its image is the task's rectangle, with rows and columns swapped.
                unsafe {
                    kernel.run(block, kernel.cols * depth);
                    let results = Mat::new(results, wide).part(0..strip.rows, 0..tokens.len());
                    transpose_to(simd, results, y.at(tokens.start, first), y.cols);
                }
            }
        });
    }
}
