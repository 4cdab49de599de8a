//! Kernels that rescale each value on its own.

use crate::buffer::{Buffer, View};

/// The part of a [`Device`](crate::Device) that multiplies by a stored factor, and applies soft caps.
pub trait Rescaling {
    /// `values *= factor`, where `factor` is one f32 value.
    fn scale_by(&self, values: &mut Buffer, factor: View);
    /// Replaces each value `x` by `cap · tanh(x / cap)`.
    fn soft_cap(&self, values: &mut Buffer, cap: f32);
    /// Replaces `d`, the gradient of the `capped` values, by the gradient of the values before.
    fn soft_cap_backward(&self, capped: &Buffer, d: &mut Buffer, cap: f32);
}
