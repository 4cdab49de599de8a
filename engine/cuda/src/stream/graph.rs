//! CUDA graphs: a stream's work, captured once and then launched as a whole.

use std::sync::{Arc, Mutex};

use rollgraph_error::{Error, Result};

use super::{Allocation, Stream, lock};
use crate::{Cost, GraphId, Grid, Kernel};

/// Gives the present cost of a launch whose work depends on tables that change between replays.
type VaryingCost = Box<dyn Fn() -> Cost + Send + Sync>;

/// The blocks that graphs compute in. A graph has their addresses, so nothing else may get them.
/// Graphs that share them leave nothing there for later.
#[derive(Default)]
pub(crate) struct GraphMemory {
    /// The blocks that no buffer of a capture is using.
    idle: Mutex<Vec<Allocation>>,
}

/// A capture in progress.
pub(super) struct Capture {
    pub(super) memory: Arc<GraphMemory>,
    costs: Vec<VaryingCost>,
}

/// Captured work, with the memory that it computes in.
pub(crate) struct Graph {
    stream: Arc<Stream>,
    id: GraphId,
    costs: Vec<VaryingCost>,
    _memory: Arc<GraphMemory>,
}

impl GraphMemory {
    /// Lends the smallest idle block that holds `bytes`, or else a `new` one.
    pub(super) fn lend(
        self: Arc<Self>,
        bytes: usize,
        new: impl FnOnce() -> Allocation,
    ) -> Allocation {
        let mut idle = lock(&self.idle);
        let fitting = (0..idle.len()).filter(|at| idle[*at].bytes >= bytes);
        let smallest = fitting.min_by_key(|at| idle[*at].bytes);
        let mut block = smallest.map_or_else(new, |at| idle.swap_remove(at));
        drop(idle);
        block.lender = Some(self);
        block
    }

    pub(super) fn take_back(&self, block: Allocation) {
        lock(&self.idle).push(block);
    }
}

impl Stream {
    /// Captures what `body` queues, which does not run until the graph is launched. `body` must not
    /// upload, download or wait, and must drop every buffer that it makes. Gives `None`, without
    /// calling it, if the driver has no graphs.
    pub(crate) fn capture(
        self: &Arc<Self>,
        memory: &Arc<GraphMemory>,
        body: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Graph>> {
        let Some(graphs) = self.driver.graphs() else { return Ok(None) };
        self.wait_for_collectives(u64::MAX);
        self.call(|_| graphs.begin_capture())?;
        let owners = Arc::strong_count(memory);
        *lock(&self.capture) = Some(Capture { memory: Arc::clone(memory), costs: Vec::new() });
        let queued = body();
        let costs = lock(&self.capture).take().map(|capture| capture.costs).unwrap_or_default();
        let is_leaking = Arc::strong_count(memory) > owners;
        // The capture ends even after a failure, or the stream could never be waited for.
        let graph = graphs.end_capture().map(|id| Graph {
            stream: Arc::clone(self),
            id,
            costs,
            _memory: Arc::clone(memory),
        });
        queued?;
        self.call(|_| match is_leaking {
            true => Err(Error::run("a buffer has outlived the capture of a CUDA graph")),
            false => graph.map(Some),
        })
    }

    /// Queues a kernel like [`launch`](Self::launch). In a graph, its `cost` is asked anew for each
    /// replay. Only a dry run asks.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn launch_varying(
        &self,
        kernel: impl Into<Kernel>,
        mut grid: Grid,
        arguments: &[u64],
        cost: impl Fn() -> Cost + Send + Sync + 'static,
    ) {
        if self.driver.is_meta() && !grid.blocks.contains(&0) {
            grid.cost = None;
            match &mut *lock(&self.capture) {
                Some(capture) => capture.costs.push(Box::new(cost)),
                None => grid.cost = Some(cost()),
            }
        }
        // SAFETY: the caller vouches for it.
        unsafe { self.launch(kernel, grid, arguments) };
    }
}

impl Graph {
    /// Queues the captured work.
    ///
    /// # Safety
    /// Every buffer that the work was given must still exist.
    pub(crate) unsafe fn launch(&self) {
        let Some(graphs) = self.stream.driver.graphs() else { return };
        let costs = Vec::from_iter(self.costs.iter().map(|cost| cost()));
        self.stream.wait_for_collectives(u64::MAX);
        // SAFETY: the caller vouches for those buffers, and the graph keeps its own memory.
        self.stream.queue(|_| unsafe { graphs.launch_graph(self.id, &costs) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Some(graphs) = self.stream.driver.graphs() {
            // SAFETY: the graph is this driver's, and nothing launches it again.
            unsafe { graphs.destroy_graph(self.id) };
        }
    }
}
