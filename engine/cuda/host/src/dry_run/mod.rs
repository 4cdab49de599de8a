//! A GPU that computes nothing and holds no values. It allocates memory as the real driver does and
//! counts what it is asked, so whole steps run on it at real sizes. Its clock estimates their time.

mod clock;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use rollgraph_cuda::{
    Address, CommunicatorId, Driver, Event, Gemm, Gpus, Grid, Heap, HostValues, Kernel, NcclCall,
    arena_bytes,
};
use rollgraph_device::mix;
use rollgraph_error::{Error, Result};

use self::clock::Clock;
pub use self::clock::{KernelTimes, NodeTimes};
use crate::nccl::{self, Communicator};
use crate::strict::{StandIn, Strict};

const ARENA_START: Address = 1 << 40;
/// Sampled tokens lie from 1 to this, so that responses differ and none has the end token, 0.
const TOKEN_MAX: u64 = 1000;

/// What one GPU has been asked to do.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// The estimated seconds until the host had nothing left to wait for.
    pub seconds: f64,
    /// The estimates for each node, in the order in which they first ran.
    pub nodes: Vec<NodeTimes>,
    /// The number of kernels, GEMMs and graphs that the host launched.
    pub launches: usize,
    /// The number of graphs that it launched.
    pub graph_launches: usize,
    /// Those that followed another graph with no launch, allocation, upload or wait in between.
    pub back_to_back_graphs: usize,
    /// The number of thread blocks in all the kernel launches.
    pub blocks: usize,
    /// Floating-point operations in the GEMMs.
    pub flops: f64,
    /// The number of forward passes that sampled tokens.
    pub decode_passes: usize,
    /// Times that the host waited for all the GPU's work, downloads included.
    pub waits: usize,
    /// The number of copies from the host.
    pub uploads: usize,
    /// Bytes copied from the host.
    pub uploaded_bytes: usize,
    /// Bytes copied to the host.
    pub downloaded_bytes: usize,
    /// Bytes that NCCL calls sent, reduced or gathered.
    pub communicated_bytes: usize,
    /// Pinned host memory that was asked for.
    pub pinned_bytes: usize,
    /// The number of allocations from the heap.
    pub allocations: usize,
    /// The most of the arena that was ever outside its largest free range. It exceeds the peak by the
    /// gaps between ranges.
    pub extent_bytes: usize,
}

/// When each node last ended on any GPU. Nodes are taken to run one after another.
type NodeEnds = Arc<Mutex<HashMap<String, f64>>>;

struct DryRunState {
    counts: Counts,
    clock: Clock,
    heap: Heap,
    /// Whether the next download is of sampled tokens.
    has_sampled: bool,
    /// The sum of the launches, allocations, uploads and waits, just after the last graph's launch.
    calls_after_graph: Option<usize>,
    /// When each event's work ends, and for a download the bytes that it gives.
    events: HashMap<Event, (f64, Vec<u8>)>,
    events_made: usize,
    communicators: Vec<Arc<Communicator>>,
}

struct DryRun {
    bytes: usize,
    state: Arc<Mutex<DryRunState>>,
    node_ends: NodeEnds,
}

thread_local! {
    /// The open GPUs, by ordinal. A job opens its devices on the thread that starts it.
    static OPENED: RefCell<BTreeMap<usize, Arc<Mutex<DryRunState>>>> = RefCell::default();
    static NODE_ENDS: RefCell<NodeEnds> = RefCell::default();
}

/// The GPUs that `devices` names, as cards of `BYTES` each.
pub fn gpus<const BYTES: usize>(devices: &str) -> Result<Gpus> {
    OPENED.take();
    NODE_ENDS.take();
    Ok(Gpus::parse(devices)?.with_driver(|ordinal| Ok(driver(ordinal, BYTES))))
}

/// The driver of the GPU with this `ordinal`, as a card of `bytes`.
pub fn driver(ordinal: usize, bytes: usize) -> Box<dyn Driver> {
    let bytes = arena_bytes(bytes);
    let state = Arc::new(Mutex::new(DryRunState {
        counts: Counts::default(),
        clock: Clock::default(),
        heap: Heap::new(ARENA_START, bytes),
        has_sampled: false,
        calls_after_graph: None,
        events: HashMap::new(),
        events_made: 0,
        communicators: Vec::new(),
    }));
    OPENED.with_borrow_mut(|opened| opened.insert(ordinal, Arc::clone(&state)));
    Box::new(Strict::new(DryRun { bytes, state, node_ends: NODE_ENDS.with_borrow(Arc::clone) }))
}

