//! Kernels that do several ops' work in one launch, or that keep their results in the device's
//! storage dtype. A GPU has them, because it waits for memory and for launches.

use std::ops::Range;

use rollgraph_error::Result;
use rollgraph_numerics::{Activation, AdamStep, DType};

use crate::buffer::{Buffer, SliceMut, View};
use crate::norm::NormParams;

/// Some columns of a row-major matrix, to change.
pub struct Columns<'a> {
    /// The whole matrix.
    pub matrix: &'a mut Buffer,
    /// The number of values in a row of the whole matrix.
    pub width: usize,
    /// The columns.
    pub cols: Range<usize>,
}

/// One of the linear modules whose outputs lie side by side in the rows of a packed matrix.
#[derive(Clone, Copy)]
pub struct PackedPart {
    /// The number of the module's outputs.
    pub width: usize,
    /// Whether the rotary embedding follows the module.
    pub is_rotated: bool,
}

/// The rotary embedding, as [`rotate`](crate::Device::rotate) takes it.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    /// A row of cosines and then sines for each token.
    pub angles: View<'a>,
    /// The number of values in a head.
    pub head_dim: usize,
}

/// The most parts that a packed matrix has.
pub const PACKED_PARTS_MAX: usize = 3;

/// What [`Device::fused`](crate::Device::fused) gives. New buffers are in the device's
/// [`storage_dtype`](crate::Device::storage_dtype) unless a method says otherwise.
pub trait FusedKernels {
    /// Whether a forward pass gives a row the same bits whatever shares its batch.
    fn is_batch_invariant(&self) -> bool;

    /// Long-lived buffers of `lens` values with arbitrary contents, one after another in memory. A
    /// GEMM takes such matrices as one.
    fn adjacent(&self, lens: &[usize], dtype: DType) -> Vec<Buffer>;
    /// `y (+)= x · wᵀ`, where `w` is `weights` stacked by rows.
    fn packed_linear(&self, x: View, weights: &[View], y: Columns, add: bool);
    /// `dy · w`, where `w` is `weights` stacked by rows.
    fn packed_input_gradient(&self, dy: View, weights: &[View]) -> Buffer;
    /// Each part of `packed` as a dense matrix, with its bias added and then rotated.
    fn unpack(
        &self,
        packed: &Buffer,
        parts: &[PackedPart],
        biases: &[Option<View>],
        rotary: Option<Rotary>,
    ) -> Vec<Buffer>;
    /// The backward pass of [`unpack`](Self::unpack): the gradient of the packed matrix, given each
    /// part's. This also adds to the biases' gradients.
    fn pack_gradients(
        &self,
        gradients: &[&Buffer],
        parts: &[PackedPart],
        dbiases: Vec<Option<&mut Buffer>>,
        rotary: Option<Rotary>,
    ) -> Buffer;

    /// `f(gate) · up`, for rows that hold `width` values of `up` and then as many of `gate`.
    fn activate_packed(&self, f: Activation, packed: &Buffer, width: usize) -> Buffer;
    /// Replaces `packed` by its gradient, and the gradient `dy` by `y` itself.
    fn activate_packed_backward(
        &self,
        f: Activation,
        packed: &mut Buffer,
        width: usize,
        dy: &mut Buffer,
    );

    /// `left + right`, in f32.
    fn sum(&self, left: &Buffer, right: &Buffer) -> Buffer;
    /// Each row of `x`, normalised.
    fn stored_norm(&self, norm: NormParams, x: &Buffer) -> Buffer;
    /// `left + right` in f32, and each of its rows normalised.
    fn sum_and_norm(&self, norm: NormParams, left: &Buffer, right: &Buffer) -> [Buffer; 2];
    /// Adds the gradient of the norm's input `x` to `dx`, and that of its weight to `dweight`.
    fn add_norm_gradients(
        &self,
        norm: NormParams,
        x: &Buffer,
        dy: Buffer,
        dx: &mut Buffer,
        dweight: Option<&mut Buffer>,
    );

    /// `Σ value²` over all of `values`, with one wait.
    fn total_of_squares(&self, values: &[View]) -> Result<f64>;
    /// An [AdamW step](crate::Device::adamw) on master weights, which also rounds them into `working`.
    fn adamw_and_round(
        &self,
        step: AdamStep,
        master: SliceMut,
        gradient: SliceMut,
        moments: &mut Buffer,
        working: SliceMut,
    );
}
