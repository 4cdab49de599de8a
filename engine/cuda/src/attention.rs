//! Cuts a batch into the tiles and segments of `attention.cu`, and launches it.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use rollgraph_device::{Attended, Buffer, Heads, PAGE_TOKENS, Pages, Precision, Qkv, Run, RunRows};
use rollgraph_error::Error;

use crate::device::Gpu;
use crate::stream::{Block, lock, words};
use crate::{Address, Grid, Kernel, Module};

// As in `attention.cu`.
const KEPT: usize = 64;
const STREAMED: usize = 32;
const THREADS: usize = KEPT / 16 * 32;
const HEAD_DIM_MAX: usize = 128;
const _: () = assert!(PAGE_TOKENS == 64);

/// The rows that each block keeps, and the segments that it streams past them.
#[derive(Default)]
struct Work {
    tiles: Vec<[u64; 6]>,
    segments: Vec<[u64; 3]>,
}

impl Work {
    /// Adds the tiles of a run of `rows` rows, which starts at token `row` and at `position`.
    fn push(&mut self, [row, position, rows]: [usize; 3], met: impl IntoIterator<Item = [u64; 3]>) {
        let first_segment = self.segments.len();
        self.segments.extend(met);
        // Later queries see more, and long blocks should start first.
        for first in (0..rows).step_by(KEPT).rev() {
            let count = KEPT.min(rows - first);
            self.tiles.push(words![
                row,
                position,
                first,
                count,
                first_segment,
                self.segments.len()
            ]);
        }
    }
}

/// The tables that were uploaded last. Every layer of a pass needs the same.
pub(crate) type Tables = Option<(Vec<u64>, Arc<Block>)>;

fn segment(rows: &Range<usize>, position: usize) -> [u64; 3] {
    words![rows.start, position, rows.len()]
}

impl Gpu {
    /// Puts tables on the device. Their addresses are good while the block lives.
    fn tables<const N: usize>(&self, tables: [&[u64]; N]) -> ([Address; N], Arc<Block>) {
        let (words, mut last) = (tables.concat(), lock(&self.tables));
        last.take_if(|(uploaded, _)| *uploaded != words);
        let (_, block) = last.get_or_insert_with(|| {
            let block = Arc::new(self.stream.table(words.iter().copied()));
            (words, block)
        });
        let mut next = block.address;
        let place = |table| {
            next += size_of_val(table) as Address;
            next - size_of_val(table) as Address
        };
        (tables.map(place), Arc::clone(block))
    }

    /// The kernels' `Heads`, and the number of tokens in `x`.
    fn heads(&self, heads: Heads, x: &Qkv<Buffer>) -> ([u64; 3], usize) {
        let Heads { kv, group, dim, window } = heads;
        if dim > HEAD_DIM_MAX {
            self.stream.fail(
                Error::input(format!("the model's heads have {dim} values, and the GPU's attention takes {HEAD_DIM_MAX} at most"))
                    .hint("use `--devices cpu:N` for this model"),
            );
        }
        let tokens = x.k.matrix(kv * dim).rows();
        assert!(x.q.len() == group * x.k.len() && x.v.len() == x.k.len(), "shapes disagree");
        let window = window.unwrap_or(i32::MAX as usize);
        (words![kv, group, window], tokens)
    }

    fn kernel(&self, heads: Heads, name: &'static CStr) -> Kernel {
        let exact = self.precision == Precision::F32;
        Kernel { module: Module::Attention { head_dim: heads.dim, exact }, name }
    }

