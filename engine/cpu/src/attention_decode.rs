//! The products of attention for one decoded token, which reads each key and value once, from memory.
//!
//! The microkernel would take a page in strides, which the processor's prefetcher cannot follow. These
//! read it in order, and fetch the next one meanwhile. Each result is the same chain of multiply-adds.

use crate::tile::{LINE, Tile, prefetch};

/// The most rows that are taken this way. Beyond them the microkernel is used, which loads a key once
/// for several.
pub(crate) const ROWS_MAX: usize = 8;
/// The number of results that are summed at once, in registers.
pub(crate) const SUMS: usize = 64;

/// Computes `block`, whose columns are a multiple of [`SUMS`], and prefetches as many values from `next`
/// on as it reads of `q`.
///
/// # Safety
/// As for [`Microkernel::run`](crate::tile::Microkernel::run).
#[inline(always)]
pub(crate) unsafe fn multiply_in_order(block: Tile, mut next: *const f32) {
    let pace = SUMS.div_ceil(block.rows);
    for row in 0..block.rows {
        for col in (0..block.cols).step_by(SUMS) {
            // SAFETY: the caller vouches for these rows and columns of `p`, `q` and `c`.
            unsafe {
                let c = block.c.add(row * block.c_stride + col).cast::<[f32; SUMS]>();
                let mut sums = if block.resume { c.read() } else { [0.0; SUMS] };
                for k in 0..block.depth {
                    (0..pace).step_by(LINE).for_each(|at| prefetch(next.wrapping_add(at)));
                    next = next.wrapping_add(pace);
                    let p = block.p.add(row * block.p_stride + k).read();
                    let q = &*block.q.add(k * block.q_stride + col).cast::<[f32; SUMS]>();
                    for lane in 0..SUMS {
                        sums[lane] = p.mul_add(q[lane], sums[lane]);
                    }
                }
                c.write(sums);
            }
        }
    }
}
