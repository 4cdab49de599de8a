//! A linear module with its bias and its LoRA adapter, forward and backward.

use rollgraph_device::{Buffer, Columns, DType, Device, FusedKernels, View};
use rollgraph_shape::{Adapter, TensorId};

use crate::gradients::UnitGradients;
use crate::weights::UnitWeights;

/// This rank's part of a linear module.
#[derive(Clone, Copy)]
pub(crate) struct Linear<'a> {
    device: &'a dyn Device,
    weights: &'a UnitWeights<'a>,
    id: TensorId,
    weight: View<'a>,
}

/// A matrix that several GEMMs read, cast once to the dtype in which they read it.
pub(crate) struct GemmOperand<'a> {
    original: &'a Buffer,
    cast: Option<Buffer>,
    cols: usize,
}

impl<'a> GemmOperand<'a> {
    fn new(device: &dyn Device, original: &'a Buffer, cols: usize) -> Self {
        let dtype = device.gemm_dtype(cols);
        let cast = (original.dtype() == DType::F32 && dtype != DType::F32)
            .then(|| device.cast(original.view(), dtype));
        Self { original, cast, cols }
    }

    pub(crate) fn view(&self) -> View<'_> {
        self.cast.as_ref().unwrap_or(self.original).matrix(self.cols)
    }
}

/// LoRA's part of a module: it adds `scale · x aᵀ bᵀ`.
#[derive(Clone, Copy)]
pub(crate) struct LoraWeights<'a> {
    pub(crate) ids: Adapter,
    pub(crate) a: View<'a>,
    pub(crate) b: View<'a>,
    pub(crate) scale: f32,
}

impl<'a> LoraWeights<'a> {
    /// The adapter of the weight `id`, if it has one that is not merged into it.
    pub(crate) fn of(weights: &'a UnitWeights<'a>, id: TensorId) -> Option<Self> {
        let ids = weights.tensor(id).adapter.filter(|_| !weights.shard(id).is_merged)?;
        let scale = weights.architecture().lora()?.scale();
        Some(Self { ids, a: weights.values(ids.a), b: weights.values(ids.b), scale })
    }
}

impl<'a> Linear<'a> {
    /// The module whose weight is tensor `id`.
    pub(crate) fn new(device: &'a dyn Device, weights: &'a UnitWeights<'a>, id: TensorId) -> Self {
        Self { device, weights, id, weight: weights.values(id) }
    }

