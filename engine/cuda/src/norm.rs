//! Launches the norms, and the sums of the residual stream.

use rollgraph_device::{Buffer, DType, Device, NormParams, View};

use crate::dtypes::{Values, WIDE, suits_wide_loads, wide_grid};
use crate::gpu::Gpu;
use crate::stream::words;
use crate::switches::FastKernel;
use crate::{Cost, Grid};

/// The most thread blocks that each add up a part of a vector's gradient. They fill any GPU.
pub(crate) const GRADIENT_PARTS_MAX: usize = 1024;
const BLOCK_THREADS_MAX: usize = 1024;

/// How the wide kernels share rows among their threads.
#[derive(Clone, Copy)]
struct RowThreads {
    /// The threads that hold one row.
    lanes: usize,
    rows_in_block: usize,
}

impl RowThreads {
    fn new(width: usize) -> Self {
        match width / WIDE {
            needed @ ..=32 => {
                let lanes = needed.next_power_of_two();
                Self { lanes, rows_in_block: 256 / lanes }
            }
            needed => Self { lanes: needed.next_multiple_of(32), rows_in_block: 1 },
        }
    }

    fn grid(self, blocks: usize) -> Grid {
        Grid::new([blocks, 1], self.lanes * self.rows_in_block, 0)
    }
}

impl Gpu {
    /// The kernels' `Norm`.
    fn norm_words(&self, NormParams { weight, epsilon, kind }: NormParams) -> [u64; 5] {
        let address = self.stream.dense(weight);
        words![address, weight.len(), kind.subtracts_mean(), epsilon, kind.weight_offset()]
    }

    /// The threads of the wide kernels, if those suit `norm` and these other operands.
    fn wide_threads(&self, norm: NormParams, operands: &[View]) -> Option<RowThreads> {
        let stream = &self.stream;
        let width = norm.weight.len();
        let is_aligned = |view: &View| suits_wide_loads(&[stream.values(*view)], &[width]);
        let suits = is_aligned(&norm.weight) && operands.iter().all(is_aligned);
        (suits && width <= WIDE * BLOCK_THREADS_MAX && stream.switches.is_fast(FastKernel::Norm))
            .then(|| RowThreads::new(width))
    }

    /// `to = left + right`, where a `left` of `None` is `to` itself.
    pub(crate) fn sum_into(&self, to: &mut Buffer, left: Option<View>, right: View) {
        let stream = &self.stream;
        let len = to.len();
        assert!(right.len() == len && left.is_none_or(|left| left.len() == len), "shapes disagree");
        let sum = stream.values_mut(to);
        let terms =
            [left.map_or(sum, |left| stream.dense_values(left)), stream.dense_values(right)];
        if stream.switches.is_fast(FastKernel::Rows)
            && suits_wide_loads(&[sum, terms[0], terms[1]], &[len])
        {
            let cost = Cost::of(&[to.view(), left.unwrap_or(to.view()), right]);
            let arguments = words![sum, terms[0], terms[1], len];
            // SAFETY: all three are equally long.
            return unsafe { stream.launch(c"sum_wide", wide_grid(len).costing(cost), &arguments) };
        }
        if let Some(left) = left {
            stream.copy_rows(left, to, 0, left.cols());
        }
        let grid = Grid::values(len).costing(Cost::of(&[to.view(), to.view(), right]));
        // SAFETY: both are equally long.
        unsafe { stream.launch(c"add_values", grid, &words![sum, terms[1], len]) };
    }

