//! Launches `attention.cu`.

mod tables;
mod work;

use std::ffi::CStr;
use std::sync::{Arc, Mutex};

use rollgraph_device::{
    AttentionOutput, Buffer, Heads, PAGE_TOKENS, Pages, Precision, Qkv, Segment, SegmentNode,
};
use rollgraph_error::Error;

use self::tables::{BackwardTables, DeviceTable, ForwardTables, Tables};
use crate::stream::{Stream, lock, words};
use crate::tile_sizes::TileSizes;
use crate::{Cost, Grid, Kernel, Math, Module};

// As in `attention.cu`.
pub(crate) const HEAD_DIM_MAX: usize = 128;
const _: () = assert!(PAGE_TOKENS == 64);

/// Fails if the GPU's attention kernels cannot take heads of `head_dim` values.
pub fn check_head_dim(head_dim: usize) -> rollgraph_error::Result<()> {
    if head_dim <= HEAD_DIM_MAX {
        return Ok(());
    }
    let cause = format!(
        "the model's head_dim is {head_dim}, and the GPU's attention kernels take at most {HEAD_DIM_MAX}"
    );
    Err(Error::input(cause).hint("use `--devices cpu:N` for this model"))
}

/// The pairs of a query and a key that it sees, for `tokens` from `position` on.
fn pairs(position: usize, tokens: usize) -> usize {
    tokens * (2 * position + tokens + 1) / 2
}

/// `cost`, with so many dot `products` for each head and each of `pairs`.
fn with_products(cost: Cost, products: usize, pairs: usize, heads: Heads) -> Cost {
    cost.flops(2 * products * pairs * heads.kv * heads.group * heads.dim, Math::Tf32)
}

/// A GPU's attention kernels, with the tables of their last launches.
pub(crate) struct AttentionKernels {
    stream: Arc<Stream>,
    precision: Precision,
    tile_sizes: TileSizes,
    tables: Mutex<Tables>,
}

impl AttentionKernels {
    pub(crate) fn new(stream: Arc<Stream>, precision: Precision, tile_sizes: TileSizes) -> Self {
        Self { stream, precision, tile_sizes, tables: Mutex::default() }
    }

