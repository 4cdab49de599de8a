//! The kernels of recurrent layers: Gated DeltaNet's rule, the convolution before it, and output gates.

use std::any::Any;
use std::sync::{Arc, Mutex};

use rollgraph_numerics::{DeltaHeads, Scan};

use crate::{Buffer, View};

/// What all the recurrent ops of a pipeline stage remember of one sequence, in f32. Each op has a range
/// of it. The buffer must never be replaced, since a device's tables hold its address.
pub type KeptState = Arc<Mutex<Buffer>>;

/// A pass's [`Scan`] with the states that it reads and writes, ready for one device's kernels.
pub struct DeviceScan {
    /// The order of the tokens.
    pub scan: Scan,
    /// The scan's kept states, by their index. No two are the same.
    pub states: Vec<KeptState>,
    /// What the device has uploaded of those two.
    pub tables: Box<dyn Any + Send + Sync>,
}

/// The gated delta rule with its parameters, which have a value for each value head.
#[derive(Clone, Copy)]
pub struct DeltaRule<'a> {
    /// The heads on this device.
    pub heads: DeltaHeads,
    /// The logarithm of the rate of decay.
    pub a_log: View<'a>,
    /// The bias of the time step.
    pub dt_bias: View<'a>,
}

/// The inputs of the gated delta rule, or their gradients, each with a row for each token.
#[derive(Clone, Copy)]
pub struct DeltaInputs<T> {
    /// Queries, as `[token][key head][key_dim]`, before they are normalised.
    pub q: T,
    /// Keys, like the queries.
    pub k: T,
    /// Values, as `[token][value head][value_dim]`.
    pub v: T,
    /// The time step of each value head, before its bias and softplus.
    pub a: T,
    /// The write strength of each value head, before its sigmoid.
    pub b: T,
}

/// The result of the gated delta rule's backward pass.
pub struct DeltaGradients {
    /// The gradients of the inputs. The rows of that of `a` add up to the gradient of `dt_bias`.
    pub inputs: DeltaInputs<Buffer>,
    /// Rows that add up to the gradient of `a_log`.
    pub a_log_rows: Buffer,
}

/// The part of [`Device`](crate::Device) that hybrid models need.
///
/// Forward passes go token by token, so a row has the same bits in prefill, in decoding and in training.
/// A backward pass takes a scan of whole sequences, with no kept states.
pub trait RecurrentKernels {
    /// Readies `scan` and its kept `states` for all the recurrent ops of a pass.
    fn upload_scan(&self, scan: Scan, states: Vec<KeptState>) -> DeviceScan;

    /// SiLU of a causal depthwise convolution of `x`. `weight` has a row of taps for each channel, the
    /// oldest token's first. A state keeps `taps − 1` rows of `x`, from `state_start` on.
    fn causal_conv(
        &self,
        scan: &DeviceScan,
        state_start: usize,
        weight: View,
        x: &Buffer,
    ) -> Buffer;
    /// The gradient of the convolution's input `x`. This also adds to that of its weight.
    fn causal_conv_backward(
        &self,
        scan: &DeviceScan,
        weight: View,
        x: &Buffer,
        dy: &Buffer,
        dweight: Option<&mut Buffer>,
    ) -> Buffer;

    /// The gated delta rule. For each token and value head, with `q` and `k` normalised to the lengths
    /// `1 / √key_dim` and 1:
    ///
    /// ```text
    /// S ← S · exp(−exp(a_log) · softplus(a + dt_bias))
    /// S ← S + k · (sigmoid(b) · (v − Sᵀk))ᵀ
    /// y = Sᵀq
    /// ```
    ///
    /// A state keeps [`DeltaHeads::state_len`] values, from `state_start` on.
    fn delta_rule(
        &self,
        scan: &DeviceScan,
        state_start: usize,
        rule: DeltaRule,
        x: DeltaInputs<&Buffer>,
    ) -> Buffer;
    /// The gradients of the rule. It recomputes `S`, and holds one only where a run of the scan ends.
    fn delta_rule_backward(
        &self,
        scan: &DeviceScan,
        rule: DeltaRule,
        x: DeltaInputs<&Buffer>,
        dy: &Buffer,
    ) -> DeltaGradients;

    /// `x · sigmoid(gate)`.
    fn sigmoid_gate(&self, x: &Buffer, gate: &Buffer) -> Buffer;
    /// The gradients of `x` and of `gate`.
    fn sigmoid_gate_backward(&self, x: &Buffer, gate: &Buffer, dy: &Buffer) -> [Buffer; 2];
}

impl<T> DeltaInputs<T> {
    /// The five inputs, in the order of their fields.
    pub fn into_array(self) -> [T; 5] {
        [self.q, self.k, self.v, self.a, self.b]
    }

    /// Applies `change` to each input.
    pub fn map<U>(self, change: impl FnMut(T) -> U) -> DeltaInputs<U> {
        self.into_array().map(change).into()
    }
}

impl<T> From<[T; 5]> for DeltaInputs<T> {
    fn from([q, k, v, a, b]: [T; 5]) -> Self {
        Self { q, k, v, a, b }
    }
}

impl DeltaInputs<&Buffer> {
    /// Panics unless these are the inputs of `rule` for `rows` tokens.
    pub fn check(self, rule: DeltaRule, rows: usize) {
        let heads = rule.heads;
        let keys = heads.keys * heads.key_dim;
        let widths = [keys, keys, heads.values() * heads.value_dim, heads.values(), heads.values()];
        assert_eq!(self.into_array().map(Buffer::len), widths.map(|width| rows * width));
        assert_eq!([rule.a_log.len(), rule.dt_bias.len()], [heads.values(); 2]);
    }
}
