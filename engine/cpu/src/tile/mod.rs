//! The microkernel, or register tile, under every GEMM: `c[i][j] (+)= Σ p[i][k] · q[k][j]`.
//!
//! `p` is broadcast one word at a time, so it can be read where it lies, with no packing. A word
//! is one f32 or two bf16 values. Each result is one chain of fused multiply-adds in the order of
//! `k`, whatever tile it falls in, and a chain can be stored and resumed: hence batch invariance.

#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
#[cfg(target_arch = "x86_64")]
mod widening;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::simd::{Simd, SimdLevel};
use crate::{Mat, Precision};

/// The operands of one call of the microkernel. Strides count words.
#[derive(Clone, Copy)]
pub(crate) struct Tile {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) depth: usize,
    pub(crate) p: *const f32,
    pub(crate) p_stride: usize,
    pub(crate) q: *const f32,
    pub(crate) q_stride: usize,
    pub(crate) c: *mut f32,
    pub(crate) c_stride: usize,
    /// Whether to continue from the values in `c`, rather than from zero.
    pub(crate) resume: bool,
    pub(crate) ahead: Prefetch,
}

/// Rows to prefetch while a tile is computed. They are never read, so they may lie anywhere.
#[derive(Clone, Copy)]
pub(crate) struct Prefetch {
    /// The first address to prefetch, or null for none.
    first: *const f32,
    stride: usize,
    /// The distance from the cache lines that are prefetched together to the next ones, in words.
    step: usize,
}

impl Prefetch {
    pub(crate) const NONE: Self = Self { first: std::ptr::null(), stride: 0, step: 0 };

    /// Prefetches the matrix `rows` from its row `row` on.
    pub(crate) fn from(rows: Mat, row: usize) -> Self {
        let first = rows.data.as_ptr().wrapping_add(row * rows.stride);
        Self { first, stride: rows.stride, step: LINE }
    }

    /// Prefetches from `first` on, `words` for each cache line that a tile reads of one of its `rows`.
    pub(crate) fn in_order(first: *const f32, words: usize, rows: usize) -> Self {
        Self { first, stride: words, step: rows * words }
    }

    /// The rows to prefetch for the tile that starts at `row`.
    fn of_tile(self, row: usize, tile: &Tile) -> Self {
        match self.first.wrapping_add(row * self.stride) {
            // Memory is quickest in order.
            first if self.stride == tile.depth => {
                Self { first, stride: LINE, step: tile.rows * LINE }
            }
            first => Self { first, ..self },
        }
    }
}

/// The microkernel of one SIMD level and precision, and the largest tile that it takes.
#[derive(Clone, Copy)]
pub(crate) struct Microkernel {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) lanes: usize,
    whole_vectors: unsafe fn(&Tile),
    /// A whole tile that also widens as many rows of bf16 pairs to dense rows of f32, if there is one.
    widening: Option<unsafe fn(&Tile, Mat, &mut [f32])>,
}

/// The number of words in a cache line.
pub(crate) const LINE: usize = 16;
const ROWS_MAX: usize = 8;
const COLS_MAX: usize = 48;

impl Microkernel {
    pub(crate) fn new(simd: Simd, precision: Precision) -> Self {
        let (rows, vectors, lanes, whole_vectors): (_, usize, _, unsafe fn(&Tile)) =
            match (simd.0, simd.values_per_word(precision)) {
                (SimdLevel::Portable, _) => (8, 3, 4, any_shape::<[f32; 4]>),
                #[cfg(test)]
                (SimdLevel::PortableWide, 2) => (8, 3, 16, any_shape::<PortablePairs>),
                #[cfg(test)]
                (SimdLevel::PortableWide, _) => (8, 3, 16, any_shape::<[f32; 16]>),
                #[cfg(target_arch = "x86_64")]
                (SimdLevel::Avx2, _) => (6, 2, 8, x86::avx2),
                #[cfg(target_arch = "x86_64")]
                (SimdLevel::Avx512Bf16, 2) => (8, 3, 16, x86::avx512_bf16),
                #[cfg(target_arch = "x86_64")]
                (SimdLevel::Avx512 | SimdLevel::Avx512Bf16, _) => (8, 3, 16, x86::avx512),
                #[cfg(target_arch = "aarch64")]
                (SimdLevel::Neon, _) => (8, 3, 4, neon::tile),
            };
        let widening: Option<unsafe fn(&Tile, Mat, &mut [f32])> = match (simd.0, precision) {
            #[cfg(target_arch = "x86_64")]
            (SimdLevel::Avx2, Precision::F32) => Some(widening::avx2),
            _ => None,
        };
        Self { rows, cols: vectors * lanes, lanes, whole_vectors, widening }
    }

