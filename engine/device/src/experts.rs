//! The kernels of a mixture of experts.
//!
//! Each token makes `top_k` choices. A device sorts the choices of its own experts by expert, into
//! slots, so that one grouped GEMM multiplies each expert's run of slots by that expert's weights.
//! No token is dropped, and no call waits for the device.

use std::ops::Range;

use rollgraph_numerics::{Glu, Routing};

use crate::buffer::{Buffer, View};

/// What a router gives for each token. Both are f32, as `[token][top_k]`.
pub struct Routed {
    /// The factor of each chosen expert's output.
    pub weights: Buffer,
    /// The chosen experts' numbers, from the highest logit down.
    pub choices: Buffer,
}

/// A loss `Σ token_weights[t] · expert_weights[e] · p[t][e]` on a router's softmax over all experts.
#[derive(Clone, Copy)]
pub struct RouterPenalty<'a> {
    /// One f32 for each token.
    pub token_weights: &'a Buffer,
    /// One f32 for each expert.
    pub expert_weights: &'a Buffer,
}

/// A batch's choices of some experts, sorted by expert and then by token.
pub struct ExpertGroups {
    /// The number of those experts.
    pub experts: usize,
    /// The number of the batch's choices, of any expert.
    pub choices: usize,
    /// The rows of a matrix that has one for each slot. A device that would have to wait to learn how
    /// many it needs has more, and their contents are arbitrary.
    pub slots: usize,
    /// The slots that are in use, or the likely number of them on such a device.
    pub expected_slots: usize,
    /// The bits of `u32`s: each expert's first slot and then the end of the last; each choice's slot,
    /// or `u32::MAX`; and each slot's choice.
    pub table: Buffer,
}

/// The part of a [`Device`](crate::Device) that runs mixtures of experts. A matrix of weights holds
/// the groups' experts one under another, in any dtype.
pub trait ExpertKernels {
    /// Chooses each token's experts, and replaces f32 `logits` by their softmax. A token whose row of
    /// `replayed` does not start with a negative number takes the experts of that row instead.
    fn route(&self, routing: Routing, logits: &mut Buffer, replayed: Option<View>) -> Routed;
    /// Replaces f32 `logits` by their gradient, given that of the weights and any `penalty`.
    fn route_backward(
        &self,
        routing: Routing,
        logits: &mut Buffer,
        choices: &Buffer,
        dweights: &Buffer,
        penalty: Option<RouterPenalty>,
    );

    /// Sorts those of `choices` that are among the experts `own`.
    fn group_by_expert(&self, routing: Routing, choices: View, own: Range<usize>) -> ExpertGroups;
    /// Each slot's row of `x`, which has a row for each token or for each choice.
    fn dispatch(&self, groups: &ExpertGroups, x: View) -> Buffer;
    /// The transpose of [`dispatch`](Self::dispatch): for each of `rows` tokens or choices, the f32
    /// sum of its slots' rows of `x`, in the order of the choices.
    fn combine(&self, groups: &ExpertGroups, x: View, rows: usize) -> Buffer;
    /// A 1 for each slot.
    fn slot_ones(&self, groups: &ExpertGroups) -> Buffer;

    /// Each expert's `x · wᵀ`, for each `w` of `weights`.
    fn grouped_linear(&self, groups: &ExpertGroups, x: View, weights: &[View]) -> Vec<Buffer>;
    /// Each expert's `y += x · wᵀ`.
    fn grouped_linear_add(&self, groups: &ExpertGroups, x: View, w: View, y: &mut Buffer);
    /// Each expert's `dx = dy · w`, or `dx += dy · w`.
    fn grouped_input_gradient(
        &self,
        groups: &ExpertGroups,
        dy: View,
        w: View,
        dx: &mut Buffer,
        add: bool,
    );
    /// Each expert's `dw += dyᵀ · x`.
    fn grouped_weight_gradient(&self, groups: &ExpertGroups, dy: View, x: View, dw: &mut Buffer);

    /// `glu(gate, up)`, times each slot's one value of `weights`.
    fn weighted_glu(
        &self,
        groups: &ExpertGroups,
        glu: Glu,
        gate_and_up: [&Buffer; 2],
        weights: &Buffer,
    ) -> Buffer;
    /// Replaces the gate and up by their gradients, and the gradient `dy` by `y` itself. Returns the
    /// gradient of `weights`.
    fn weighted_glu_backward(
        &self,
        groups: &ExpertGroups,
        glu: Glu,
        gate_and_up: [&mut Buffer; 2],
        weights: &Buffer,
        dy: &mut Buffer,
    ) -> Buffer;

    /// Multiplies each row of `x` by the sigmoid of its one value of `logits`.
    fn gate_rows(&self, x: &mut Buffer, logits: &Buffer);
    /// Replaces `d`, the gradient of the gated rows, by the gradient of `x`, and returns that of
    /// `logits`.
    fn gate_rows_backward(&self, x: &Buffer, logits: &Buffer, d: &mut Buffer) -> Buffer;
}
