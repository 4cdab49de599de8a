//! Launches AdamW, and the sums for the gradient's norm.

use rollgraph_device::{AdamStep, Buffer, DType, SliceMut, View};
use rollgraph_error::Result;

use crate::dtypes::Values;
use crate::gpu::Gpu;
use crate::stream::{offset, words};
use crate::{Cost, Grid};

/// The most thread blocks that add up one tensor's squares. The host adds up their sums.
const SQUARES_BLOCKS_MAX: usize = 1024;

impl Gpu {
    /// `Σ value²` over all of `tensors`, with one wait.
    pub(crate) fn launch_squares(&self, tensors: &[View]) -> Result<f64> {
        let stream = &self.stream;
        let blocks = |values: &View| values.len().div_ceil(4096).min(SQUARES_BLOCKS_MAX);
        let mut sums = stream.buffer(tensors.iter().map(blocks).sum());
        let mut next = stream.write(&mut sums);
        for values in tensors {
            let widened = stream.widened(*values);
            let grid = Grid::new([blocks(values), 1], 256, 0).costing(Cost::of(&[widened.view()]));
            let arguments = words![next, stream.dense(widened.view()), values.len()];
            // SAFETY: there is a sum for each block.
            unsafe { stream.launch(c"sum_squares", grid, &arguments) };
            next = offset(next, blocks(values));
        }
        Ok(stream.to_vec(sums.view())?.into_iter().map(f64::from).sum())
    }

    /// An AdamW step on `weights`, which also rounds them into `working`, if there is one.
    pub(crate) fn launch_adamw(
        &self,
        step: AdamStep,
        weights: SliceMut,
        gradient: SliceMut,
        moments: &mut Buffer,
        working: Option<SliceMut>,
    ) {
        let stream = &self.stream;
        let len = weights.range.len();
        assert!(gradient.range.len() == len && moments.len() == 2 * len, "shapes disagree");
        assert!(working.as_ref().is_none_or(|working| working.range.len() == len));
        let working_bytes = working.as_ref().map_or(0, |working| working.buffer.dtype().bytes(len));
        let working = working.map_or(Values::NONE, |own| stream.range_mut(own.buffer, own.range));
        let weights = stream.write_range(weights.buffer, &weights.range);
        let gradient = stream.write_range(gradient.buffer, &gradient.range);
        let first = stream.write(moments);
        let places = words![weights, gradient, first, offset(first, len), working, len];
        let arguments =
            [&places[..], step.coefficients().map(|value| words![value]).as_flattened()].concat();
        let grid =
            Grid::values(len).costing(Cost::bytes(DType::F32.bytes(8 * len) + working_bytes));
        // SAFETY: all have `len` values.
        unsafe { stream.launch(c"adamw_step", grid, &arguments) };
    }
}
