//! The two backward GEMMs of a linear layer: for the input's gradient and for the weight's.
//!
//! All threads pack one operand, once. Each then takes bands of the other, which stay in its
//! level-2 cache while the packed panels go past.

use std::cell::RefCell;
use std::ops::Range;

use crate::blocks::{blocks, even_parts};
use crate::caches::block_words;
use crate::gemm::{SharedOutput, TASK_WORK_MIN};
use crate::pack::{Operand, aligned, transpose};
use crate::quantized::NarrowMat;
use crate::tile::{Microkernel, Prefetch, Tile, prefetch};
use crate::{Cpu, Mat, MatMut, Precision, Simd};

/// The depth, in words, that is summed before partial results are stored, to be resumed later.
const DEPTH_WORDS: usize = 576;
/// The fewest rows of a band. It is a whole number of tiles at every SIMD level.
const BAND_ROWS_MIN: usize = 24;
/// The number of words that are packed at once, sized for an L3 cache.
const PACKED_WORDS: usize = 1 << 20;
/// The number of lanes that one task packs. It is a whole number of panels at every SIMD level.
const PACK_LANES: usize = 192;

impl Cpu {
    /// `dx = dy · w`, or `dx += dy · w`.
    pub fn linear_input_gradient(&self, dy: Mat, w: Mat, dx: MatMut, add: bool) {
        self.multiply(Operand::rows(dy), Packed::F32(w), dx, add);
    }

    /// As [`linear_input_gradient`](Self::linear_input_gradient), for weights that are dequantised
    /// as they are packed.
    pub(crate) fn narrow_input_gradient(&self, dy: Mat, w: NarrowMat, dx: MatMut, add: bool) {
        self.multiply(Operand::rows(dy), Packed::Narrow(w), dx, add);
    }

    /// `dw += dyᵀ · x`.
    pub fn linear_weight_gradient(&self, dy: Mat, x: Mat, dw: MatMut) {
        self.multiply(Operand::cols(dy), Packed::F32(x), dw, true);
    }

    fn multiply(&self, p: Operand, q: Packed, c: MatMut, add: bool) {
        let gemm = BackwardGemm::new(self.simd, self.precision, p, q, c, add);
        PACKED_PANELS.with_borrow_mut(|packed| {
            for depths in gemm.rounds() {
                let parts = gemm.parts(&depths, packed);
                self.pool.each(parts.into_iter(), |(q, panels)| gemm.pack(q, panels));
                let packed = aligned(packed, gemm.len(&depths));
                let bands = gemm.bands(self.pool.threads());
                // SAFETY: bands are disjoint rectangles of a result that is borrowed exclusively.
                self.pool
                    .each(bands.into_iter(), |band| unsafe { gemm.run(band, &depths, packed) });
            }
        });
    }
}

thread_local! {
    /// The packed panels of the GEMM that this thread has started, which all threads read.
    static PACKED_PANELS: RefCell<Vec<f32>> = RefCell::default();
    static SCRATCH: RefCell<[Vec<f32>; 2]> = RefCell::default();
}

/// The operand that is packed. Its depth runs down each column.
#[derive(Clone, Copy)]
enum Packed<'a> {
    F32(Mat<'a>),
    Narrow(NarrowMat<'a>),
}

impl Packed<'_> {
    fn lanes(self) -> usize {
        match self {
            Self::F32(mat) => mat.cols,
            Self::Narrow(mat) => mat.cols,
        }
    }

    fn depth(self) -> usize {
        match self {
            Self::F32(mat) => mat.rows,
            Self::Narrow(mat) => mat.rows,
        }
    }

    fn part(self, lanes: Range<usize>, depth: Range<usize>) -> Self {
        match self {
            Self::F32(mat) => Self::F32(mat.part(depth, lanes)),
            Self::Narrow(mat) => Self::Narrow(mat.part(depth, lanes)),
        }
    }
}

struct BackwardGemm<'a> {
    simd: Simd,
    precision: Precision,
    kernel: Microkernel,
    p: Operand<'a>,
    q: Packed<'a>,
    c: SharedOutput<'a>,
    add: bool,
}

/// A rectangle of the result, which one thread computes.
struct Band {
    rows: Range<usize>,
    cols: Range<usize>,
}

impl<'a> BackwardGemm<'a> {
    fn new(
        simd: Simd,
        precision: Precision,
        p: Operand<'a>,
        q: Packed<'a>,
        c: MatMut<'a>,
        add: bool,
    ) -> Self {
        let fits = p.depth() == q.depth() && (c.rows, c.cols) == (p.lanes(), q.lanes());
        assert!(fits, "shapes disagree");
        assert!(q.depth() > 0 || add || c.data.is_empty(), "a GEMM with an inner dimension of 0");
        Self {
            simd,
            precision,
            kernel: Microkernel::new(simd, precision),
            p,
            q,
            c: SharedOutput::new(c),
            add,
        }
    }

    fn words(&self, depth: &Range<usize>) -> usize {
        depth.len().div_ceil(self.simd.values_per_word(self.precision))
    }

    fn padded_lanes(&self) -> usize {
        self.q.lanes().next_multiple_of(self.kernel.cols)
    }

