//! Stored factors and soft caps.

use rollgraph_device::{Buffer, Rescaling, View};

use crate::gpu::Gpu;
use crate::stream::words;
use crate::{Cost, Grid};

impl Rescaling for Gpu {
    fn scale_by(&self, values: &mut Buffer, factor: View) {
        assert_eq!(factor.len(), 1, "the factor is one value");
        let stream = &self.stream;
        let len = values.len();
        let grid = Grid::values(len).costing(Cost::of(&[values.view(); 2]));
        let arguments = words![stream.values_mut(values), stream.dense(factor), len];
        // SAFETY: the buffer has `len` values, and the factor one.
        unsafe { stream.launch(c"scale_by_value", grid, &arguments) };
    }

    fn soft_cap(&self, values: &mut Buffer, cap: f32) {
        let len = values.len();
        let grid = Grid::values(len).costing(Cost::of(&[values.view(); 2]));
        let arguments = words![self.stream.values_mut(values), len, cap];
        // SAFETY: the buffer has `len` values.
        unsafe { self.stream.launch(c"soft_cap_values", grid, &arguments) };
    }

    fn soft_cap_backward(&self, capped: &Buffer, d: &mut Buffer, cap: f32) {
        assert_eq!(capped.len(), d.len(), "shapes disagree");
        let stream = &self.stream;
        let len = d.len();
        let grid = Grid::values(len).costing(Cost::of(&[capped.view(), d.view(), d.view()]));
        let arguments = words![stream.values_mut(d), stream.values(capped.view()), len, cap];
        // SAFETY: both buffers have `len` values.
        unsafe { stream.launch(c"soft_cap_backward", grid, &arguments) };
    }
}