    /// The norm in `dtype` of `x`, or of `x + branch`, and in that case the sum too.
    pub(crate) fn launch_norm(
        &self,
        norm: NormParams,
        x: &Buffer,
        branch: Option<&Buffer>,
        dtype: DType,
    ) -> (Buffer, Option<Buffer>) {
        assert!(branch.is_none_or(|branch| branch.len() == x.len()), "shapes disagree");
        let stream = &self.stream;
        let rows = x.matrix(norm.weight.len()).rows();
        let mut y = self.scratch_of(x.len(), dtype);
        let mut sum = branch.map(|_| self.scratch(x.len()));
        let to = stream.values_mut(&mut y);
        let inputs = Vec::from_iter([x].into_iter().chain(branch).map(Buffer::view));
        if let Some(threads) = self.wide_threads(norm, &inputs) {
            let branch = branch.map_or(Values::NONE, |branch| stream.values(branch.view()));
            let sum_address = sum.as_mut().map_or(0, |sum| stream.write(sum));
            let rest =
                words![to, stream.values(x.view()), branch, sum_address, rows, threads.lanes];
            let outputs = [&y].into_iter().chain(&sum).map(Buffer::view);
            let cost = Cost::of(&Vec::from_iter(outputs.chain(inputs)));
            let grid = threads.grid(rows.div_ceil(threads.rows_in_block)).costing(cost);
            let arguments = [&self.norm_words(norm)[..], &rest].concat();
            // SAFETY: all are whole rows as long as the weight.
            unsafe { stream.launch(c"norm_forward_wide", grid, &arguments) };
            return (y, sum);
        }
        if let Some((sum, branch)) = sum.as_mut().zip(branch) {
            self.sum_into(sum, Some(x.view()), branch.view());
        }
        let x = sum.as_ref().unwrap_or(x).view();
        let arguments = [&self.norm_words(norm)[..], &words![to, stream.values(x), rows]].concat();
        let grid = Grid::warps(rows).costing(Cost::of(&[x, y.view()]));
        // SAFETY: both are whole rows as long as the weight.
        unsafe { stream.launch(c"norm_forward", grid, &arguments) };
        (y, sum)
    }

    /// Adds the gradient of the norm's input `x` to `dx`, or with none puts it in place of `dy`. This
    /// also adds to the weight's gradient, if there is one.
    pub(crate) fn launch_norm_backward(
        &self,
        norm: NormParams,
        x: &Buffer,
        dy: &mut Buffer,
        mut dx: Option<&mut Buffer>,
        dweight: Option<&mut Buffer>,
    ) {
        let stream = &self.stream;
        let width = norm.weight.len();
        let rows = x.matrix(width).rows();
        assert!(dy.len() == x.len() && dx.as_ref().is_none_or(|dx| dx.len() == x.len()));
        assert!(dweight.as_ref().is_none_or(|dweight| dweight.len() == width), "shapes disagree");
        let from = stream.values_mut(dy);
        let to = dx.as_deref_mut().map_or(from, |dx| stream.values_mut(dx));
        let mut traffic = vec![x.view(), dy.view()];
        traffic.extend(dx.as_ref().map_or(vec![dy.view()], |dx| vec![dx.view(); 2]));
        let bytes = Cost::of(&traffic).bytes;
        let parts = if let Some(threads) = self.wide_threads(norm, &traffic) {
            let RowThreads { lanes, rows_in_block } = threads;
            let blocks = rows.div_ceil(rows_in_block).min(GRADIENT_PARTS_MAX);
            let mut parts =
                self.scratch(if dweight.is_some() { blocks * rows_in_block * width } else { 0 });
            let rest = words![
                to,
                from,
                stream.values(x.view()),
                stream.write(&mut parts),
                rows,
                lanes,
                dx.is_some()
            ];
            let grid =
                threads.grid(blocks).costing(Cost::bytes(bytes + DType::F32.bytes(parts.len())));
            let arguments = [&self.norm_words(norm)[..], &rest].concat();
            // SAFETY: all are whole rows as long as the weight. `parts` has a row for each group of
            // threads, or is empty and so has a null address.
            unsafe { stream.launch(c"norm_backward_wide", grid, &arguments) };
            parts
        } else {
            let mut parts = self.scratch(x.len());
            let rest = words![from, stream.write(&mut parts), stream.values(x.view()), rows];
            let grid = Grid::warps(rows).costing(Cost::of(&[
                x.view(),
                dy.view(),
                dy.view(),
                parts.view(),
            ]));
            // SAFETY: all three are whole rows as long as the weight.
            unsafe {
                stream.launch(c"norm_backward", grid, &[&self.norm_words(norm)[..], &rest].concat())
            };
            if let Some(dx) = dx {
                self.sum_into(dx, None, dy.view());
            }
            parts
        };
        if let Some(dweight) = dweight {
            self.add_rows(dweight, &parts);
        }
    }
}
