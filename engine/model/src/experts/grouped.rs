//! One projection of a rank's experts, with its biases and its LoRA adapters, forward and backward.

use rollgraph_device::{Buffer, Device, ExpertGroups, View};
use rollgraph_shape::TensorId;

use crate::gradients::UnitGradients;
use crate::linear::LoraWeights;
use crate::weights::UnitWeights;

/// A linear module for each expert, on matrices with a row for each slot. A bias is a module of one
/// input, the slot's `bias_factors`.
#[derive(Clone, Copy)]
pub(super) struct GroupedLinear<'a> {
    pub(super) device: &'a dyn Device,
    pub(super) weights: &'a UnitWeights<'a>,
    pub(super) groups: &'a ExpertGroups,
    pub(super) id: TensorId,
}

impl<'a> GroupedLinear<'a> {
    fn weight(self) -> View<'a> {
        self.weights.values(self.id)
    }

    fn bias(self) -> Option<TensorId> {
        self.weights.tensor(self.id).bias
    }

    fn lora(self) -> Option<LoraWeights<'a>> {
        LoraWeights::of(self.weights, self.id)
    }

    fn slot_rows(self, cols: usize) -> Buffer {
        self.device.scratch_of(self.groups.slots * cols, self.device.storage_dtype())
    }

    fn output_rows(self, dy: &Buffer) -> View<'_> {
        dy.matrix(self.weight().rows() / self.groups.experts)
    }

    /// The outputs for `x` of `modules` that one stored tensor holds, and which so share LoRA's A.
    pub(super) fn forward<const N: usize>(
        modules: [Self; N],
        x: &Buffer,
        bias_factors: Option<&Buffer>,
    ) -> [Buffer; N] {
        let first @ Self { device, weights, groups, .. } = modules[0];
        let matrices = modules.map(Self::weight).into_iter().chain(first.lora().map(|own| own.a));
        let x = x.matrix(first.weight().cols());
        let mut ys = device.grouped_linear(groups, x, &Vec::from_iter(matrices));
        let low_rank = first.lora().and_then(|lora| {
            let mut low_rank = ys.pop()?;
            device.scale(&mut low_rank, lora.scale);
            Some(low_rank)
        });
        let mut ys = ys.into_iter();
        modules.map(|module| {
            let mut y = ys.next().expect("one output for each module");
            if let Some((LoraWeights { b, .. }, low_rank)) = module.lora().zip(low_rank.as_ref()) {
                device.grouped_linear_add(groups, low_rank.matrix(b.cols()), b, &mut y);
            }
            if let Some((bias, factors)) = module.bias().zip(bias_factors) {
                device.grouped_linear_add(groups, factors.matrix(1), weights.values(bias), &mut y);
            }
            y
        })
    }

    /// The gradient of the input, added to `sum` if other modules have read the same input.
    pub(super) fn input_gradient(self, dy: &Buffer, sum: Option<Buffer>) -> Buffer {
        let Self { device, groups, .. } = self;
        let dy = self.output_rows(dy);
        let adds = sum.is_some();
        let mut dx = sum.unwrap_or_else(|| self.slot_rows(self.weight().cols()));
        device.grouped_input_gradient(groups, dy, self.weight(), &mut dx, adds);
        if let Some(lora @ LoraWeights { a, b, .. }) = self.lora() {
            let low_rank = self.low_rank_gradient(lora, dy);
            device.grouped_input_gradient(groups, low_rank.matrix(b.cols()), a, &mut dx, true);
        }
        dx
    }

    /// Adds the gradient of the bias's factors to `sum`, if there is a bias.
    pub(super) fn add_bias_factor_gradient(self, dy: &Buffer, sum: &mut Buffer) {
        if let Some(bias) = self.bias().map(|id| self.weights.values(id)) {
            self.device.grouped_input_gradient(self.groups, self.output_rows(dy), bias, sum, true);
        }
    }

    /// Adds to the gradients of the weight, the bias and the adapter, unless they are frozen.
    pub(super) fn add_parameter_gradients(
        self,
        dy: &Buffer,
        x: &Buffer,
        bias_factors: Option<&Buffer>,
        gradients: &mut UnitGradients,
    ) {
        let Self { device, groups, .. } = self;
        let dy = self.output_rows(dy);
        let x = x.matrix(self.weight().cols());
        let dbias = self.bias().and_then(|id| gradients.get(id));
        if let Some((dbias, factors)) = dbias.zip(bias_factors) {
            device.grouped_weight_gradient(groups, dy, factors.matrix(1), dbias);
        }
        if let Some(dweight) = gradients.get(self.id) {
            device.grouped_weight_gradient(groups, dy, x, dweight);
        }
        let Some(lora @ LoraWeights { ids, a, b, scale }) = self.lora() else { return };
        if let Some(db) = gradients.get(ids.b) {
            let mut low_rank = device.grouped_linear(groups, x, &[a]).swap_remove(0);
            device.scale(&mut low_rank, scale);
            device.grouped_weight_gradient(groups, dy, low_rank.matrix(b.cols()), db);
        }
        if let Some(da) = gradients.get(ids.a) {
            let low_rank = self.low_rank_gradient(lora, dy);
            device.grouped_weight_gradient(groups, low_rank.matrix(b.cols()), x, da);
        }
    }

    /// The gradient of `x aᵀ`, given the gradient of the modules' output.
    fn low_rank_gradient(self, LoraWeights { b, scale, .. }: LoraWeights, dy: View) -> Buffer {
        let mut gradient = self.slot_rows(b.cols());
        self.device.grouped_input_gradient(self.groups, dy, b, &mut gradient, false);
        self.device.scale(&mut gradient, scale);
        gradient
    }
}
