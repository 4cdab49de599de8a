//! Attention in a run of decode passes, which a CUDA graph can replay: the tables are uploaded once
//! for the run, and each pass reads its rows' positions on the device.

use rollgraph_device::{AttentionOutput, Buffer, Heads, PagePool, PageSpan, Pages, Qkv, View};

use super::AttentionKernels;
use super::forward::Layer;
use super::query_work::PagedBatch;
use super::tables::{ForwardTables, PoolTables};
use crate::Address;

impl AttentionKernels {
    /// Prepares the layers with `heads` for the next `passes` passes of `rows` rows.
    ///
    /// `contexts` has the block table of each of the first rows, as it will be in the last pass. The
    /// other rows are padding. A graph that was captured after an earlier plan for as many rows stays
    /// valid.
    pub(crate) fn plan_decode(
        &self,
        heads: Heads,
        pool: &mut PagePool,
        contexts: &[Vec<PageSpan>],
        rows: usize,
        passes: usize,
    ) {
        assert!(
            contexts.len() <= rows && passes > 0,
            "a run has a pass, and a row for each context"
        );
        let tiling = self.tiling(heads);
        let context = |row: usize| contexts.get(row).map_or(&[][..], Vec::as_slice);
        let sequences = (0..rows).map(|row| (row..row + 1, context(row)));
        let address = |page| self.page_address(tiling, pool, page);
        let batch = PagedBatch::new(tiling, sequences, address, passes - 1);
        let planned = &mut PoolTables::of(pool).of_decode_run;
        let index =
            planned.iter().position(|tables| tables.tiling == tiling).unwrap_or_else(|| {
                planned.push(ForwardTables::new(&self.stream, tiling));
                planned.len() - 1
            });
        planned[index].load(&self.stream, &batch);
    }

    /// One layer of one of the planned passes. It uploads nothing. A row whose position is −1 stores
    /// nothing, and its output is zeros.
    ///
    /// # Safety
    /// Whenever the kernels run, `positions` must hold an `i64` for each row: −1, or one of the last
    /// `passes` positions of its context. No page of the plan may have been released by then.
    pub(crate) unsafe fn decode(
        &self,
        positions: Address,
        heads: Heads,
        x: Qkv<&Buffer>,
        sinks: Option<View>,
        pages: Pages,
    ) -> AttentionOutput {
        let layer = Layer::new(heads, x, sinks, &pages);
        let tiling = self.tiling(heads);
        let mut planned = PoolTables::of(pages.pool).of_decode_run.iter();
        let tables = planned.find(|tables| tables.tiling == tiling).expect("the run was planned");
        // SAFETY: the caller vouches for the positions and the pages.
        unsafe { self.launch_forward(layer, tables, positions) }
    }
}
