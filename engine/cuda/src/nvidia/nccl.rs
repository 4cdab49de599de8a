//! NCCL's communicators and calls. Communicators are non-blocking, as NCCL demands of a program that
//! aborts them: no call waits for another rank, and the caller polls instead.

use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys as nccl;
use rollgraph_error::{Error, Result};

use super::apis::{NCCL, text};
use super::ffi::status;
use crate::{Address, CommunicatorId, NcclCall};

const IN_PROGRESS: u32 = nccl::ncclResult_t::ncclInProgress as u32;
const INVALID_USAGE: u32 = nccl::ncclResult_t::ncclInvalidUsage as u32;

/// `ncclConfig_t` as NCCL 2.18 has it. Later releases read its size, and default the fields that it lacks.
#[repr(C)]
struct NcclConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    /// Only padding in 2.18, but within the size that later releases copy.
    traffic_class: c_int,
}

impl NcclConfig {
    const UNSET: c_int = c_int::MIN;
    const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21_800,
        blocking: 0,
        cga_cluster_size: Self::UNSET,
        min_ctas: Self::UNSET,
        max_ctas: Self::UNSET,
        net_name: null(),
        split_share: Self::UNSET,
        traffic_class: Self::UNSET,
    };
}

pub(super) struct Communicator(nccl::ncclComm_t);

// SAFETY: any thread may use a communicator, as long as no two do at once.
unsafe impl Send for Communicator {}

/// Whether what `function` began is done, or else still in progress.
fn is_done(function: &str, status: Result<u32>) -> Result<bool> {
    let status = status?;
    if status == IN_PROGRESS {
        return Ok(false);
    }
    NCCL.check(function, status).map(|()| true).map_err(|error| {
        let hint = match status {
            INVALID_USAGE => "no two ranks may share a GPU: under a launcher, use `--devices cuda`",
            _ => "if NCCL is out of memory, lower `--memory`; otherwise check the links between the GPUs",
        };
        let detail = last_error().filter(|detail| !detail.is_empty());
        let detail = detail.map_or(String::new(), |detail| format!(": {}", detail.trim()));
        Error::run(format!("{error}{detail}")).hint(format!("{hint}; NCCL_DEBUG=INFO says more"))
    })
}

fn last_error() -> Option<String> {
    type LastError = unsafe extern "C" fn(nccl::ncclComm_t) -> *const c_char;
    let address = NCCL.library().ok()?.address("ncclGetLastError").ok()?;
    // SAFETY: that is the function's type in C. It gives a string of its own, and needs no communicator.
    unsafe { text(transmute::<usize, LastError>(address)(null_mut())) }
}

pub(super) fn unique_id() -> Result<CommunicatorId> {
    let mut id = nccl::ncclUniqueId { internal: [0; _] };
    // SAFETY: the call writes the id.
    is_done("ncclGetUniqueId", unsafe { status!(NCCL, nccl::ncclGetUniqueId(&mut id)) })?;
    Ok(bytemuck::cast(id.internal))
}

/// Makes the NCCL calls of `body` as one group.
fn grouped(body: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: neither takes an argument, and the group is always closed.
    unsafe {
        is_done("ncclGroupStart", status!(NCCL, nccl::ncclGroupStart()))?;
        let made = body();
        made.and(is_done("ncclGroupEnd", status!(NCCL, nccl::ncclGroupEnd())).map(drop))
    }
}

impl Communicator {
    /// Starts to join, for the GPU whose context is current. The communicator has joined once it is
    /// ready.
    pub(super) fn join(id: CommunicatorId, size: usize, rank: usize) -> Result<Self> {
        let id = nccl::ncclUniqueId { internal: bytemuck::cast(id) };
        let [size, rank] = [size, rank].map(|count| count as c_int);
        let mut config = NcclConfig::NON_BLOCKING;
        let config = (&raw mut config).cast();
        let mut handle = null_mut();
        // SAFETY: the call writes the handle, and copies as much of the config as its first field
        // says.
        let status = unsafe {
            status!(NCCL, nccl::ncclCommInitRankConfig(&mut handle, size, id, rank, config))
        };
        is_done("ncclCommInitRankConfig", status).map(|_| Self(handle))
    }