/// The counts of each GPU that this thread has opened, since it last asked. The GPUs must be idle.
pub fn take_counts() -> Vec<Counts> {
    let take = |state: &Arc<Mutex<DryRunState>>| {
        let DryRunState { counts, clock, calls_after_graph, .. } = &mut *state.lock().unwrap();
        *calls_after_graph = None;
        let Clock { host: seconds, nodes, .. } = std::mem::take(clock);
        let fresh = Counts { extent_bytes: counts.extent_bytes, ..Counts::default() };
        Counts { seconds, nodes, ..std::mem::replace(counts, fresh) }
    };
    NODE_ENDS.with_borrow(|ends| ends.lock().unwrap().clear());
    OPENED.with_borrow(|opened| opened.values().map(take).collect())
}

impl DryRunState {
    fn count_launch(&mut self) {
        self.counts.launches += usize::from(!self.clock.is_replaying);
    }

    fn calls(&self) -> usize {
        let Counts { launches, allocations, uploads, waits, .. } = self.counts;
        launches + allocations + uploads + waits
    }

    fn event(&mut self, end: f64, bytes: Vec<u8>) -> Event {
        self.events_made += 1;
        self.events.insert(Event(self.events_made), (end, bytes));
        Event(self.events_made)
    }

    /// Gives numbers that keep a step going: tokens that were certain, and ones for any statistic.
    /// Returns when the copy ends.
    fn download(&mut self, bytes: &mut [u8]) -> f64 {
        self.counts.downloaded_bytes += bytes.len();
        let has_sampled = std::mem::take(&mut self.has_sampled);
        let pass = self.counts.decode_passes as u64;
        // Anything else that is larger is a tensor on its way to be offloaded or saved.
        if has_sampled || bytes.len() <= 1 << 20 {
            for (index, word) in (0..).zip(bytes.as_chunks_mut().0) {
                let value = match (has_sampled, index % 3) {
                    (true, 0) => (1 + mix(pass, index) % TOKEN_MAX) as f32,
                    (true, 1) => 0.0,
                    _ => 1.0,
                };
                *word = value.to_ne_bytes();
            }
        }
        self.clock.copy("download", bytes.len())
    }
}

impl DryRun {
    fn state(&self) -> MutexGuard<'_, DryRunState> {
        self.state.lock().unwrap()
    }

    fn allocate_with(&self, take: impl FnOnce(&mut Heap) -> Option<Address>) -> Option<Address> {
        let DryRunState { counts, heap, .. } = &mut *self.state();
        let address = take(heap);
        counts.allocations += 1;
        counts.extent_bytes = counts.extent_bytes.max(self.bytes - heap.largest_free_bytes());
        address
    }

    /// Waits for the other ranks to learn when they are ready for `calls`. Returns when those end.
    fn time_calls(&self, number: usize, calls: &[NcclCall], is_overlapped: bool) -> Result<f64> {
        let communicator = Arc::clone(&self.state().communicators[number]);
        let ranks = communicator.size;
        let ready = self.state().clock.ready_for(number, is_overlapped);
        let start = communicator.latest(calls, ready)?;
        let bytes = |call: &NcclCall| match *call {
            NcclCall::ReduceScatter { count, .. } => 4 * ranks * count,
            NcclCall::AllGather { bytes, .. } => ranks * bytes,
            NcclCall::AllReduce { count, .. } | NcclCall::Reduce { count, .. } => 4 * count,
            NcclCall::Broadcast { bytes, .. } | NcclCall::Send { bytes, .. } => bytes,
            NcclCall::Receive { .. } => 0,
        };
        let DryRunState { counts, clock, .. } = &mut *self.state();
        counts.communicated_bytes += calls.iter().map(bytes).sum::<usize>();
        Ok(clock.communicate(number, ranks, calls, start, is_overlapped))
    }
}

impl StandIn for DryRun {
    fn captured(&self, kernels: usize, gemms: usize) {
        self.state().clock.capture(kernels, gemms);
    }

    fn replay(&self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = self.state();
        let is_back_to_back = state.calls_after_graph == Some(state.calls());
        state.counts.back_to_back_graphs += usize::from(is_back_to_back);
        state.counts.graph_launches += 1;
        state.count_launch();
        state.calls_after_graph = Some(state.calls());
        state.clock.launch_graph();
        state.clock.is_replaying = true;
        drop(state);
        let outcome = run();
        self.state().clock.is_replaying = false;
        outcome
    }
}

impl Driver for DryRun {
    fn describe(&self) -> String {
        "a dry run".into()
    }

    fn is_meta(&self) -> bool {
        true
    }