    /// Computes a block of any size, tile by tile. Panel `n` of `q`, which holds the columns from
    /// `n · self.cols` on, starts `n · panel_words` after `block.q`.
    ///
    /// # Safety
    /// `p` and `c` must cover the block, `c` for this thread alone. Each row of `q` must be
    /// readable up to a whole number of vectors.
    pub(crate) unsafe fn run(&self, block: Tile, panel_words: usize) {
        for row in (0..block.rows).step_by(self.rows) {
            for (panel, col) in (0..block.cols).step_by(self.cols).enumerate() {
                let mut tile = Tile {
                    rows: self.rows.min(block.rows - row),
                    cols: self.cols.min(block.cols - col),
                    p: block.p.wrapping_add(row * block.p_stride),
                    q: block.q.wrapping_add(panel * panel_words),
                    c: block.c.wrapping_add(row * block.c_stride + col),
                    ..block
                };
                tile.ahead =
                    if panel == 0 { block.ahead.of_tile(row, &tile) } else { Prefetch::NONE };
                // SAFETY: the tile lies within the caller's block.
                unsafe { self.one(tile) };
            }
        }
    }

    /// As [`run`](Self::run), and if it can, this also widens the bf16 pairs `next` into `widened`, which
    /// costs almost nothing meanwhile. Returns whether it did.
    ///
    /// # Safety
    /// As for [`run`](Self::run), with packed panels, and with an `ahead` that goes in order.
    pub(crate) unsafe fn run_and_widen(
        &self,
        mut block: Tile,
        panel_words: usize,
        next: Option<Mat>,
        widened: &mut [f32],
    ) -> bool {
        let suits = |next: &Mat| {
            [block.rows, next.rows] == [self.rows; 2]
                && [block.p_stride, 2 * next.cols] == [block.depth; 2]
                && block.depth.is_multiple_of(LINE)
                && block.cols >= self.cols
        };
        let widening = self.widening.zip(next.filter(suits));
        if let Some((widening, next)) = widening {
            // SAFETY: the first tile of the caller's block is whole, and of the shape of `next`.
            unsafe { widening(&Tile { cols: self.cols, ..block }, next, widened) };
            block.cols -= self.cols;
            block.q = block.q.wrapping_add(panel_words);
            block.c = block.c.wrapping_add(self.cols);
            block.ahead = Prefetch::NONE;
        }
        // SAFETY: the rest of the caller's block.
        unsafe { self.run(block, panel_words) };
        widening.is_some()
    }

    /// `c (+)= p · q`, where nothing is packed. `q` and `c` are rows of `cols`, and `q` must go on to a
    /// whole number of vectors after the start of its last row.
    pub(crate) fn multiply(&self, p: Mat, q: &[f32], cols: usize, c: &mut [f32], add: bool) {
        let read = (p.cols - 1) * cols + cols.next_multiple_of(self.lanes);
        assert!(read <= q.len() && c.len() == p.rows * cols, "shapes disagree");
        let block = Tile {
            rows: p.rows,
            cols,
            depth: p.cols,
            p: p.data.as_ptr(),
            p_stride: p.stride,
            q: q.as_ptr(),
            q_stride: cols,
            c: c.as_mut_ptr(),
            c_stride: cols,
            resume: add,
            ahead: Prefetch::NONE,
        };
        // SAFETY: the shapes have been checked, and `c` is borrowed exclusively.
        unsafe { self.run(block, self.cols) }
    }

    /// Computes a block like [`run`](Self::run), but takes each packed panel through all the rows
    /// before the next panel.
    pub(crate) unsafe fn run_by_panels(&self, block: Tile) {
        let panel_words = self.cols * block.depth;
        for (panel, col) in (0..block.cols).step_by(self.cols).enumerate() {
            let q = block.q.wrapping_add(panel * panel_words);
            // The first tiles fetch the next panel, each as much as it reads of `p`.
            let mut fetched = 0;
            let next = q.wrapping_add(panel_words);
            for row in (0..block.rows).step_by(self.rows) {
                let rows = self.rows.min(block.rows - row);
                let ahead = match fetched < panel_words {
                    true => Prefetch {
                        first: next.wrapping_add(fetched),
                        stride: LINE,
                        step: rows * LINE,
                    },
                    false => Prefetch::NONE,
                };
                fetched += rows * block.depth;
                let p = row * block.p_stride;
                let c = row * block.c_stride + col;
                let p = block.p.wrapping_add(p);
                let c = block.c.wrapping_add(c);
                let next_c = match row + rows < block.rows {
                    true => c.wrapping_add(rows * block.c_stride),
                    false => block.c.wrapping_add(col + self.cols),
                };
                for row in 0..self.rows {
                    let lines = (0..self.cols).step_by(LINE);
                    lines.for_each(|col| prefetch(next_c.wrapping_add(row * block.c_stride + col)));
                }
                let cols = self.cols.min(block.cols - col);
                // SAFETY: the tile lies within the caller's block.
                unsafe { self.one(Tile { rows, cols, p, q, c, ahead, ..block }) };
            }
        }
    }

