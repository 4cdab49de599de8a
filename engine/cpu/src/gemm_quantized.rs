//! The forward GEMM of a linear layer whose weights are quantised or bf16.
//!
//! A few rows of weights at a time are dequantised into the level-1 cache, and multiplied there by
//! a block of packed tokens. Each result is the same chain of multiply-adds as in `gemm.rs`, so it
//! has the bits that the dequantised weights would give in f32, whatever the batch.

use std::cell::RefCell;
use std::ops::Range;

use rollgraph_numerics::QUANT_BLOCK;

use crate::blocks::{blocks, even_parts};
use crate::caches::block_words;
use crate::gemm::{GemmTask, SharedOutput};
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
        let depth_values = even_parts(w.cols, DEPTH_VALUES, QUANT_BLOCK);
        let strips = blocks(outputs.len(), strip_rows)
            .map(|strip| outputs.start + strip.start..outputs.start + strip.end);
        let pieces = strips.flat_map(|strip| Piece::all(strip, kernel.rows, w.cols, depth_values));
        let mut pieces = pieces.peekable();
        SCRATCH.with_borrow_mut(|[values, words, results]| {
            let results = aligned(results, strip_rows * wide);
            let piece_len = kernel.rows * depth_values;
            let (mut values, mut next_values) =
                aligned(values, 2 * piece_len).split_at_mut(piece_len);
            let mut is_dequantized = false;
            while let Some(piece) = pieces.next() {
                let own = piece.of(w);
                let Piece { strip, rows, depth } = piece;
                let left = match own.bf16_pairs().filter(|_| per_word == 2) {
                    Some(pairs) => pairs,
                    None => {
                        let values = &mut values[..own.rows * own.cols];
                        if !is_dequantized {
                            own.dequantize(self.simd, values);
                        }
                        let left = Operand::rows(Mat::new(values, own.cols));
                        left.words(self.simd, self.precision, words).mat
                    }
                };
                let done = depth.start * strip.len() + rows.start * depth.len();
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
                    ahead: w
                        .part(strip.clone(), 0..w.cols)
                        .prefetch_below(done, left.rows, per_word),
                };
                let next = pieces.peek().and_then(|next| next.of(w).bf16_pairs());
                // SAFETY: the panels are whole, and `results` has these rows.
                is_dequantized =
                    unsafe { kernel.run_and_widen(block, panel_words, next, next_values) };
                if is_dequantized {
                    std::mem::swap(&mut values, &mut next_values);
                }
                if rows.end == strip.len() && depth.end == w.cols {
                    let results = Mat::new(results, wide).part(0..strip.len(), 0..tokens);
                    let corner = y.at(x.tokens.start, strip.start);
                    // SAFETY: with rows and columns swapped, this lies in the caller's rectangle.
                    unsafe { transpose_to(self.simd, results, corner, y.cols) };
                }
            }
        });
    }
}

/// The weights of one row of tiles: some `rows` of a `strip` of outputs, and a part of the `depth`.
struct Piece {
    strip: Range<usize>,
    rows: Range<usize>,
    depth: Range<usize>,
}

impl Piece {
    /// The pieces of `strip`, in the order in which they are multiplied.
    fn all(
        strip: Range<usize>,
        rows: usize,
        depth: usize,
        depth_values: usize,
    ) -> impl Iterator<Item = Self> {
        blocks(depth, depth_values).flat_map(move |depth| {
            let strip = strip.clone();
            blocks(strip.len(), rows).map(move |rows| Self {
                strip: strip.clone(),
                rows,
                depth: depth.clone(),
            })
        })
    }

    fn of<'a>(&self, w: NarrowMat<'a>) -> NarrowMat<'a> {
        w.part(
            self.strip.start + self.rows.start..self.strip.start + self.rows.end,
            self.depth.clone(),
        )
    }
}