    pub(crate) fn attention(
        &self,
        heads: Heads,
        runs: &[Run],
        x: &Qkv<Buffer>,
        pages: Pages,
    ) -> Attended {
        let (stream, (settings, tokens)) = (&self.stream, self.heads(heads, x));
        let (mut work, mut slots) = (Work::default(), Vec::with_capacity(tokens));
        for run in runs {
            assert_eq!(run.rows.start, slots.len(), "runs cover the batch in order");
            let (first, mut position) = (run.first_position(), 0);
            let context = run.context.iter().map(|span| {
                let page = pages.pages[span.page].as_ref().expect("a run's pages have memory");
                assert!(span.len <= PAGE_TOKENS && pages.start + heads.page_len() <= page.len());
                let (page, start) = (stream.read(page), position);
                position += span.len;
                slots.extend(
                    (first.saturating_sub(start)..span.len).map(|token| words![page, token]),
                );
                words![page, start, span.len]
            });
            work.push([run.rows.start, first, run.rows.len() * heads.group], context);
        }
        assert_eq!(slots.len(), tokens, "runs cover the batch");
        let tables =
            [work.tiles.as_flattened(), work.segments.as_flattened(), slots.as_flattened()];
        let ([tiles, segments, slots], _block) = self.tables(tables);

        let (mut values, mut log_sums) =
            (stream.buffer(x.q.len()), stream.buffer(x.q.len() / heads.dim));
        let [q, k, v] = [&x.q, &x.k, &x.v].map(|x| stream.read(x));
        let (out, sums) = (stream.write(&mut values), stream.write(&mut log_sums));
        let store = [settings.as_slice(), &words![slots, pages.start, k, v]].concat();
        let attend =
            [settings.as_slice(), &words![tiles, segments, pages.start, q, out, sums]].concat();
        // SAFETY: the tables name only rows of the batch and pages with room for the layer.
        unsafe {
            stream.launch(
                self.kernel(heads, c"store_kv"),
                Grid::rows(tokens, heads.kv * heads.dim),
                &store,
            );
            stream.launch(
                self.kernel(heads, c"attend_forward"),
                grid(heads, &work, KEPT + 2 * STREAMED),
                &attend,
            );
        }
        Attended { values, log_sums: Some(log_sums) }
    }

    pub(crate) fn attention_backward(
        &self,
        heads: Heads,
        runs: &[RunRows],
        x: &Qkv<Buffer>,
        (y, dy): (&Attended, &Buffer),
    ) -> Qkv<Buffer> {
        let (stream, (settings, tokens)) = (&self.stream, self.heads(heads, x));
        let (log_sums, rows) =
            (y.log_sums.as_ref().expect("a GPU attended"), x.q.len() / heads.dim);
        assert!([y.values.len(), dy.len()] == [x.q.len(); 2] && log_sums.len() == rows);
        let (mut by_query, mut by_key, mut covered) = (Work::default(), Work::default(), 0);
        let (mut readers, mut positions) = (vec![Vec::new(); runs.len()], Vec::new());
        for (index, RunRows { parent, own }) in runs.iter().enumerate() {
            assert_eq!(std::mem::replace(&mut covered, own.end), own.start, "runs are in order");
            positions.push(parent.map_or(0, |parent| positions[parent] + runs[parent].own.len()));
            let lineage = RunRows::lineage(runs, index);
            let seen = lineage.iter().map(|run| segment(&runs[*run].own, positions[*run]));
            by_query.push([own.start, positions[index], own.len() * heads.group], seen);
            lineage.iter().for_each(|run| readers[*run].push(segment(own, positions[index])));
        }
        assert_eq!(covered, tokens, "runs cover the batch");
        for ((RunRows { own, .. }, position), readers) in runs.iter().zip(positions).zip(readers) {
            by_key.push([own.start, position, own.len()], readers);
        }
        let ([query_tiles, seen, key_tiles, readers], _block) = self.tables([
            by_query.tiles.as_flattened(),
            by_query.segments.as_flattened(),
            by_key.tiles.as_flattened(),
            by_key.segments.as_flattened(),
        ]);

        let means = stream.block(rows * size_of::<f32>());
        let mut dx = [&x.q, &x.k, &x.v].map(|x| stream.buffer(x.len()));
        let [dq, dk, dv] = dx.each_mut().map(|dx| stream.write(dx));
        let [q, k, v, y, dy, sums] =
            [&x.q, &x.k, &x.v, &y.values, dy, log_sums].map(|x| stream.read(x));
        let (saved, shared_rows) = (words![q, k, v, dy, sums, means], 2 * (KEPT + STREAMED));
        let queries = [settings.as_slice(), &[query_tiles, seen], &saved, &[dq]].concat();
        let keys = [settings.as_slice(), &[key_tiles, readers], &saved, &[dk, dv]].concat();
        // SAFETY: the tables name only rows of the batch, which every buffer has.
        unsafe {
            stream.launch(
                self.kernel(heads, c"attend_means"),
                Grid::warps(rows),
                &words![means, y, dy, rows],
            );
            stream.launch(
                self.kernel(heads, c"attend_queries_backward"),
                grid(heads, &by_query, shared_rows),
                &queries,
            );
            stream.launch(
                self.kernel(heads, c"attend_keys_backward"),
                grid(heads, &by_key, shared_rows),
                &keys,
            );
        }
        let [q, k, v] = dx;
        Qkv { q, k, v }
    }
}

fn grid(heads: Heads, work: &Work, shared_rows: usize) -> Grid {
    let pitch = heads.dim.next_multiple_of(8) + 4;
    Grid::new([work.tiles.len(), heads.kv], THREADS, shared_rows * pitch * size_of::<f32>())
}