    #[inline(always)]
    unsafe fn one(&self, tile: Tile) {
        // SAFETY: the caller vouches for the tile, and `of` chose a routine for a level that the
        // processor has.
        unsafe {
            // Lanes are a power of two, and a division would be felt here.
            match tile.cols & (self.lanes - 1) {
                0 => (self.whole_vectors)(&tile),
                _ => self.ragged(tile),
            }
        }
    }

    /// Computes a tile whose last vector would overrun `c`, by way of a copy.
    unsafe fn ragged(&self, tile: Tile) {
        let mut copy = [0.0f32; ROWS_MAX * COLS_MAX];
        let c = copy.as_mut_ptr();
        // SAFETY: `copy` holds the largest tile, and only `cols` values a row touch the real `c`.
        unsafe {
            for row in (0..tile.rows).filter(|_| tile.resume) {
                c.add(row * COLS_MAX).copy_from(tile.c.add(row * tile.c_stride), tile.cols);
            }
            (self.whole_vectors)(&Tile { c, c_stride: COLS_MAX, ..tile });
            for row in 0..tile.rows {
                tile.c.add(row * tile.c_stride).copy_from(c.add(row * COLS_MAX), tile.cols);
            }
        }
    }
}

/// A register of f32 lanes. Every method needs its instructions to be present.
trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(value: f32) -> Self;
    /// `self + a · b`, rounded once. Where words are pairs of bf16 values, that for each of the two.
    unsafe fn fma(self, a: Self, b: Self) -> Self;
}

#[inline(always)]
unsafe fn any_shape<V: Vector>(tile: &Tile) {
    macro_rules! by_rows {
        ($vectors:literal: $($rows:literal)*) => {
            match tile.rows {
                // SAFETY: the caller's contract is that of `fixed_shape`.
                $($rows => unsafe { fixed_shape::<V, $rows, $vectors>(tile) },)*
                rows => unreachable!("a tile of {rows} rows"),
            }
        };
    }
    match tile.cols.div_ceil(V::LANES) {
        1 => by_rows!(1: 1 2 3 4 5 6 7 8),
        2 => by_rows!(2: 1 2 3 4 5 6 7 8),
        _ => by_rows!(3: 1 2 3 4 5 6 7 8),
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds keep the tile in registers")]
unsafe fn fixed_shape<V: Vector, const ROWS: usize, const VECTORS: usize>(tile: &Tile) {
    let Tile { depth, p, p_stride, mut q, q_stride, c, c_stride, resume, .. } = *tile;
    // SAFETY: every access is to `ROWS` rows, `depth` steps and `VECTORS` whole vectors, which the
    // caller of `Microkernel::run` or `Microkernel::ragged` has made valid.
    unsafe {
        let at = |row: usize, vector: usize| c.add(row * c_stride + vector * V::LANES).cast::<V>();
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        if resume {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = at(row, vector).read_unaligned();
                }
            }
        }
        macro_rules! step {
            ($k:expr) => {
                let across = q.cast::<[V; VECTORS]>().read_unaligned();
                q = q.wrapping_add(q_stride);
                for row in 0..ROWS {
                    let word = V::splat(p.add(row * p_stride + $k).read());
                    for vector in 0..VECTORS {
                        let sum = &mut sums[row][vector];
                        *sum = sum.fma(word, across[vector]);
                    }
                }
            };
        }
        let lines_end = depth / LINE * LINE;
        let Prefetch { first, stride, step } = tile.ahead;
        for line in (0..lines_end).step_by(LINE) {
            for row in (0..ROWS).filter(|_| !first.is_null()) {
                prefetch(first.wrapping_add(row * stride + line / LINE * step));
            }
            for k in 0..LINE {
                step!(line + k);
            }
        }
        for k in lines_end..depth {
            step!(k);
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                at(row, vector).write_unaligned(sums[row][vector]);
            }
        }
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    neon::prefetch(address);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

impl<const N: usize> Vector for [f32; N] {
    const LANES: usize = N;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; N]
    }

    #[inline(always)]
    unsafe fn fma(self, a: Self, b: Self) -> Self {
        std::array::from_fn(|lane| a[lane].mul_add(b[lane], self[lane]))
    }
}

/// `vdpbf16ps` in plain Rust, so that any machine tests the code around it.
#[cfg(test)]
#[derive(Clone, Copy)]
#[repr(transparent)]
struct PortablePairs([f32; 16]);

#[cfg(test)]
impl Vector for PortablePairs {
    const LANES: usize = 16;

    unsafe fn splat(value: f32) -> Self {
        Self([value; 16])
    }

    unsafe fn fma(self, a: Self, b: Self) -> Self {
        let high = |word: f32| f32::from_bits(word.to_bits() & 0xffff_0000);
        let low = |word: f32| f32::from_bits(word.to_bits() << 16);
        Self(std::array::from_fn(|lane| {
            let [a, b] = [a.0[lane], b.0[lane]];
            low(a).mul_add(low(b), high(a).mul_add(high(b), self.0[lane]))
        }))
    }
}
