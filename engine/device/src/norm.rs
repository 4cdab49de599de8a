//! A norm's weight and settings.

use rollgraph_numerics::NormKind;

use crate::buffer::View;

/// A norm over rows as long as `weight`. Its bias, if any, is added by a separate kernel.
#[derive(Clone, Copy)]
pub struct NormParams<'a> {
    /// The scale of each column.
    pub weight: View<'a>,
    /// The term that is added to the variance.
    pub epsilon: f32,
    /// The kind of norm.
    pub kind: NormKind,
}
