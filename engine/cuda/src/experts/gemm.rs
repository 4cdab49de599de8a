//! Grouped GEMMs, by kernels of our own: cuBLAS would need each expert's number of slots on the host.

use rollgraph_device::{Buffer, DType, ExpertGroups, Precision, View};

use crate::dtypes::{WIDE, suits_wide_loads};
use crate::gpu::Gpu;
use crate::stream::words;
use crate::switches::FastKernel;
use crate::{Cost, Grid, Math};

/// The rows of every tile, and the columns of the plain kernel's and of the tensor cores'.
const TILE_ROWS: usize = 64;
const PLAIN_COLS: usize = 64;
const MMA_COLS: usize = 128;
/// The rows of one instruction of the tensor cores.
const MMA_ROWS: usize = 16;
const PLAIN_SHARED_BYTES: usize = 2 * 16 * (TILE_ROWS + 1) * size_of::<f32>();
const MMA_SHARED_BYTES: usize = 2 * (TILE_ROWS + MMA_COLS) * (32 + 8) * size_of::<u16>();

/// Which product is meant, numbered as in `grouped_gemm.cu`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// Slots' inputs times their experts' transposed weights.
    Forward,
    /// Slots' output gradients times their experts' weights.
    InputGradient,
    /// Slots' transposed output gradients times their inputs.
    WeightGradient,
}

#[derive(Clone, Copy)]
pub(super) struct GroupedGemm<'a> {
    pub(super) mode: Mode,
    pub(super) groups: &'a ExpertGroups,
    /// A matrix with a row for each slot.
    pub(super) left: View<'a>,
    pub(super) right: View<'a>,
    pub(super) add: bool,
}

impl GroupedGemm<'_> {
    /// The columns of the result, which must have `len` values, and its tiles' number down them.
    fn result_shape(self, len: usize) -> (usize, usize) {
        let Self { mode, left, right, .. } = self;
        let ExpertGroups { experts, slots, .. } = *self.groups;
        let (cols, right_shape, rows) = match mode {
            Mode::Forward => {
                let cols = right.rows() / experts;
                (cols, [experts * cols, left.cols()], slots)
            }
            Mode::InputGradient => (right.cols(), [experts * left.cols(), right.cols()], slots),
            Mode::WeightGradient => (right.cols(), [slots, right.cols()], experts * left.cols()),
        };
        let fits = left.rows() == slots && [right.rows(), right.cols()] == right_shape;
        assert!(fits && len == rows * cols, "shapes disagree");
        match mode {
            Mode::WeightGradient => (cols, experts * left.cols().div_ceil(TILE_ROWS)),
            _ => (cols, slots / TILE_ROWS + experts),
        }
    }

    /// The cost if the choices fall evenly, with operands of `dtype` and a result of `to`.
    fn cost(self, cols: usize, [dtype, to]: [DType; 2], math: Math) -> Cost {
        let ExpertGroups { experts, expected_slots: slots, .. } = *self.groups;
        let active = experts.min(slots);
        let depth = self.left.cols();
        let [matrices, wide] = [active * depth * cols, slots * cols];
        let (read, written) =
            if self.mode == Mode::WeightGradient { (wide, matrices) } else { (matrices, wide) };
        let bytes = dtype.bytes(slots * depth + read) + to.bytes(written << usize::from(self.add));
        let padded = active * slots.div_ceil(active).next_multiple_of(MMA_ROWS);
        Cost::bytes(bytes).flops(2 * padded * depth * cols, math)
    }
}

impl Gpu {
    pub(super) fn grouped_gemm(&self, gemm: GroupedGemm, to: &mut Buffer) {
        let stream = &self.stream;
        let GroupedGemm { mode, groups, left, right, add } = gemm;
        let (cols, tiles_down) = gemm.result_shape(to.len());
        let is_bf16 = self.precision == Precision::Bf16;
        let may_be_fast = is_bf16
            && stream.switches.is_fast(FastKernel::GroupedGemm)
            && [left.cols(), cols].iter().all(|size| size.is_multiple_of(WIDE));
        // The plain kernel rounds f32 operands as it reads them.
        let converted = [left, right].map(|view| match view.dtype() {
            DType::F32 if !may_be_fast => stream.as_dtype(view, DType::F32),
            _ => stream.as_dtype(view, self.precision.into()),
        });
        let views = converted.each_ref().map(|own| own.view());
        let [left, right] = views.map(|view| stream.values(view));
        let strides = views.map(View::stride);
        let dtypes = [views[1].dtype(), to.dtype()];
        let to = stream.values_mut(to);
        let size = views[0].cols();
        let rest = words![to, left, right, size, cols, size, strides[0], strides[1], add];
        let mut arguments = [&self.groups_words(groups)[..], &rest].concat();
        let blocks = |tile_cols: usize| [tiles_down * cols.div_ceil(tile_cols), 1];
        let (kernel, grid) = if may_be_fast && suits_wide_loads(&[left, right, to], &strides) {
            let kernel = match mode {
                Mode::Forward => c"grouped_forward",
                Mode::InputGradient => c"grouped_input_gradient",
                Mode::WeightGradient => c"grouped_weight_gradient",
            };
            let grid = Grid::new(blocks(MMA_COLS), 128, MMA_SHARED_BYTES);
            (kernel, grid.costing(gemm.cost(cols, dtypes, Math::Bf16)))
        } else {
            arguments.extend(words![mode as usize, is_bf16]);
            let grid = Grid::new(blocks(PLAIN_COLS), 256, PLAIN_SHARED_BYTES);
            (c"grouped_gemm_plain", grid.costing(gemm.cost(cols, dtypes, Math::F32)))
        };
        // SAFETY: the shapes have been checked, and the table names no slot beyond them.
        unsafe { stream.launch(kernel, grid, &arguments) };
    }
}
