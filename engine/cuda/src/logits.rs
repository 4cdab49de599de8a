//! Launches `logits.cu` and `logits_wide.cu`. Only a few numbers a row come back to the host.

use rollgraph_device::{Buffer, DType, LogitGradient, SamplingParams, Softmax, View};
use rollgraph_error::Result;

use crate::gpu::Gpu;
use crate::stream::words;
use crate::switches::FastKernel;
use crate::{Address, Cost, Grid};

/// The grid for a kernel that goes through `rows` rows of `logits` so many `times`, and their width.
fn grid(logits: View, rows: usize, times: usize) -> (Grid, usize) {
    let width = logits.len() / rows.max(1);
    // Tokens come back as floats.
    assert!(width * rows == logits.len() && width < 1 << 24, "shapes disagree");
    let grid = Grid::new([rows, 1], (width / 8).next_multiple_of(32).clamp(32, 1024), 0);
    (grid.costing(Cost::bytes(logits.dtype().bytes(logits.len()) * times)), width)
}

/// About how many times the fast sampler reads a row of logits in `dtype`. A filter takes a second
/// read, and another for each winner that it refuses.
fn fast_reads(row: &SamplingParams, dtype: DType) -> usize {
    let filters = match (row.top_k > 0, row.top_p < 1.0, row.min_p > 0.0) {
        (false, false, false) => 0,
        (true, true, _) => dtype.bytes(8) + 3,
        _ => 2,
    };
    1 + if row.greedy { 0 } else { filters } + usize::from(!row.seen.is_empty())
}

fn plain_reads(row: &SamplingParams) -> usize {
    4 + 33 * (usize::from(row.top_k > 0) + usize::from(row.top_p < 1.0))
}

impl Gpu {
    /// The dtype in which the chosen kernels take `logits`, and the one of `[plain, fast]` that goes
    /// with them. The plain ones take only f32.
    fn for_logits<T>(&self, logits: &Buffer, [plain, fast]: [T; 2]) -> (DType, T) {
        match self.stream.switches.is_fast(FastKernel::Logits) {
            true => (logits.dtype(), fast),
            false => (DType::F32, plain),
        }
    }

    pub(crate) fn launch_softmax(
        &self,
        logits: &Buffer,
        temperatures: &[f32],
        targets: &[Option<usize>],
    ) -> Result<Vec<(Softmax, f32)>> {
        let stream = &self.stream;
        let (dtype, (kernel, reads)) =
            self.for_logits(logits, [(c"softmax_forward", 2), (c"softmax_forward_wide", 1)]);
        let logits = stream.as_dtype(logits.view(), dtype);
        let (grid, width) = grid(logits.view(), targets.len(), reads);
        assert!(temperatures.len() == targets.len() && targets.iter().all(|at| *at < Some(width)));
        let rows = temperatures.iter().zip(targets);
        let rows = stream
            .table(rows.flat_map(|(temperature, target)| words![temperature.recip(), *target]));
        let mut out = stream.buffer(4 * targets.len());
        let arguments = words![stream.write(&mut out), stream.values(logits.view()), rows, width];
        // SAFETY: each buffer has a row for every block, and the targets are within a row.
        unsafe { stream.launch(kernel, grid, &arguments) };
        let parse_row =
            |&[max, sum, weighted, logit]: &[f32; 4]| (Softmax { max, sum, weighted }, logit);
        Ok(stream.to_vec(out.view())?.as_chunks().0.iter().map(parse_row).collect())
    }

