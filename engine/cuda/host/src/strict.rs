//! CUDA's rules for graphs and for a second stream, around a stand-in that runs its work at once.
//!
//! While a stream is captured, nothing runs, and nothing may wait for it or copy from the host. A
//! graph keeps the addresses and arguments that it was captured with. A block that the second stream
//! uses is not the compute stream's, to use or to free, until that has waited for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use rollgraph_cuda::{
    Aborted, Address, CommunicatorId, Cost, Driver, Event, Gemm, GraphId, Graphs, Grid, HostValues,
    Kernel, NcclCall,
};
use rollgraph_error::{Error, Result};

/// A driver that has no graphs of its own. It is given each node of a graph as it is replayed.
pub(crate) trait StandIn: Driver {
    /// Says that a graph of `kernels` and `gemms` has been captured.
    fn captured(&self, _kernels: usize, _gemms: usize) {}

    /// Launches a graph, whose nodes `run` queues.
    fn replay(&self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        run()
    }
}

pub(crate) struct Strict<D> {
    inner: D,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    blocks: BTreeMap<Address, Block>,
    capture: Option<Vec<Work>>,
    /// Each graph's work, or `None` once it is destroyed or some of its memory is freed.
    graphs: Vec<Option<Arc<[Work]>>>,
    /// The number of each group of collectives that has not been waited for. They count from 1.
    overlapped: HashMap<Event, usize>,
    started: usize,
    waited: usize,
    /// A broken rule that its own call could not report.
    fault: Option<&'static str>,
}

struct Block {
    bytes: usize,
    /// The number of the last group of collectives that used it on the second stream.
    collective: usize,
    graphs: Vec<usize>,
}

/// A node of a graph.
enum Work {
    Clear(Address, usize),
    Launch(Kernel, Grid, Vec<u64>),
    Gemm(Gemm),
    Communicate(usize, Vec<NcclCall>),
}

impl Work {
    /// Every address that it is given, and for a kernel its other arguments too.
    fn addresses(&self) -> Vec<Address> {
        match self {
            Self::Clear(address, _) => vec![*address],
            Self::Launch(_, _, arguments) => arguments.clone(),
            Self::Gemm(gemm) => vec![gemm.a.address, gemm.b.address, gemm.c],
            Self::Communicate(_, calls) => calls.iter().map(address_of).collect(),
        }
    }
}

/// An address in the one buffer that `call` works on.
fn address_of(call: &NcclCall) -> Address {
    match *call {
        NcclCall::ReduceScatter { whole, .. } | NcclCall::AllGather { whole, .. } => whole,
        NcclCall::AllReduce { values, .. }
        | NcclCall::Reduce { values, .. }
        | NcclCall::Broadcast { values, .. }
        | NcclCall::Send { values, .. }
        | NcclCall::Receive { values, .. } => values,
    }
}

impl State {
    fn block_at(&mut self, address: Address) -> Option<&mut Block> {
        let (start, block) = self.blocks.range_mut(..=address).next_back()?;
        (address < start + block.bytes as Address).then_some(block)
    }

    /// Fails if the compute stream may not use one of `addresses` now.
    fn check_use(&mut self, addresses: impl FnOnce() -> Vec<Address>) -> Result<()> {
        let Self { started, waited, .. } = *self;
        let is_lent = |address| self.block_at(address).is_some_and(|own| own.collective > waited);
        if waited < started && addresses().into_iter().any(is_lent) {
            return Err(Error::run("a buffer is used while the second stream has it"));
        }
        Ok(())
    }
}

impl<D: StandIn> Strict<D> {
    pub(crate) fn new(inner: D) -> Self {
        Self { inner, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The state, for a call that a capture does not allow, which is `what`.
    fn outside_capture(&self, what: &str) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        match (state.fault, &state.capture) {
            (Some(fault), _) => Err(Error::run(fault)),
            (_, Some(_)) => Err(Error::run(format!("{what} while a CUDA graph is captured"))),
            _ => Ok(state),
        }
    }

    fn note(&self, address: Option<Address>, bytes: usize) -> Option<Address> {
        self.state().blocks.insert(address?, Block { bytes, collective: 0, graphs: Vec::new() });
        address
    }

    /// # Safety
    /// As for the driver's method that `work` stands for.
    unsafe fn queue(&self, work: Work) -> Result<()> {
        let mut state = self.state();
        state.check_use(|| work.addresses())?;
        if state.capture.is_none() {
            drop(state);
            // SAFETY: the caller vouches for it.
            return unsafe { self.run(&work, &mut std::iter::empty()) };
        }
        let graph = state.graphs.len() - 1;
        for address in work.addresses() {
            if let Some(block) = state.block_at(address).filter(|own| !own.graphs.contains(&graph))
            {
                block.graphs.push(graph);
            }
        }
        state.capture.as_mut().expect("a capture is in progress").push(work);
        Ok(())
    }

    /// Runs `work`. A kernel that has no cost takes the next of `costs`.
    ///
    /// # Safety
    /// As for the driver's method that `work` stands for.
    unsafe fn run(&self, work: &Work, costs: &mut dyn Iterator<Item = Cost>) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe {
            match work {
                Work::Clear(address, len) => self.inner.clear(*address, *len),
                Work::Launch(kernel, grid, arguments) => {
                    let grid = Grid { cost: grid.cost.or_else(|| costs.next()), ..*grid };
                    self.inner.launch(*kernel, grid, arguments)
                }
                Work::Gemm(gemm) => self.inner.gemm(*gemm),
                Work::Communicate(number, calls) => self.inner.communicate(*number, calls),
            }
        }
    }
}

