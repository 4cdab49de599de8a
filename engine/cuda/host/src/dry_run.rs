//! A GPU that computes nothing and holds no values. It allocates memory as the real driver does and
//! counts what it is asked, so whole steps run on it at real sizes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use rollgraph_cuda::{
    Address, CommunicatorId, Driver, Gemm, Gpus, Grid, Heap, HostValues, Kernel, NcclCall,
    arena_bytes,
};
use rollgraph_device::mix;
use rollgraph_error::Result;

const ARENA_START: Address = 1 << 40;
/// Sampled tokens lie from 1 to this, so that responses differ and none has the end token, 0.
const TOKEN_MAX: u64 = 1000;

/// What one GPU has been asked to do.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// The number of kernel launches and GEMMs.
    pub launches: usize,
    /// The number of thread blocks in all the kernel launches.
    pub blocks: usize,
    /// Floating-point operations in the GEMMs.
    pub flops: f64,
    /// The number of forward passes that sampled tokens.
    pub decode_passes: usize,
    /// Times that the host waited for the GPU, downloads included.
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

struct DryRunState {
    counts: Counts,
    heap: Heap,
    /// Whether the next download is of sampled tokens.
    has_sampled: bool,
}

struct DryRun {
    bytes: usize,
    state: Arc<Mutex<DryRunState>>,
}

thread_local! {
    /// The open GPUs, by ordinal. A job opens its devices on the thread that starts it.
    static OPENED: RefCell<BTreeMap<usize, Arc<Mutex<DryRunState>>>> = RefCell::default();
}

/// The GPUs that `devices` names, as cards of `BYTES` each.
pub fn gpus<const BYTES: usize>(devices: &str) -> Result<Gpus> {
    OPENED.take();
    Ok(Gpus::parse(devices)?.with_driver(|ordinal| {
        let bytes = arena_bytes(BYTES);
        let heap = Heap::new(ARENA_START, bytes);
        let state = DryRunState { counts: Counts::default(), heap, has_sampled: false };
        let state = Arc::new(Mutex::new(state));
        OPENED.with_borrow_mut(|opened| opened.insert(ordinal, Arc::clone(&state)));
        Ok(Box::new(DryRun { bytes, state }))
    }))
}

/// The counts of each GPU that this thread has opened, since it last asked.
pub fn take_counts() -> Vec<Counts> {
    let take = |state: &Arc<Mutex<DryRunState>>| {
        let counts = &mut state.lock().unwrap().counts;
        let extent_bytes = counts.extent_bytes;
        std::mem::replace(counts, Counts { extent_bytes, ..Counts::default() })
    };
    OPENED.with_borrow(|opened| opened.values().map(take).collect())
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

    fn synchronize(&self) -> Result<()> {
        self.state().counts.waits += 1;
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
        let counts = &mut self.state().counts;
        counts.uploads += 1;
        counts.uploaded_bytes += bytes.len();
        Ok(())
    }

    /// Gives numbers that keep a step going: tokens that were certain, and ones for any statistic.
    unsafe fn download(&self, _: Address, bytes: &mut [u8]) -> Result<()> {
        let DryRunState { counts, has_sampled, .. } = &mut *self.state();
        counts.waits += 1;
        counts.downloaded_bytes += bytes.len();
        let has_sampled = std::mem::take(has_sampled);
        let pass = counts.decode_passes as u64;
        // Anything larger is a tensor on its way to be offloaded or saved.
        if bytes.len() > 1 << 20 {
            return Ok(());
        }
        for (index, word) in (0..).zip(bytes.as_chunks_mut().0) {
            let value = match (has_sampled, index % 3) {
                (true, 0) => (1 + mix(pass, index) % TOKEN_MAX) as f32,
                (true, 1) => 0.0,
                _ => 1.0,
            };
            *word = value.to_ne_bytes();
        }
        Ok(())
    }

    unsafe fn clear(&self, _: Address, _: usize) -> Result<()> {
        self.state().counts.launches += 1;
        Ok(())
    }

    unsafe fn launch(&self, kernel: Kernel, grid: Grid, _: &[u64]) -> Result<()> {
        let DryRunState { counts, has_sampled, .. } = &mut *self.state();
        *has_sampled = kernel.name == c"sample_tokens";
        counts.decode_passes += usize::from(*has_sampled);
        counts.launches += 1;
        counts.blocks += grid.blocks[0] as usize * grid.blocks[1] as usize;
        Ok(())
    }

    unsafe fn gemm(&self, Gemm { m, n, k, .. }: Gemm) -> Result<()> {
        let counts = &mut self.state().counts;
        counts.launches += 1;
        counts.flops += 2.0 * (m * n * k) as f64;
        Ok(())
    }

    fn unique_id(&self) -> Result<CommunicatorId> {
        Ok([0; 128])
    }

    /// A communicator's number is its size.
    fn join(&self, _: CommunicatorId, size: usize, _: usize) -> Result<usize> {
        Ok(size)
    }

    unsafe fn communicate(&self, ranks: usize, calls: &[NcclCall]) -> Result<()> {
        let values = |call: &NcclCall| match *call {
            NcclCall::ReduceScatter { count, .. } | NcclCall::AllGather { count, .. } => {
                ranks * count
            }
            NcclCall::AllReduce { count, .. }
            | NcclCall::Reduce { count, .. }
            | NcclCall::Broadcast { count, .. }
            | NcclCall::Send { count, .. } => count,
            NcclCall::Receive { .. } => 0,
        };
        let values: usize = calls.iter().map(values).sum();
        self.state().counts.communicated_bytes += values * size_of::<f32>();
        Ok(())
    }
}
