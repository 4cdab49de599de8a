//! Estimates when the host and a GPU's two streams would finish their work, on an H100.
//!
//! The host queues work and goes on, and a stream starts each piece once it is queued and the one
//! before has ended. Of the host's time, only its calls to CUDA are counted.

use std::collections::{BTreeMap, HashMap};

use rollgraph_cuda::{Cost, Gemm, Grid, Math, NcclCall};
use rollgraph_device::{DType, Precision};

/// The bytes a second that our kernels move.
const KERNEL_BYTES_RATE: f64 = 2.4e12;
/// The bytes a second that cuBLAS moves, which is all that an H100 has been measured to.
const GEMM_BYTES_RATE: f64 = 3.0e12;
/// The bytes a second that one thread block moves.
const BLOCK_BYTES_RATE: f64 = 64e9;
/// cuBLAS's FLOP/s in bf16.
const GEMM_FLOPS_RATE: f64 = 650e12;
const MULTIPROCESSORS: f64 = 132.0;
/// The bytes a second that NCCL sends from each GPU.
const LINK_BYTES_RATE: f64 = 350e9;
const HOST_LINK_BYTES_RATE: f64 = 25e9;

/// What each kernel, GEMM and copy takes on the GPU besides its work.
const KERNEL_SECONDS: f64 = 2e-6;
/// What each group of NCCL calls takes on the GPU besides its work.
const COLLECTIVE_SECONDS: f64 = 20e-6;
/// What the host takes for a launch, a copy, an event or a wait.
const HOST_CALL_SECONDS: f64 = 3.5e-6;
const HOST_GEMM_SECONDS: f64 = 8e-6;
const HOST_NCCL_SECONDS: f64 = 50e-6;
const HOST_GRAPH_SECONDS: f64 = 10e-6;
/// What the host takes for each node, to make a captured graph executable.
const HOST_INSTANTIATE_SECONDS: f64 = 10e-6;

/// The FLOP/s of our kernels.
fn flops_rate(math: Math) -> f64 {
    match math {
        Math::Bf16 => 350e12,
        Math::Tf32 => 45e12,
        Math::F32 => 50e12,
    }
}

/// The estimates for one node of a graph, or for the weight syncs, on one GPU.
#[derive(Clone, Debug, Default)]
pub struct NodeTimes {
    /// The node's name.
    pub name: String,
    /// The seconds from its start to its end.
    pub seconds: f64,
    /// The seconds in which the compute stream ran a collective or waited for one, which includes
    /// waiting for slower ranks.
    pub exposed_seconds: f64,
    /// The seconds of collectives on the second stream.
    pub second_stream_seconds: f64,
    /// The compute stream's other work, by the kernel's name.
    pub kernels: BTreeMap<&'static str, KernelTimes>,
}

/// The sums over all the launches of one kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct KernelTimes {
    /// The number of launches.
    pub launches: usize,
    /// The seconds that they take.
    pub seconds: f64,
    /// The bytes that they read and write.
    pub bytes: f64,
    /// Their floating-point operations.
    pub flops: f64,
    /// The largest block's work over the mean block's, in the launch where that is highest.
    pub largest_block: f64,
}

/// Times are in seconds from the start of the count.
#[derive(Default)]
pub(super) struct Clock {
    pub(super) host: f64,
    compute: f64,
    second: f64,
    /// When each communicator's last calls end. NCCL runs them in order, whatever their streams.
    communicators: HashMap<usize, f64>,
    /// Whether the work that is being queued is a graph's, and so takes none of the host's time.
    pub(super) is_replaying: bool,
    pub(super) nodes: Vec<NodeTimes>,
    /// The index of the node that is running, and when it started.
    running: Option<(usize, f64)>,
}

fn gemm_cost(gemm: Gemm) -> Cost {
    let Gemm { m, n, k, precision, c_dtype, add, .. } = gemm;
    let operands = DType::from(precision).bytes(m * k + k * n);
    let result = c_dtype.bytes(m * n) * (1 + usize::from(add));
    let math = if precision == Precision::Bf16 { Math::Bf16 } else { Math::F32 };
    Cost::bytes(operands + result).flops(2 * m * n * k, math)
}

/// The bytes that `calls` make each of `ranks` send, or receive if that is more, in a ring.
fn link_bytes(calls: &[NcclCall], ranks: usize) -> usize {
    let [mut both_ways, mut sent, mut received] = [0; 3];
    for call in calls {
        match *call {
            NcclCall::AllReduce { count, .. } => both_ways += 2 * 4 * count * (ranks - 1) / ranks,
            NcclCall::Reduce { count, .. } => both_ways += 4 * count,
            NcclCall::ReduceScatter { count, .. } => both_ways += 4 * count * (ranks - 1),
            NcclCall::Broadcast { bytes, .. } => both_ways += bytes,
            NcclCall::AllGather { bytes, .. } => both_ways += bytes * (ranks - 1),
            NcclCall::Send { bytes, .. } => sent += bytes,
            NcclCall::Receive { bytes, .. } => received += bytes,
        }
    }
    both_ways + sent.max(received)
}

impl Clock {
    /// Starts the node `name`, at the time `earliest` or later.
    pub(super) fn start_node(&mut self, name: &str, earliest: f64) {
        self.host = self.host.max(earliest);
        self.running = Some((self.index_of(name), self.host));
    }