impl<D: StandIn> Driver for Strict<D> {
    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn memory_bytes(&self) -> usize {
        self.inner.memory_bytes()
    }

    fn is_meta(&self) -> bool {
        self.inner.is_meta()
    }

    fn set_range(&self, name: Option<&str>) {
        self.inner.set_range(name);
    }

    fn synchronize(&self) -> Result<()> {
        drop(self.outside_capture("the host waits")?);
        self.inner.synchronize()
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        Ok(self.note(self.inner.allocate(bytes)?, bytes))
    }

    fn allocate_persistent(&self, bytes: usize) -> Result<Option<Address>> {
        Ok(self.note(self.inner.allocate_persistent(bytes)?, bytes))
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        let mut state = self.state();
        let block = state.blocks.remove(&address).expect("the block is live");
        if block.collective > state.waited {
            state.fault = Some("a buffer is freed while the second stream has it");
        }
        let captured = state.capture.is_some().then(|| state.graphs.len() - 1);
        if captured.is_some_and(|graph| block.graphs.contains(&graph)) {
            state.fault = Some("a buffer is freed while a CUDA graph that uses it is captured");
        }
        block.graphs.iter().for_each(|graph| state.graphs[*graph] = None);
        // SAFETY: the caller vouches for it.
        unsafe { self.inner.free(address, bytes) };
    }

    fn pinned(&self, len: usize) -> Result<HostValues> {
        drop(self.outside_capture("host memory is pinned")?);
        self.inner.pinned(len)
    }

    unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.outside_capture("the host uploads")?.check_use(|| vec![to])?;
        // SAFETY: the caller vouches for it.
        unsafe { self.inner.upload(to, bytes) }
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.outside_capture("the host downloads")?.check_use(|| vec![from])?;
        // SAFETY: the caller vouches for it.
        unsafe { self.inner.download(from, bytes) }
    }

    unsafe fn start_download(&self, from: Address, bytes: usize) -> Result<Event> {
        self.outside_capture("the host downloads")?.check_use(|| vec![from])?;
        // SAFETY: the caller vouches for it.
        unsafe { self.inner.start_download(from, bytes) }
    }

    fn finish_download(&self, event: Event, bytes: &mut [u8]) -> Result<()> {
        drop(self.outside_capture("the host waits")?);
        self.inner.finish_download(event, bytes)
    }

    unsafe fn clear(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.queue(Work::Clear(address, len)) }
    }

    unsafe fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.queue(Work::Launch(kernel, grid, arguments.to_vec())) }
    }

    unsafe fn gemm(&self, gemm: Gemm) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.queue(Work::Gemm(gemm)) }
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    fn unique_id(&self) -> Result<CommunicatorId> {
        self.inner.unique_id()
    }

    fn abort_when(&self, aborted: Aborted) {
        self.inner.abort_when(aborted);
    }

    fn join(&self, id: CommunicatorId, size: usize, rank: usize) -> Result<usize> {
        drop(self.outside_capture("a communicator is made")?);
        self.inner.join(id, size, rank)
    }

    unsafe fn communicate(&self, communicator: usize, calls: &[NcclCall]) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.queue(Work::Communicate(communicator, calls.to_vec())) }
    }

    unsafe fn start_collectives(&self, communicator: usize, calls: &[NcclCall]) -> Result<Event> {
        drop(self.outside_capture("the second stream is used")?);
        // SAFETY: the caller vouches for it.
        let event = unsafe { self.inner.start_collectives(communicator, calls) }?;
        let mut state = self.state();
        state.started += 1;
        let number = state.started;
        state.overlapped.insert(event, number);
        for call in calls {
            let outside = || Error::run("a collective's values are not on this GPU");
            state.block_at(address_of(call)).ok_or_else(outside)?.collective = number;
        }
        Ok(event)
    }

    unsafe fn wait_for(&self, event: Event) -> Result<()> {
        let mut state = self.outside_capture("the second stream is waited for")?;
        let number = state.overlapped.remove(&event).expect("an event is waited for once");
        state.waited = state.waited.max(number);
        // SAFETY: the caller vouches for it.
        unsafe { self.inner.wait_for(event) }
    }
}

impl<D: StandIn> Graphs for Strict<D> {
    fn begin_capture(&self) -> Result<()> {
        let mut state = self.outside_capture("a second capture begins")?;
        state.capture = Some(Vec::new());
        state.graphs.push(None);
        Ok(())
    }

    fn end_capture(&self) -> Result<GraphId> {
        let mut state = self.state();
        let work = state.capture.take().ok_or_else(|| Error::run("no graph is being captured"))?;
        let gemms = work.iter().filter(|work| matches!(work, Work::Gemm(_))).count();
        self.inner.captured(work.len() - gemms, gemms);
        let graph = state.graphs.len() - 1;
        state.graphs[graph] = Some(work.into());
        Ok(GraphId(graph))
    }

    unsafe fn launch_graph(&self, graph: GraphId, costs: &[Cost]) -> Result<()> {
        let mut state = self.outside_capture("a graph is launched")?;
        let freed = || Error::run("a CUDA graph is launched after its memory was freed");
        let work = state.graphs[graph.0].clone().ok_or_else(freed)?;
        state.check_use(|| work.iter().flat_map(Work::addresses).collect())?;
        drop(state);
        let mut costs = costs.iter().copied();
        // SAFETY: every block that the work was given is still there.
        let run = || work.iter().try_for_each(|work| unsafe { self.run(work, &mut costs) });
        self.inner.replay(run)
    }

    unsafe fn destroy_graph(&self, graph: GraphId) {
        self.state().graphs[graph.0] = None;
    }
}
