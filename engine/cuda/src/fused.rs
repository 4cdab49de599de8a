//! The GPU's fused kernels. Each falls back on the plain ones where its shapes are not aligned.

use rollgraph_device::{
    Activation, AdamStep, Buffer, Columns, DType, Device, FusedKernels, NormParams, PackedPart,
    Rotary, SliceMut, View,
};
use rollgraph_error::Result;

use crate::activation::gate_and_up;
use crate::gpu::Gpu;

impl FusedKernels for Gpu {
    fn is_batch_invariant(&self) -> bool {
        self.stream.switches.is_batch_invariant()
    }

    fn adjacent(&self, lens: &[usize], dtype: DType) -> Vec<Buffer> {
        self.stream.adjacent_buffers(lens, dtype)
    }

    fn packed_linear(&self, x: View, weights: &[View], y: Columns, add: bool) {
        let Columns { matrix, width, cols } = y;
        assert_eq!(weights.iter().map(|w| w.rows()).sum::<usize>(), cols.len(), "shapes disagree");
        let mut end = cols.start;
        let mut next = |outputs: usize| {
            end += outputs;
            end - outputs..end
        };
        if self.is_batch_invariant() {
            let x = self.stream.as_dtype(x, self.storage_dtype());
            for w in weights {
                self.invariant_linear(
                    x.view(),
                    *w,
                    Columns { matrix, width, cols: next(w.rows()) },
                    add,
                );
            }
            return;
        }
        let x = self.activations(x);
        for w in self.stacked(weights) {
            let cols = next(w.rows());
            self.multiply_into(&x, &w.transposed(), Columns { matrix, width, cols }, add);
        }
    }

    fn packed_input_gradient(&self, dy: View, weights: &[View]) -> Buffer {
        let mut dx = self.scratch_of(dy.rows() * weights[0].cols(), self.storage_dtype());
        let mut first = 0;
        for w in self.stacked(weights) {
            let own = dy.part(0..dy.rows(), first..first + w.rows());
            self.multiply(&self.activations(own), &w, &mut dx, first > 0);
            first += w.rows();
        }
        assert_eq!(first, dy.cols(), "shapes disagree");
        dx
    }

    fn unpack(
        &self,
        packed: &Buffer,
        parts: &[PackedPart],
        biases: &[Option<View>],
        rotary: Option<Rotary>,
    ) -> Vec<Buffer> {
        self.launch_unpack(packed, parts, biases, rotary)
    }

    fn pack_gradients(
        &self,
        gradients: &[&Buffer],
        parts: &[PackedPart],
        dbiases: Vec<Option<&mut Buffer>>,
        rotary: Option<Rotary>,
    ) -> Buffer {
        self.launch_pack_gradients(gradients, parts, dbiases, rotary)
    }

    fn activate_packed(&self, f: Activation, packed: &Buffer, width: usize) -> Buffer {
        self.launch_activation(f, gate_and_up(packed, width))
    }

    fn activate_packed_backward(
        &self,
        f: Activation,
        packed: &mut Buffer,
        width: usize,
        dy: &mut Buffer,
    ) {
        // SAFETY: `packed` is borrowed mutably.
        unsafe { self.launch_activation_backward(f, gate_and_up(packed, width), dy) };
    }

    fn sum(&self, left: &Buffer, right: &Buffer) -> Buffer {
        let mut sum = self.scratch(left.len());
        self.sum_into(&mut sum, Some(left.view()), right.view());
        sum
    }

    fn stored_norm(&self, norm: NormParams, x: &Buffer) -> Buffer {
        self.launch_norm(norm, x, None, self.storage_dtype()).0
    }

    fn sum_and_norm(&self, norm: NormParams, left: &Buffer, right: &Buffer) -> [Buffer; 2] {
        let (y, sum) = self.launch_norm(norm, left, Some(right), self.storage_dtype());
        [sum.expect("a norm with a branch gives the sum"), y]
    }

    fn add_norm_gradients(
        &self,
        norm: NormParams,
        x: &Buffer,
        mut dy: Buffer,
        dx: &mut Buffer,
        dweight: Option<&mut Buffer>,
    ) {
        self.launch_norm_backward(norm, x, &mut dy, Some(dx), dweight);
    }

    fn total_of_squares(&self, values: &[View]) -> Result<f64> {
        self.launch_squares(values)
    }

    fn adamw_and_round(
        &self,
        step: AdamStep,
        master: SliceMut,
        gradient: SliceMut,
        moments: &mut Buffer,
        working: SliceMut,
    ) {
        self.launch_adamw(step, master, gradient, moments, Some(working));
    }
}
