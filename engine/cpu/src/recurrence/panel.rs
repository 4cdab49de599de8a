//! Some columns of one head's state, small enough to stay in the first-level cache for a whole run.
//!
//! The delta rule changes each column of a state independently, so a task takes one panel after another
//! through all its tokens. A stored state is its panels one after another, each `[row][column]`.

use std::ops::Range;

use rollgraph_numerics::DeltaHeads;

/// The most columns in a panel.
const LANES: usize = 32;

/// A value for each column of a panel. Those past its last column are zero.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Lanes(pub(super) [f32; LANES]);

impl Lanes {
    #[inline(always)]
    pub(super) fn of(values: &[f32]) -> Self {
        let mut lanes = Self::default();
        match values.first_chunk() {
            Some(whole) => lanes.0 = *whole,
            None => lanes.0[..values.len()].copy_from_slice(values),
        }
        lanes
    }

    #[inline(always)]
    pub(super) fn write(&self, to: &mut [f32]) {
        match to.first_chunk_mut() {
            Some(whole) => *whole = self.0,
            None => to.copy_from_slice(&self.0[..to.len()]),
        }
    }

    #[inline(always)]
    pub(super) fn times(mut self, factor: f32) -> Self {
        for value in &mut self.0 {
            *value *= factor;
        }
        self
    }

    /// `self += factor · other`.
    #[inline(always)]
    pub(super) fn add_scaled(&mut self, factor: f32, other: &Self) {
        for (value, other) in self.0.iter_mut().zip(&other.0) {
            *value = factor.mul_add(*other, *value);
        }
    }
}

/// The columns of each panel of a matrix that has `cols`.
pub(super) fn panels(cols: usize) -> impl Iterator<Item = Range<usize>> {
    (0..cols).step_by(LANES).map(move |first| first..cols.min(first + LANES))
}

pub(super) struct Panel(Vec<Lanes>);

impl Panel {
    pub(super) fn zeros(rows: usize) -> Self {
        Self(vec![Lanes::default(); rows])
    }

    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.0.fill(Lanes::default());
    }

    /// Takes the columns `cols` of a head's `state`, to the bit.
    #[inline(always)]
    pub(super) fn load(&mut self, state: &[f32], cols: &Range<usize>) {
        let stored = state[cols.start * self.0.len()..].chunks_exact(cols.len());
        for (row, stored) in self.0.iter_mut().zip(stored) {
            *row = Lanes::of(stored);
        }
    }

    /// Adds the columns `cols` of a head's `state`.
    #[inline(always)]
    pub(super) fn add(&mut self, state: &[f32], cols: &Range<usize>) {
        let stored = state[cols.start * self.0.len()..].chunks_exact(cols.len());
        for (row, stored) in self.0.iter_mut().zip(stored) {
            row.add_scaled(1.0, &Lanes::of(stored));
        }
    }

    /// Adds the columns `keys` of the transpose of a head's `state`.
    #[inline(always)]
    pub(super) fn add_transposed(&mut self, heads: DeltaHeads, state: &[f32], keys: &Range<usize>) {
        for cols in panels(heads.value_dim) {
            let stored = &state[cols.start * heads.key_dim + keys.start * cols.len()..];
            for (lane, stored) in stored.chunks_exact(cols.len()).take(keys.len()).enumerate() {
                for (row, stored) in self.0[cols.clone()].iter_mut().zip(stored) {
                    row.0[lane] += stored;
                }
            }
        }
    }

    /// Writes the columns `cols` of a head's `state`.
    #[inline(always)]
    pub(super) fn store(&self, state: &mut [f32], cols: &Range<usize>) {
        let stored = state[cols.start * self.0.len()..].chunks_exact_mut(cols.len());
        for (row, stored) in self.0.iter().zip(stored) {
            row.write(stored);
        }
    }

    /// `Pᵀ · vector`.
    #[inline(always)]
    pub(super) fn read(&self, vector: &[f32]) -> Lanes {
        let mut sums = Lanes::default();
        for (row, factor) in self.0.iter().zip(vector) {
            sums.add_scaled(*factor, row);
        }
        sums
    }

    /// `P ← decay · P + vector · lanesᵀ`, and then `Pᵀ · query`. An unused result costs nothing.
    #[inline(always)]
    pub(super) fn update(
        &mut self,
        decay: f32,
        vector: &[f32],
        lanes: &Lanes,
        query: &[f32],
    ) -> Lanes {
        let mut sums = Lanes::default();
        for ((row, factor), query) in self.0.iter_mut().zip(vector).zip(query) {
            let mut updated = row.times(decay);
            updated.add_scaled(*factor, lanes);
            sums.add_scaled(*query, &updated);
            *row = updated;
        }
        sums
    }

    /// Zeroes negligible values. A gradient that only decays would else become subnormal and stay so,
    /// which is slow.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        for row in &mut self.0 {
            for value in &mut row.0 {
                *value = if value.abs() < 1e-30 { 0.0 } else { *value };
            }
        }
    }
}