    fn lora(self) -> Option<LoraWeights<'a>> {
        LoraWeights::of(self.weights, self.id)
    }

    /// The outputs of `modules` for one input `x`, without their biases.
    pub(crate) fn forward_all(modules: &[Self], x: &Buffer) -> Vec<Buffer> {
        let Self { device, weight, .. } = modules[0];
        if let Some(fused) = device.fused() {
            return modules
                .iter()
                .map(|module| Self::forward_packed(fused, &[*module], x))
                .collect();
        }
        let weights = modules.iter().map(|module| module.weight);
        let lora_as = modules.iter().filter_map(|module| Some(module.lora()?.a));
        let mut ys =
            device.linear(x.matrix(weight.cols()), &Vec::from_iter(weights.chain(lora_as)));
        let mut low_rank = ys.split_off(modules.len()).into_iter();
        for (y, module) in ys.iter_mut().zip(modules) {
            let Some(LoraWeights { b, scale, .. }) = module.lora() else { continue };
            let mut low_rank = low_rank.next().expect("one output for each adapter");
            device.scale(&mut low_rank, scale);
            device.add(y, device.linear(low_rank.matrix(b.cols()), &[b])[0].view());
        }
        ys
    }

    /// The number of this rank's outputs.
    pub(crate) fn outputs(self) -> usize {
        self.weight.rows()
    }

    /// The outputs of `modules` for one input `x`, side by side in each row, without their biases.
    /// Weights that are kept in f32 give f32, and others the device's storage dtype.
    pub(crate) fn forward_packed(fused: &dyn FusedKernels, modules: &[Self], x: &Buffer) -> Buffer {
        let Self { device, weight, .. } = modules[0];
        let x = modules[0].input(x);
        let x = x.view();
        let product = |weights: &[View], dtype| {
            let width = weights.iter().map(|w| w.rows()).sum();
            let mut y = device.scratch_of(x.rows() * width, dtype);
            fused.packed_linear(
                x,
                weights,
                Columns { matrix: &mut y, width, cols: 0..width },
                false,
            );
            (y, width)
        };
        let dtype = if weight.dtype() == DType::F32 { DType::F32 } else { device.storage_dtype() };
        let (mut y, width) =
            product(&Vec::from_iter(modules.iter().map(|module| module.weight)), dtype);
        let mut end = 0;
        for module in modules {
            end += module.outputs();
            let Some(LoraWeights { a, b, scale, .. }) = module.lora() else { continue };
            let (mut low_rank, rank) = product(&[a], device.storage_dtype());
            device.scale(&mut low_rank, scale);
            let own = Columns { matrix: &mut y, width, cols: end - module.outputs()..end };
            fused.packed_linear(low_rank.matrix(rank), &[b], own, true);
        }
        y
    }

    /// Whether the module is one GEMM, with no bias and no adapter to add.
    pub(crate) fn is_one_gemm(self) -> bool {
        self.weights.tensor(self.id).bias.is_none() && self.lora().is_none()
    }

    /// Adds the output for `x` to `y`, for a module that [is one GEMM](Self::is_one_gemm).
    pub(crate) fn add_forward(self, fused: &dyn FusedKernels, x: &Buffer, y: &mut Buffer) {
        let width = self.outputs();
        let y = Columns { matrix: y, width, cols: 0..width };
        fused.packed_linear(self.input(x).view(), &[self.weight], y, true);
    }

    /// The backward pass of [`forward_packed`](Self::forward_packed): adds to the gradients of the
    /// weights and the adapters, and returns the gradient of the input `x`.
    pub(crate) fn backward_packed(
        fused: &dyn FusedKernels,
        modules: &[Self],
        dy: &Buffer,
        x: &Buffer,
        gradients: &mut UnitGradients,
    ) -> Buffer {
        let x = modules[0].input(x);
        let dy = dy.matrix(modules.iter().map(|module| module.outputs()).sum());
        let weights = Vec::from_iter(modules.iter().map(|module| module.weight));
        let mut dx = fused.packed_input_gradient(dy, &weights);
        let mut end = 0;
        for module in modules {
            end += module.outputs();
            let own = dy.part(0..dy.rows(), end - module.outputs()..end);
            module.add_weight_gradients(own, x.view(), gradients);
            module.add_adapter_input_gradient(own, &mut dx);
        }
        dx
    }

    /// The output for `x`, without the bias.
    pub(crate) fn forward(self, x: &Buffer) -> Buffer {
        Self::forward_all(&[self], x).swap_remove(0)
    }

    /// The module's input, for the backward pass.
    pub(crate) fn input<'b>(self, x: &'b Buffer) -> GemmOperand<'b> {
        GemmOperand::new(self.device, x, self.weight.cols())
    }

    /// The gradient of the module's output, for the backward pass.
    pub(crate) fn grad_output<'b>(self, dy: &'b Buffer) -> GemmOperand<'b> {
        GemmOperand::new(self.device, dy, self.weight.rows())
    }

    /// The gradient of the input, added to `sum` if other modules have read the same input.
    pub(crate) fn input_gradient(self, dy: &GemmOperand, sum: Option<Buffer>) -> Buffer {
        let dy = dy.view();
        let adds = sum.is_some();
        let mut dx = sum.unwrap_or_else(|| {
            self.device.scratch_of(dy.rows() * self.weight.cols(), self.device.storage_dtype())
        });
        self.device.linear_input_gradient(dy, self.weight, &mut dx, adds);
        self.add_adapter_input_gradient(dy, &mut dx);
        dx
    }

    /// Adds to `dx` what reaches the input through the adapter, if there is one.
    fn add_adapter_input_gradient(self, dy: View, dx: &mut Buffer) {
        if let Some(lora) = self.lora() {
            let low_rank = self.low_rank_gradient(lora, dy);
            self.device.linear_input_gradient(low_rank.matrix(lora.a.rows()), lora.a, dx, true);
        }
    }

    /// Adds to the gradients of the weight, the bias and the adapter, unless they are frozen.
    pub(crate) fn add_parameter_gradients(
        self,
        dy: &GemmOperand,
        x: &GemmOperand,
        gradients: &mut UnitGradients,
    ) {
        if let Some(dbias) = self.weights.tensor(self.id).bias.and_then(|id| gradients.get(id)) {
            self.device.add_rows(dbias, dy.original);
        }
        self.add_weight_gradients(dy.view(), x.view(), gradients);
    }

    /// Adds to the gradients of the weight and the adapter, unless they are frozen.
    fn add_weight_gradients(self, dy: View, x: View, gradients: &mut UnitGradients) {
        let device = self.device;
        if let Some(dweight) = gradients.get(self.id) {
            device.linear_weight_gradient(dy, x, dweight);
        }
        let Some(lora @ LoraWeights { ids, a, scale, .. }) = self.lora() else { return };
        if let Some(db) = gradients.get(ids.b) {
            let mut low_rank = device.linear(x, &[a]).swap_remove(0);
            device.scale(&mut low_rank, scale);
            device.linear_weight_gradient(dy, low_rank.matrix(a.rows()), db);
        }
        if let Some(da) = gradients.get(ids.a) {
            device.linear_weight_gradient(self.low_rank_gradient(lora, dy).matrix(a.rows()), x, da);
        }
    }

    /// Adds to the parameters' gradients, and returns the gradient of the input `x`.
    pub(crate) fn backward(self, dy: &Buffer, x: &Buffer, gradients: &mut UnitGradients) -> Buffer {
        let dy = self.grad_output(dy);
        self.add_parameter_gradients(&dy, &self.input(x), gradients);
        self.input_gradient(&dy, None)
    }

    /// The gradient of `x aᵀ`, given the gradient of the module's output.
    fn low_rank_gradient(self, LoraWeights { b, scale, .. }: LoraWeights, dy: View) -> Buffer {
        let mut gradient = self.device.scratch(dy.rows() * b.cols());
        self.device.linear_input_gradient(dy, b, &mut gradient, false);
        self.device.scale(&mut gradient, scale);
        gradient
    }
}