    fn memory_bytes(&self) -> usize {
        self.bytes
    }

    fn set_range(&self, name: Option<&str>) {
        let clock = &mut self.state().clock;
        let mut ends = self.node_ends.lock().unwrap();
        let now = clock.host;
        if let Some(ended) = clock.end_node() {
            let end = ends.entry(ended.into()).or_default();
            *end = end.max(now);
        }
        if let Some(name) = name {
            let others = ends.iter().filter(|(other, _)| *other != name);
            clock.start_node(name, others.map(|(_, end)| *end).fold(0.0, f64::max));
        }
    }

    fn synchronize(&self) -> Result<()> {
        let DryRunState { counts, clock, .. } = &mut *self.state();
        counts.waits += 1;
        clock.synchronize();
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        Ok(self.allocate_with(|heap| heap.allocate(bytes)))
    }

    fn allocate_persistent(&self, bytes: usize) -> Result<Option<Address>> {
        Ok(self.allocate_with(|heap| heap.allocate_persistent(bytes)))
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        self.state().heap.deallocate(address, bytes);
    }

    fn pinned(&self, len: usize) -> Result<HostValues> {
        self.state().counts.pinned_bytes += len * size_of::<f32>();
        // Nothing writes to it, so its pages take no memory.
        Ok(Box::new(vec![0.0; len]))
    }

    unsafe fn upload(&self, _: Address, bytes: &[u8]) -> Result<()> {
        let DryRunState { counts, clock, .. } = &mut *self.state();
        counts.uploads += 1;
        counts.uploaded_bytes += bytes.len();
        clock.copy("upload", bytes.len());
        Ok(())
    }

    unsafe fn download(&self, _: Address, bytes: &mut [u8]) -> Result<()> {
        self.state().download(bytes);
        self.synchronize()
    }

    unsafe fn start_download(&self, _: Address, bytes: usize) -> Result<Event> {
        let mut state = self.state();
        let mut target = vec![0; bytes];
        let end = state.download(&mut target);
        Ok(state.event(end, target))
    }

    fn finish_download(&self, event: Event, bytes: &mut [u8]) -> Result<()> {
        let mut state = self.state();
        let (end, target) = state.events.remove(&event).expect("a download is finished once");
        bytes.copy_from_slice(&target);
        state.clock.wait_until(end);
        Ok(())
    }

    unsafe fn clear(&self, _: Address, len: usize) -> Result<()> {
        let mut state = self.state();
        state.count_launch();
        state.clock.clear(len * size_of::<f32>());
        Ok(())
    }

    unsafe fn launch(&self, kernel: Kernel, grid: Grid, _: &[u64]) -> Result<()> {
        let name = kernel.name.to_str().expect("a kernel's name is an identifier");
        let cost = grid.cost.ok_or_else(|| {
            Error::run(format!("the kernel `{name}` declares no cost"))
                .hint("launch it with `grid.costing(..)`")
        })?;
        let mut state = self.state();
        let is_sampling = name.starts_with("sample_tokens");
        state.has_sampled |= is_sampling;
        state.counts.decode_passes += usize::from(is_sampling);
        state.counts.blocks += grid.blocks[0] as usize * grid.blocks[1] as usize;
        state.count_launch();
        state.clock.launch(name, grid, cost);
        Ok(())
    }

    unsafe fn gemm(&self, gemm: Gemm) -> Result<()> {
        let mut state = self.state();
        state.counts.flops += 2.0 * (gemm.m * gemm.n * gemm.k) as f64;
        state.count_launch();
        state.clock.gemm(gemm);
        Ok(())
    }

    fn unique_id(&self) -> Result<CommunicatorId> {
        Ok(nccl::unique_id())
    }

    fn join(&self, id: CommunicatorId, size: usize, rank: usize) -> Result<usize> {
        let communicator = Arc::new(Communicator::join(id, size, rank)?);
        let communicators = &mut self.state().communicators;
        communicators.push(communicator);
        Ok(communicators.len() - 1)
    }

    unsafe fn communicate(&self, communicator: usize, calls: &[NcclCall]) -> Result<()> {
        self.time_calls(communicator, calls, false).map(drop)
    }

    unsafe fn start_collectives(&self, communicator: usize, calls: &[NcclCall]) -> Result<Event> {
        let end = self.time_calls(communicator, calls, true)?;
        Ok(self.state().event(end, Vec::new()))
    }

    unsafe fn wait_for(&self, event: Event) -> Result<()> {
        let mut state = self.state();
        let (end, _) = state.events.remove(&event).expect("an event is waited for once");
        state.clock.stall_until(end);
        Ok(())
    }
}
