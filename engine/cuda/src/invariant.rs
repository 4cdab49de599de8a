//! The GEMM and the all-reduce that give a row the same bits whatever shares its batch.

use rollgraph_comm::Group;
use rollgraph_device::{Buffer, Columns, DType, Device, View};
use rollgraph_error::Result;

use crate::dtypes::suits_wide_loads;
use crate::gpu::Gpu;
use crate::stream::words;
use crate::switches::FastKernel;
use crate::{Cost, Grid, Math};

// As in `gemm.cu`.
const PLAIN_TILE: usize = 16;
const PLAIN_SHARED_BYTES: usize = 2 * PLAIN_TILE * (PLAIN_TILE + 1) * size_of::<f32>();
const TILE: usize = 128;
const SHARED_BYTES: usize = 4 * TILE * (64 + 8) * size_of::<u16>();
/// The most thread blocks that a grid may have along y.
const ROW_TILES_MAX: usize = 65_535;

impl Gpu {
    /// `y (+)= x · wᵀ` with `gemm.cu`.
    pub(crate) fn invariant_linear(&self, x: View, w: View, y: Columns, add: bool) {
        let stream = &self.stream;
        let Columns { matrix, width, cols } = y;
        let dtype = DType::from(self.precision);
        let depth = x.cols();
        assert!(w.cols() == depth && w.rows() == cols.len() && cols.end <= width);
        assert!(matrix.len() == x.rows() * width, "shapes disagree");
        let [x, w] = [x, w].map(|view| stream.as_dtype(view, dtype));
        let w = w.view();
        let is_wide = dtype == DType::Bf16
            && stream.switches.is_fast(FastKernel::InvariantGemm)
            && suits_wide_loads(
                &[stream.values(x.view()), stream.values(w)],
                &[depth, x.view().stride(), w.stride()],
            );
        let (kernel, tile, shared_bytes, math) = match is_wide {
            true => (c"gemm_invariant_wide", TILE, SHARED_BYTES, Math::Bf16),
            false => (c"gemm_invariant", PLAIN_TILE, PLAIN_SHARED_BYTES, Math::F32),
        };
        let all_rows = matrix.len() / width.max(1);
        for first in (0..all_rows).step_by(ROW_TILES_MAX * tile) {
            let x = x.view().part(first..all_rows.min(first + ROW_TILES_MAX * tile), 0..depth);
            let y_bytes = matrix.dtype().bytes(x.rows() * w.rows()) * (1 + usize::from(add));
            let y = stream.range_mut(matrix, first * width + cols.start..all_rows * width);
            let tiles = [w.rows(), x.rows()].map(|len| len.div_ceil(tile));
            let cost = Cost::bytes(Cost::of(&[x, w]).bytes + y_bytes)
                .flops(2 * tiles[0] * tiles[1] * tile * tile * depth, math);
            let arguments = words![
                y,
                stream.values(x),
                stream.values(w),
                x.rows(),
                w.rows(),
                depth,
                width,
                x.stride(),
                w.stride(),
                add
            ];
            // SAFETY: the shapes lie within those of the views and the buffer.
            unsafe {
                stream.launch(kernel, Grid::new(tiles, 256, shared_bytes).costing(cost), &arguments)
            };
        }
    }

    /// An all-reduce that adds in the order of the ranks. NCCL's order depends on where a value lies.
    pub(crate) fn all_reduce_by_rank(&self, group: &Group, values: &mut Buffer) -> Result<()> {
        let len = values.len();
        let parts = Vec::from_iter((0..group.size()).map(|rank| rank * len..(rank + 1) * len));
        let mut by_rank = self.scratch_of(group.size() * len, values.dtype());
        self.copy(values.view(), &mut by_rank, parts[group.rank()].start, len);
        self.all_gather(group, &mut by_rank, &parts)?;
        let mut sum = self.cast(by_rank.slice(parts[0].clone()), DType::F32);
        parts[1..].iter().for_each(|part| self.add(&mut sum, by_rank.slice(part.clone())));
        self.copy(sum.view(), values, 0, len);
        Ok(())
    }
}
