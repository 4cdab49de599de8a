//! The forward GEMM of a linear layer whose weights are quantised or bf16.
//!
//! A few rows of weights at a time are dequantised into the level-1 cache, and multiplied there by
//! a block of packed tokens. Each result is the same chain of multiply-adds as in `gemm.rs`, so it
//! has the bits that the dequantised weights would give in f32, whatever the batch.

use std::cell::RefCell;
use std::ops::Range;

use rollgraph_numerics::QUANT_BLOCK;

use crate::caches::block_words;
use crate::gemm::{GemmTask, SharedOutput, blocks, even_parts};
use crate::pack::{Operand, aligned, transpose_to};
use crate::quantized::NarrowMat;
use crate::tile::{Microkernel, Tile};
use crate::{Cpu, Mat, MatMut};

/// The most depth that is dequantised and summed before partial results are stored, to be resumed.
const DEPTH_VALUES: usize = 9 * QUANT_BLOCK;

/// The number of rows of weights whose results for `tokens` are stored at once: a whole number of tiles
/// at every SIMD level. Many tokens come to the level-2 cache a part of the depth at a time, and more
/// rows make that rarer.
fn strip_rows(tokens: usize, depth: usize) -> usize {
    if tokens * depth > block_words() { 192 } else { 48 }
}

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 3]> = RefCell::default());

/// A block of tokens, in panels of `[depth][width]`.
pub(crate) struct PackedTokens<'a> {
    pub(crate) tokens: Range<usize>,
    pub(crate) panels: &'a [f32],
}

impl Cpu {
    /// `y = x · wᵀ` for each `(w, y)`. Layers that read the same `x` share one packing of it.
    pub(crate) fn linear_narrow(&self, x: Mat, layers: Vec<(NarrowMat, MatMut)>) {
        assert!(x.cols > 0, "a GEMM with an inner dimension of 0");
        let layers = Vec::from_iter(layers.into_iter().map(|(w, y)| {
            assert!((y.rows, y.cols, w.cols) == (x.rows, w.rows, x.cols), "shapes disagree");
            (w, SharedOutput::new(y))
        }));
        if layers.is_empty() {
            return;
        }
        let width = Microkernel::new(self.simd, self.precision).cols;
        let depth = x.cols.div_ceil(self.simd.values_per_word(self.precision));
        let mut packed = self.memory.scratch(x.rows.next_multiple_of(width) * depth);
        self.pool.each(
            packed.chunks_mut(width * depth).zip(blocks(x.rows, width)),
            |(panel, tokens)| {
                SCRATCH.with_borrow_mut(|[_, words, _]| {
                    let x = Operand::rows(x.part(tokens, 0..x.cols));
                    x.words(self.simd, self.precision, words).pack_panels(self.simd, width, panel);
                });
            },
        );
        let outputs = Vec::from_iter(layers.iter().map(|(w, _)| w.rows));
        let block_tokens = even_parts(x.rows, block_words() / DEPTH_VALUES, width);
        let tasks = GemmTask::cut(x, &outputs, block_tokens, self.pool.threads());
        self.pool.each(tasks.into_iter(), |GemmTask { layer, outputs, tokens }| {
            let (w, y) = &layers[layer];
            let x = PackedTokens { panels: &packed[tokens.start * depth..], tokens };
            // SAFETY: tasks are disjoint rectangles of outputs that are borrowed exclusively.
            unsafe { self.multiply_narrow(&x, *w, outputs, y) };
        });
    }

    /// Computes some `outputs` of `y = x · wᵀ` on this thread.
    ///
    /// # Safety
    /// `y` must have the rectangle of `x`'s tokens and `outputs`, and no other thread may write it.
    pub(crate) unsafe fn multiply_narrow(
        &self,
        x: &PackedTokens,
        w: NarrowMat,
        outputs: Range<usize>,
        y: &SharedOutput,
    ) {
        let kernel = Microkernel::new(self.simd, self.precision);
        let per_word = self.simd.values_per_word(self.precision);
        let panel_words = kernel.cols * w.cols.div_ceil(per_word);
        let tokens = x.tokens.len();
        assert!(tokens.div_ceil(kernel.cols) * panel_words <= x.panels.len(), "shapes disagree");
        let wide = tokens.next_multiple_of(kernel.lanes);
        let strip_rows = strip_rows(tokens, w.cols);
        SCRATCH.with_borrow_mut(|[values, words, results]| {
            for first in outputs.clone().step_by(strip_rows) {
                let strip = w.part(first..outputs.end.min(first + strip_rows), 0..w.cols);
                let results = aligned(results, strip.rows * wide);
                for depth in blocks(w.cols, even_parts(w.cols, DEPTH_VALUES, QUANT_BLOCK)) {
                    for rows in blocks(strip.rows, kernel.rows) {
                        let piece = strip.part(rows.clone(), depth.clone());
                        let done = depth.start * strip.rows + rows.start * depth.len();
                        let left = match piece.bf16_pairs().filter(|_| per_word == 2) {
                            Some(pairs) => pairs,
                            None => {
                                let values = aligned(values, piece.rows * piece.cols);
                                piece.dequantize(self.simd, values);
                                let left = Operand::rows(Mat::new(values, piece.cols));
                                left.words(self.simd, self.precision, words).mat
                            }
                        };
                        let block = Tile {
                            rows: left.rows,
                            cols: wide,
                            depth: left.cols,
                            p: left.data.as_ptr(),
                            p_stride: left.stride,
                            q: x.panels[depth.start / per_word * kernel.cols..].as_ptr(),
                            q_stride: kernel.cols,
                            c: results[rows.start * wide..].as_mut_ptr(),
                            c_stride: wide,
                            resume: depth.start > 0,
                            ahead: strip.prefetch_below(done, left.rows, per_word),
                        };
                        // SAFETY: the panels are whole, and `results` has these rows.
                        unsafe { kernel.run(block, panel_words) };
                    }
                }
                let results = Mat::new(results, wide).part(0..strip.rows, 0..tokens);
                // SAFETY: with rows and columns swapped, this lies in the caller's rectangle.
                unsafe { transpose_to(self.simd, results, y.at(x.tokens.start, first), y.cols) };
            }
        });
    }
}