    /// Whether the communicator's last calls are in the stream, so that more may follow. Any
    /// failure that NCCL has met in the background is an error.
    pub(super) fn is_ready(&self) -> Result<bool> {
        let mut state = 0u32;
        let pointer = (&raw mut state).cast();
        // SAFETY: the communicator is live, and the call writes one status.
        let status = unsafe { status!(NCCL, nccl::ncclCommGetAsyncError(self.0, pointer)) };
        is_done("ncclCommGetAsyncError", status)?;
        is_done("NCCL", Ok(state))
    }

    /// Starts to queue `calls`. Nothing else may be queued on the stream until the communicator is
    /// ready again.
    ///
    /// # Safety
    /// The calls' values and the stream must be those of the communicator's GPU.
    pub(super) unsafe fn queue(&self, calls: &[NcclCall], stream: CUstream) -> Result<()> {
        // SAFETY: the caller vouches for it.
        grouped(|| calls.iter().try_for_each(|call| unsafe { self.queue_one(*call, stream) }))
    }

    /// # Safety
    /// The call's values and the stream must be those of the communicator's GPU.
    unsafe fn queue_one(&self, call: NcclCall, stream: CUstream) -> Result<()> {
        use nccl::ncclDataType_t::{ncclFloat32 as F32, ncclUint8 as BYTE};
        use nccl::ncclRedOp_t::ncclSum as SUM;
        let at = |address: Address| address as *mut c_void;
        let stream = stream.cast();
        let comm = self.0;
        // SAFETY: the caller vouches for the values.
        let status = unsafe {
            match call {
                NcclCall::AllReduce { values, count } => status!(
                    NCCL,
                    nccl::ncclAllReduce(at(values), at(values), count, F32, SUM, comm, stream)
                ),
                NcclCall::Reduce { values, count, root } => status!(
                    NCCL,
                    nccl::ncclReduce(
                        at(values),
                        at(values),
                        count,
                        F32,
                        SUM,
                        root as c_int,
                        comm,
                        stream
                    )
                ),
                NcclCall::Broadcast { values, bytes, root } => status!(
                    NCCL,
                    nccl::ncclBroadcast(
                        at(values),
                        at(values),
                        bytes,
                        BYTE,
                        root as c_int,
                        comm,
                        stream
                    )
                ),
                NcclCall::ReduceScatter { whole, part, count } => status!(
                    NCCL,
                    nccl::ncclReduceScatter(at(whole), at(part), count, F32, SUM, comm, stream)
                ),
                NcclCall::AllGather { whole, part, bytes } => {
                    status!(
                        NCCL,
                        nccl::ncclAllGather(at(part), at(whole), bytes, BYTE, comm, stream)
                    )
                }
                NcclCall::Send { values, bytes, to } => {
                    status!(
                        NCCL,
                        nccl::ncclSend(at(values), bytes, BYTE, to as c_int, comm, stream)
                    )
                }
                NcclCall::Receive { values, bytes, from } => {
                    status!(
                        NCCL,
                        nccl::ncclRecv(at(values), bytes, BYTE, from as c_int, comm, stream)
                    )
                }
            }
        };
        is_done("an NCCL call", status).map(drop)
    }

    /// Ends the kernels of all of a GPU's communicators and frees them, with no wait for other ranks.
    pub(super) fn abort_all(communicators: Vec<Self>) {
        if communicators.is_empty() {
            return;
        }
        // As one group, since freeing one may wait for a kernel that only aborting another ends.
        let _ = grouped(|| {
            for communicator in communicators {
                // SAFETY: the communicator is live, and nothing uses it again.
                let _ = unsafe { status!(NCCL, nccl::ncclCommAbort(communicator.0)) };
            }
            Ok(())
        });
    }
}
