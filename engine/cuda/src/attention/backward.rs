//! Attention's backward pass over a tree of shared prefixes.

use rollgraph_device::{AttentionOutput, Buffer, DType, Heads, Qkv, SegmentNode, Sinks};

use super::tables::BackwardTables;
use super::{AttentionKernels, head_words, tokens_of};
use crate::stream::{lock, words};
use crate::{Cost, Grid};

/// The size of `struct QueryStats` in the kernels.
const STATS_BYTES: usize = 2 * size_of::<f32>();

impl AttentionKernels {
    pub(crate) fn backward(
        &self,
        heads: Heads,
        segments: &[SegmentNode],
        x: Qkv<&Buffer>,
        y: AttentionOutput<&Buffer>,
        dy: &Buffer,
        sinks: Option<Sinks>,
    ) -> Qkv<Buffer> {
        let stream = &self.stream;
        let tiling = self.tiling(heads);
        let tokens = tokens_of(heads, x);
        let logsumexp = y.logsumexp.expect("a GPU's forward pass saves the log-sum-exp");
        let rows = x.q.len() / heads.dim;
        assert!([y.values.len(), dy.len()] == [x.q.len(); 2] && logsumexp.len() == rows);
        let covered = segments.last().map_or(0, |last| last.rows.end);
        assert_eq!(covered, tokens, "segments cover the batch");
        let (tree, kept) = &mut *lock(&self.backward_tables);
        if tree != segments {
            kept.clear();
            *tree = segments.to_vec();
        }
        let index = kept.iter().position(|tables| tables.tiling == tiling).unwrap_or_else(|| {
            kept.push(BackwardTables::new(stream, tiling, segments));
            kept.len() - 1
        });
        let tables = &kept[index];
        let key_work = &tables.key_work;

        let width = heads.kv * heads.dim;
        let inputs = [x.q, x.k, x.v, y.values, dy].map(|x| stream.as_dtype(x.view(), tiling.dtype));
        let [q, k, v, y, dy] = inputs.each_ref().map(|x| stream.address(x.view()));
        let stats = stream.block(rows * STATS_BYTES);
        let [parts_k, parts_v] =
            [(); 2].map(|()| stream.block(DType::F32.bytes(key_work.part_rows * width)));
        let dx = [x.q, x.k, x.v].map(|x| stream.typed_buffer(x.len(), tiling.dtype));
        let [dq, dk, dv] = dx.each_ref().map(|dx| stream.address(dx.view()));
        let head_words = head_words(heads);
        let saved = words![q, k, v, dy, stats];
        let key_gradients = words![dk, dv, parts_k, parts_v];
        let stats_bytes = rows * (2 * tiling.row_bytes() + size_of::<f32>() + STATS_BYTES);
        // SAFETY: the tables name only rows of the batch, which every buffer has, and rows of the parts.
        unsafe {
            stream.launch(
                tiling.kernel(c"attend_stats"),
                Grid::warps(rows.div_ceil(4)).costing(Cost::bytes(stats_bytes)),
                &words![stats, y, dy, stream.read(logsumexp), rows],
            );
            stream.launch(
                tiling.either(c"attend_queries_backward", c"flash_queries_backward"),
                tiling.grid(tiling.queries_backward, tables.query_tiles).costing(tables.query_cost),
                &[&head_words[..], &tables.queries, &saved, &[dq]].concat(),
            );
            stream.launch(
                tiling.either(c"attend_keys_backward", c"flash_keys_backward"),
                tiling.grid(tiling.keys_backward, key_work.tiles.len()).costing(key_work.cost),
                &[&head_words[..], &tables.keys, &saved, &key_gradients].concat(),
            );
            stream.launch(
                tiling.kernel(c"attend_keys_sum"),
                Grid::rows(key_work.splits.len(), width).costing(key_work.sum_cost),
                &[&[tables.splits][..], &key_gradients, &words![width]].concat(),
            );
        }
        if let Some(Sinks { values, gradient }) = sinks {
            let count = heads.kv * heads.group;
            assert!(values.len() == count && gradient.len() == count, "a sink for each head");
            let values = stream.widened(values);
            // SAFETY: each head has a sink, a gradient, and statistics for each token.
            unsafe {
                stream.launch(
                    tiling.kernel(c"attend_sinks_backward"),
                    Grid::rows(count, tokens).costing(Cost::bytes(rows * STATS_BYTES)),
                    &words![stream.write(gradient), stream.dense(values.view()), stats, tokens],
                );
            }
        }
        let [q, k, v] = dx;
        Qkv { q, k, v }
    }
}