    /// The kernels' `Heads`, and the number of tokens in `x`.
    fn heads(&self, heads: Heads, x: Qkv<&Buffer>) -> ([u64; 3], usize) {
        let Heads { kv, group, dim, window, .. } = heads;
        if let Err(error) = check_head_dim(dim) {
            self.stream.fail(error);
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

    /// A thread block for each of `tiles` and each KV head.
    fn grid(&self, heads: Heads, tiles: DeviceTable, shared_bytes: usize) -> Grid {
        Grid::new([tiles.rows, heads.kv], self.tile_sizes.threads(), shared_bytes)
    }

    pub(crate) fn forward(
        &self,
        heads: Heads,
        segments: &[Segment],
        x: Qkv<&Buffer>,
        pages: Pages,
    ) -> AttentionOutput {
        let stream = &self.stream;
        let (head_words, tokens) = self.heads(heads, x);
        let pool = &*pages.pool;
        assert!(pages.start + heads.page_len() <= pool.page_len(), "a page holds the layer");
        let used = segments.iter().flat_map(|segment| &segment.context).map(|span| span.page + 1);
        let address = |page| pool.page(page).map(|page| stream.start(page));
        let addresses = Vec::from_iter((0..used.max().unwrap_or(0)).map(address));
        let cached = &mut lock(&self.tables).forward;
        cached.take_if(|tables| !tables.are_for(segments, &addresses, heads.group));
        let tables = cached.get_or_insert_with(|| {
            ForwardTables::new(stream, self.tile_sizes, segments, addresses, heads.group)
        });
        assert_eq!(tables.slots.rows, tokens, "segments cover the batch");

        let mut values = stream.buffer(x.q.len());
        let mut logsumexp = stream.buffer(x.q.len() / heads.dim);
        let [q, k, v] = [x.q, x.k, x.v].map(|x| stream.read(x));
        let out = stream.write(&mut values);
        let sums = stream.write(&mut logsumexp);
        let store = words![tables.slots.address, pages.start, k, v];
        let attend = words![tables.tiles.address, tables.pages.address, pages.start, q, out, sums];
        let pairs = segments.iter().map(|own| pairs(own.first_position(), own.rows.len())).sum();
        let keys: usize = segments.iter().flat_map(|own| &own.context).map(|span| span.len).sum();
        let cost = Cost::bytes(8 * (x.q.len() + keys * heads.kv * heads.dim));
        // SAFETY: the tables name only rows of the batch and pages that are large enough for the
        // layer.
        unsafe {
            stream.launch(
                self.kernel(heads, c"store_kv"),
                Grid::rows(tokens, heads.kv * heads.dim).costing(Cost::of(&[x.k.view(); 4])),
                &[&head_words[..], &store].concat(),
            );
            stream.launch(
                self.kernel(heads, c"attend_forward"),
                self.grid(heads, tables.tiles, self.tile_sizes.forward_shared_bytes(heads.dim))
                    .costing(with_products(cost, 2, pairs, heads)),
                &[&head_words[..], &attend].concat(),
            );
        }
        AttentionOutput { values, logsumexp: Some(logsumexp) }
    }

    pub(crate) fn backward(
        &self,
        heads: Heads,
        segments: &[SegmentNode],
        x: Qkv<&Buffer>,
        y: AttentionOutput<&Buffer>,
        dy: &Buffer,
    ) -> Qkv<Buffer> {
        let stream = &self.stream;
        let (head_words, tokens) = self.heads(heads, x);
        let logsumexp = y.logsumexp.expect("a GPU's forward pass saves the log-sum-exp");
        let rows = x.q.len() / heads.dim;
        assert!([y.values.len(), dy.len()] == [x.q.len(); 2] && logsumexp.len() == rows);
        assert_eq!(
            segments.last().map_or(0, |last| last.rows.end),
            tokens,
            "segments cover the batch"
        );
        let cached = &mut lock(&self.tables).backward;
        cached.take_if(|tables| !tables.are_for(segments, heads));
        let tables = cached
            .get_or_insert_with(|| BackwardTables::new(stream, self.tile_sizes, segments, heads));

        let width = heads.kv * heads.dim;
        let means = stream.block(rows * size_of::<f32>());
        let [parts_k, parts_v] =
            [(); 2].map(|()| stream.block(tables.part_rows * width * size_of::<f32>()));
        let mut dx = [x.q, x.k, x.v].map(|x| stream.buffer(x.len()));
        let [dq, dk, dv] = dx.each_mut().map(|dx| stream.write(dx));
        let [q, k, v, y, dy, sums] =
            [x.q, x.k, x.v, y.values, dy, logsumexp].map(|x| stream.read(x));
        let saved = words![q, k, v, dy, sums, means];
        let query_work = [tables.query_tiles.address, tables.seen.address];
        let key_work = [tables.key_tiles.address, tables.readers.address];
        let shared_bytes = self.tile_sizes.backward_shared_bytes(heads.dim);
        let threads = Grid::rows(1, width).threads as usize;
        let pairs_of = |segment| {
            let path = SegmentNode::path_from_root(segments, segment);
            let own = segments[segment].rows.len();
            pairs(path.iter().map(|node| segments[*node].rows.len()).sum::<usize>() - own, own)
        };
        let pairs = (0..segments.len()).map(pairs_of).sum();
        let cost = Cost::bytes(4 * (3 * x.q.len() + 4 * x.k.len()));
        // SAFETY: the tables name only rows of the batch, which every buffer has, and rows of the parts.
        unsafe {
            stream.launch(
                self.kernel(heads, c"attend_means"),
                Grid::warps(rows).costing(Cost::bytes(8 * x.q.len())),
                &words![means, y, dy, rows],
            );
            stream.launch(
                self.kernel(heads, c"attend_queries_backward"),
                self.grid(heads, tables.query_tiles, shared_bytes)
                    .costing(with_products(cost, 3, pairs, heads)),
                &[&head_words[..], &query_work, &saved, &[dq]].concat(),
            );
            stream.launch(
                self.kernel(heads, c"attend_keys_backward"),
                self.grid(heads, tables.key_tiles, shared_bytes)
                    .costing(with_products(cost, 4, pairs, heads)),
                &[&head_words[..], &key_work, &saved, &words![dk, dv, parts_k, parts_v]].concat(),
            );
            stream.launch(
                self.kernel(heads, c"attend_keys_sum"),
                Grid::new([tables.splits.rows, self.tile_sizes.kept], threads, 0)
                    .costing(Cost::bytes(8 * tables.part_rows * width)),
                &words![tables.splits.address, parts_k, parts_v, dk, dv, width],
            );
        }
        let [q, k, v] = dx;
        Qkv { q, k, v }
    }
}