    /// Ends the node that is running, and returns its name.
    pub(super) fn end_node(&mut self) -> Option<&str> {
        let (index, started) = self.running.take()?;
        self.nodes[index].seconds += self.host - started;
        Some(&self.nodes[index].name)
    }

    fn index_of(&mut self, name: &str) -> usize {
        self.nodes.iter().position(|node| node.name == name).unwrap_or_else(|| {
            self.nodes.push(NodeTimes { name: name.into(), ..NodeTimes::default() });
            self.nodes.len() - 1
        })
    }

    fn node(&mut self) -> &mut NodeTimes {
        let index = match self.running {
            Some((index, _)) => index,
            None => self.index_of("between nodes"),
        };
        &mut self.nodes[index]
    }

    fn call(&mut self, seconds: f64) {
        if !self.is_replaying {
            self.host += seconds;
        }
    }

    /// Queues work that takes `seconds` on the compute stream, and returns when it ends.
    fn run(&mut self, name: &'static str, cost: Cost, seconds: f64) -> f64 {
        let seconds = KERNEL_SECONDS + seconds;
        self.compute = self.compute.max(self.host) + seconds;
        let times = self.node().kernels.entry(name).or_default();
        times.launches += 1;
        times.seconds += seconds;
        times.bytes += cost.bytes as f64;
        times.flops += cost.flops as f64;
        times.largest_block = times.largest_block.max(cost.largest_block);
        self.compute
    }

    /// A kernel takes as long as its bytes, its arithmetic or its largest block alone.
    pub(super) fn launch(&mut self, name: &'static str, grid: Grid, cost: Cost) {
        let blocks = f64::from(grid.blocks[0]) * f64::from(grid.blocks[1]) * cost.busy_share;
        let largest_share = cost.largest_block / blocks;
        let bytes = cost.bytes as f64;
        let moving = (bytes / KERNEL_BYTES_RATE).max(bytes * largest_share / BLOCK_BYTES_RATE);
        let slowdown = (largest_share * MULTIPROCESSORS).max(1.0);
        let computing = cost.flops as f64 / flops_rate(cost.math) * slowdown;
        self.call(HOST_CALL_SECONDS);
        self.run(name, cost, moving.max(computing));
    }

    pub(super) fn gemm(&mut self, gemm: Gemm) {
        let cost = gemm_cost(gemm);
        let rate = if cost.math == Math::Bf16 { GEMM_FLOPS_RATE } else { flops_rate(cost.math) };
        self.call(HOST_GEMM_SECONDS);
        self.run(
            "cuBLAS",
            cost,
            (cost.bytes as f64 / GEMM_BYTES_RATE).max(cost.flops as f64 / rate),
        );
    }

    pub(super) fn clear(&mut self, bytes: usize) {
        self.call(HOST_CALL_SECONDS);
        self.run("memset", Cost::bytes(bytes), bytes as f64 / KERNEL_BYTES_RATE);
    }

    /// Queues a copy between the host and the GPU, and returns when it ends.
    pub(super) fn copy(&mut self, name: &'static str, bytes: usize) -> f64 {
        self.call(HOST_CALL_SECONDS);
        self.run(name, Cost::bytes(bytes), bytes as f64 / HOST_LINK_BYTES_RATE)
    }

    /// The host waits until `time`.
    pub(super) fn wait_until(&mut self, time: f64) {
        self.host = self.host.max(time) + HOST_CALL_SECONDS;
    }

    pub(super) fn synchronize(&mut self) {
        self.wait_until(self.compute);
    }

    pub(super) fn capture(&mut self, kernels: usize, gemms: usize) {
        self.host += kernels as f64 * (HOST_CALL_SECONDS + HOST_INSTANTIATE_SECONDS)
            + gemms as f64 * (HOST_GEMM_SECONDS + HOST_INSTANTIATE_SECONDS);
    }

    pub(super) fn launch_graph(&mut self) {
        self.call(HOST_GRAPH_SECONDS);
    }

    /// Queues NCCL calls, and returns when this rank is ready for them.
    pub(super) fn ready_for(&mut self, communicator: usize, is_overlapped: bool) -> f64 {
        self.call(HOST_NCCL_SECONDS);
        let earlier = self.communicators.get(&communicator).copied().unwrap_or_default();
        let stream = if is_overlapped { self.second.max(self.compute) } else { self.compute };
        self.host.max(stream).max(earlier)
    }

    /// Runs `calls` among `ranks`, who are all ready at the time `start`. Returns when they end.
    pub(super) fn communicate(
        &mut self,
        communicator: usize,
        ranks: usize,
        calls: &[NcclCall],
        start: f64,
        is_overlapped: bool,
    ) -> f64 {
        let seconds = COLLECTIVE_SECONDS + link_bytes(calls, ranks) as f64 / LINK_BYTES_RATE;
        let end = start + seconds;
        self.communicators.insert(communicator, end);
        if is_overlapped {
            self.second = end;
            self.node().second_stream_seconds += seconds;
        } else {
            self.stall_until(end);
        }
        end
    }

    /// The compute stream waits for a collective that ends at `time`.
    pub(super) fn stall_until(&mut self, time: f64) {
        let stall = time - self.compute.max(self.host);
        if stall > 0.0 {
            self.node().exposed_seconds += stall;
            self.compute = time;
        }
    }
}