    pub(crate) fn launch_softmax_backward(&self, logits: &mut Buffer, rows: &[LogitGradient]) {
        let stream = &self.stream;
        let count = rows.len();
        let rows = stream.table(rows.iter().flat_map(|row| {
            let softmax = row.softmax;
            let scale = row.temperature.recip();
            let grad_logprob = row.logprob * scale;
            let grad_entropy = row.entropy * scale;
            words![
                scale,
                softmax.max,
                softmax.sum.ln(),
                softmax.entropy(),
                grad_logprob,
                grad_entropy,
                row.target
            ]
        }));
        let (dtype, kernel) =
            self.for_logits(logits, [c"softmax_backward", c"softmax_backward_wide"]);
        let launch = |logits: &mut Buffer| {
            let (grid, width) = grid(logits.view(), count, 2);
            // SAFETY: each buffer has a row for every block.
            unsafe { stream.launch(kernel, grid, &words![stream.values_mut(logits), rows, width]) };
        };
        if dtype == DType::F32 { stream.with_f32(logits, launch) } else { launch(logits) }
    }

    pub(crate) fn launch_sampling(
        &self,
        logits: Buffer,
        params: &[SamplingParams],
    ) -> Result<Vec<(u32, f32)>> {
        let stream = &self.stream;
        let mut ids = Vec::new();
        let mut out = stream.buffer(SAMPLED_FLOATS * params.len());
        let rows = stream.table(params.iter().flat_map(|row| {
            let first_seen = ids.len();
            ids.extend(row.seen.iter().chain(row.banned).map(|id| u64::from(*id)));
            sampling_row(row, first_seen)
        }));
        let ids_len = ids.len();
        let ids = stream.table(ids);
        let to = stream.write(&mut out);
        // SAFETY: the tables and `out` were made for these rows.
        unsafe { self.queue_sampling(logits, params, rows.address, ids.address, ids_len, to) };
        Ok(stream.to_vec(out.view())?.as_chunks().0.iter().map(parse_sampled).collect())
    }

    /// Launches the sampler, with no upload and no wait. `params` serve only to count the rows and
    /// their cost.
    ///
    /// # Safety
    /// `rows` must hold a [`sampling_row`] for each row of `logits`, which names only some of the
    /// `ids_len` words at `ids`, and `out` must have [`SAMPLED_FLOATS`] for each.
    pub(crate) unsafe fn queue_sampling(
        &self,
        logits: Buffer,
        params: &[SamplingParams],
        rows: Address,
        ids: Address,
        ids_len: usize,
        out: Address,
    ) {
        let stream = &self.stream;
        let fast = params.iter().map(|row| fast_reads(row, logits.dtype())).max();
        let plain = params.iter().map(plain_reads).max();
        let (dtype, (kernel, reads)) =
            self.for_logits(&logits, [(c"sample_tokens", plain), (c"sample_tokens_wide", fast)]);
        let mut logits = match logits.dtype() == dtype {
            true => logits,
            false => stream.convert(logits.view(), stream.typed_buffer(logits.len(), dtype)),
        };
        let (grid, width) = grid(logits.view(), params.len(), reads.unwrap_or(0));
        let mut unpenalized = stream.buffer(ids_len);
        let arguments = words![
            out,
            stream.values_mut(&mut logits),
            stream.write(&mut unpenalized),
            rows,
            ids,
            width
        ];
        // SAFETY: the caller vouches for the tables, `unpenalized` has a value for each id, and the
        // kernel skips ids beyond the vocabulary.
        unsafe { stream.launch(kernel, grid, &arguments) };
    }
}

/// The number of floats that the sampler writes for each row.
pub(crate) const SAMPLED_FLOATS: usize = 3;

/// The token and its log-probability, from what the sampler wrote for a row.
pub(crate) fn parse_sampled(&[token, shifted, sum]: &[f32; SAMPLED_FLOATS]) -> (u32, f32) {
    (token as u32, shifted - sum.ln())
}

/// The kernels' `SamplingParams`, for a row whose seen and then banned tokens start at `first_seen` in
/// the table of ids.
pub(crate) fn sampling_row(row: &SamplingParams, first_seen: usize) -> [u64; 10] {
    let first_ban = first_seen + row.seen.len();
    words![
        row.key,
        row.temperature.recip(),
        row.top_p,
        row.min_p_offset(),
        row.repetition_penalty,
        row.top_k,
        row.greedy,
        first_seen,
        first_ban,
        first_ban + row.banned.len()
    ]
}