    /// The number of words in the packed panels of `depths`.
    fn len(&self, depths: &[Range<usize>]) -> usize {
        depths.iter().map(|depth| self.words(depth) * self.padded_lanes()).sum()
    }

    /// The blocks of depth, in the sets that are packed at once.
    fn rounds(&self) -> Vec<Vec<Range<usize>>> {
        let size =
            even_parts(self.q.depth(), DEPTH_WORDS * self.simd.values_per_word(self.precision), 16);
        let all = Vec::from_iter(blocks(self.q.depth(), size));
        let together = PACKED_WORDS / (DEPTH_WORDS * self.padded_lanes().max(1));
        all.chunks(together.max(1)).map(Vec::from).collect()
    }

    /// Pieces of `q`, each with its place in `packed`.
    fn parts<'p>(
        &self,
        depths: &[Range<usize>],
        packed: &'p mut Vec<f32>,
    ) -> Vec<(Packed<'a>, &'p mut [f32])> {
        let mut rest = aligned(packed, self.len(depths));
        let mut parts = Vec::new();
        for depth in depths {
            for lanes in blocks(self.q.lanes(), PACK_LANES) {
                let len = lanes.len().next_multiple_of(self.kernel.cols) * self.words(depth);
                let panels = rest.split_off_mut(..len).expect("the length counts every part");
                parts.push((self.q.part(lanes, depth.clone()), panels));
            }
        }
        parts
    }

    fn pack(&self, q: Packed, panels: &mut [f32]) {
        SCRATCH.with_borrow_mut(|[words, values]| {
            let q = match q {
                Packed::F32(mat) => mat,
                Packed::Narrow(mat) => {
                    let values = aligned(values, mat.rows * mat.cols);
                    mat.dequantize(self.simd, values);
                    Mat::new(values, mat.cols)
                }
            };
            Operand::cols(q).words(self.simd, self.precision, words).pack_panels(
                self.simd,
                self.kernel.cols,
                panels,
            );
        });
    }

    /// Bands that shrink towards the end, so that threads finish together.
    fn bands(&self, threads: usize) -> Vec<Band> {
        let fewest = BAND_ROWS_MIN;
        // A band leaves room for the packed panel that it is multiplied by, and for the next one.
        let most = block_words() * 3 / 4 / DEPTH_WORDS / fewest * fewest;
        let rows = self.p.lanes();
        let lanes = self.q.lanes();
        let worthwhile = (rows * lanes * self.q.depth() / TASK_WORK_MIN).max(1);
        let across = (4 * threads).min(worthwhile).div_ceil(rows.div_ceil(fewest).max(1));
        let width = even_parts(lanes, lanes.div_ceil(across).max(1), self.kernel.cols);
        let mut bands = Vec::new();
        let mut first = 0;
        while first < rows {
            let share = if threads == 1 { most } else { 2 * (rows - first) / (3 * threads) };
            let end = rows.min(first + share.clamp(fewest, most).next_multiple_of(fewest));
            bands.extend(blocks(lanes, width).map(|cols| Band { rows: first..end, cols }));
            first = end;
        }
        bands
    }

    /// # Safety
    /// No other thread may run a band that overlaps this one.
    unsafe fn run(&self, Band { rows, cols }: Band, depths: &[Range<usize>], mut packed: &[f32]) {
        let Self { simd, kernel, .. } = *self;
        SCRATCH.with_borrow_mut(|[words, band]| {
            for depth in depths {
                let depth_words = self.words(depth);
                let source = self.p.part(rows.clone(), depth.clone());
                let panels = packed.split_off(..self.padded_lanes() * depth_words).expect("packed");
                let source = source.words(simd, self.precision, words);
                let band = aligned(band, rows.len() * depth_words);
                // Rows that lie far apart would compete for the same few lines of the caches.
                let left = if source.along_rows && source.mat.stride <= DEPTH_WORDS {
                    source.mat
                } else {
                    match source.along_rows {
                        true => copy(source.mat, band),
                        false => transpose(simd, source.mat, band, depth_words),
                    }
                    Mat::new(band, depth_words)
                };
                let block = Tile {
                    rows: rows.len(),
                    cols: cols.len(),
                    depth: depth_words,
                    p: left.data.as_ptr(),
                    p_stride: left.stride,
                    q: panels[cols.start * depth_words..].as_ptr(),
                    q_stride: kernel.cols,
                    c: self.c.at(rows.start, cols.start),
                    c_stride: self.c.cols,
                    resume: self.add || depth.start > 0,
                    ahead: Prefetch::NONE,
                };
                // SAFETY: `new` checked the shapes, the panels are padded to whole vectors, and the
                // band is this thread's.
                unsafe { kernel.run_by_panels(block) };
            }
        });
    }
}

fn copy(from: Mat, to: &mut [f32]) {
    for (row, to) in to.chunks_exact_mut(from.cols).enumerate() {
        let later = from.data.as_ptr().wrapping_add((row + 2) * from.stride);
        (0..from.cols).step_by(16).for_each(|col| prefetch(later.wrapping_add(col)));
        to.copy_from_slice(from.row(row));
    }
}
