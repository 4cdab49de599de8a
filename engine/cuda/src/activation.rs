//! Launches the activation functions.

use std::ffi::CStr;

use rollgraph_device::{Activation, Buffer, Device, View};

use crate::dtypes::{Values, suits_wide_loads, wide_grid};
use crate::gpu::Gpu;
use crate::stream::words;
use crate::switches::FastKernel;
use crate::{Cost, Grid};

/// The matrices `gate` and `up` of rows that hold `width` values of `up` and then as many of `gate`.
pub(crate) fn gate_and_up(packed: &Buffer, width: usize) -> (Option<View<'_>>, View<'_>) {
    let packed = packed.matrix(2 * width);
    let rows = 0..packed.rows();
    (Some(packed.part(rows.clone(), width..2 * width)), packed.part(rows, 0..width))
}

impl Gpu {
    /// `f(gate) · up`, or `f(up)`, in the dtype of `up`.
    pub(crate) fn launch_activation(
        &self,
        f: Activation,
        (gate, up): (Option<View>, View),
    ) -> Buffer {
        let y = self.scratch_of(up.len(), up.dtype());
        // SAFETY: the kernels change only `y`, which is new.
        unsafe {
            self.launch_either(
                [c"activate_forward", c"activate_forward_wide"],
                f,
                y.view(),
                (gate, up),
                1,
            )
        };
        y
    }

    /// Replaces `gate` and `up` by their gradients, and the gradient `dy` by `y` itself.
    ///
    /// # Safety
    /// The caller must be free to change the buffers of `gate` and `up`.
    pub(crate) unsafe fn launch_activation_backward(
        &self,
        f: Activation,
        inputs: (Option<View>, View),
        dy: &mut Buffer,
    ) {
        // SAFETY: the caller vouches for the inputs, and `dy` is borrowed mutably.
        unsafe {
            self.launch_either(
                [c"activate_backward", c"activate_backward_wide"],
                f,
                dy.view(),
                inputs,
                2,
            )
        };
    }

    /// Launches a `plain` kernel or its `wide` twin, which moves each value `moves` times.
    ///
    /// # Safety
    /// The caller must be free to change what the kernels write.
    unsafe fn launch_either(
        &self,
        [plain, wide]: [&'static CStr; 2],
        f: Activation,
        y: View,
        (gate, up): (Option<View>, View),
        moves: usize,
    ) {
        let stream = &self.stream;
        let shape = |view: View| [view.len(), view.cols(), view.stride()];
        let [len, cols, stride] = shape(up);
        assert!(
            y.len() == len && gate.is_none_or(|gate| shape(gate) == shape(up)),
            "shapes disagree"
        );
        let cost =
            Cost::bytes(moves * Cost::of(&Vec::from_iter([y, up].into_iter().chain(gate))).bytes);
        let gate = gate.map_or(Values::NONE, |gate| stream.values(gate));
        let [y, up] = [y, up].map(|view| stream.values(view));
        let is_wide = stream.switches.is_fast(FastKernel::Activation)
            && suits_wide_loads(&[y, gate, up], &[cols, stride]);
        let (kernel, grid) =
            if is_wide { (wide, wide_grid(len)) } else { (plain, Grid::values(len)) };
        // SAFETY: all three have `len` values, and the caller vouches for the writes.
        unsafe {
            stream.launch(kernel, grid.costing(cost), &words![y, gate, up, len, cols, stride, f])
        };
    }
}
