//! A stand-in for a GPU, on which tests run the whole CUDA back end. The kernels' own source runs
//! through `shim.c`. cuBLAS and NCCL are replaced by plain code that is as strict as their manuals.

#![allow(unsafe_code)]

mod blas;
mod broken;
pub mod dry_run;
mod memory;
mod nccl;
mod strict;

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rollgraph_cuda::{
    Address, CommunicatorId, Driver, Event, Gemm, Gpus, Grid, HostValues, Kernel, Module, NcclCall,
};
use rollgraph_error::{Error, Result};

pub use crate::broken::{Fault, with_batch_dependent_gemms, with_broken_kernel};
use crate::memory::GuardedMemory;
use crate::nccl::Communicator;
use crate::strict::{StandIn, Strict};

/// Stand-ins for the GPUs that `devices` names, such as `cuda:0-3`.
pub fn gpus(devices: &str) -> Result<Gpus> {
    gpus_with::<{ usize::MAX }>(devices)
}

/// Stand-ins for the GPUs that `devices` names, with only `BYTES` of memory each.
pub fn gpus_with<const BYTES: usize>(devices: &str) -> Result<Gpus> {
    Ok(Gpus::parse(devices)?.with_driver(|_| Ok(driver(BYTES))))
}

/// The driver of one stand-in with `bytes` of memory.
pub fn driver(bytes: usize) -> Box<dyn Driver> {
    let (communicators, events, downloads) = Default::default();
    let memory = GuardedMemory::new(bytes);
    Box::new(Strict::new(HostDriver {
        bytes,
        memory,
        communicators,
        events,
        downloads,
        gemms_vary: broken::GEMMS_VARY.get(),
        broken: broken::current(),
    }))
}

struct HostDriver {
    gemms_vary: bool,
    broken: Option<broken::BrokenKernel>,
    bytes: usize,
    memory: GuardedMemory,
    communicators: Mutex<Vec<Arc<Communicator>>>,
    /// The number of events so far.
    events: AtomicUsize,
    /// The bytes of each download that has not been waited for.
    downloads: Mutex<HashMap<Event, Vec<u8>>>,
}

impl StandIn for HostDriver {}

unsafe extern "C" {
    fn shim_launch(
        name: *const c_char,
        head_dim: c_int,
        exact: c_int,
        blocks_x: u32,
        blocks_y: u32,
        threads: u32,
        shared_bytes: u32,
        words: *const u64,
        bytes: usize,
    ) -> *const c_char;
    safe fn shim_release();
    safe fn shim_take_bank_conflicts() -> u64;
}

/// The extra passes over shared memory that bank conflicts have cost the `ldmatrix` instructions of the
/// kernels that this thread has launched, since it last asked.
pub fn take_bank_conflicts() -> u64 {
    shim_take_bank_conflicts()
}

struct Coroutines;

impl Drop for Coroutines {
    fn drop(&mut self) {
        shim_release();
    }
}

thread_local!(static COROUTINES: Coroutines = const { Coroutines });

impl Driver for HostDriver {
    fn describe(&self) -> String {
        "a stand-in on the host".into()
    }

    fn memory_bytes(&self) -> usize {
        self.bytes
    }

    fn synchronize(&self) -> Result<()> {
        self.memory.check_guards()
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        Ok(self.memory.allocate(bytes))
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        self.memory.free(address, bytes);
    }

    fn pinned(&self, len: usize) -> Result<HostValues> {
        Ok(Box::new(vec![f32::NAN; len]))
    }

    unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range was checked, and is not the caller's slice.
        unsafe { self.memory.at::<u8>(to, bytes.len())?.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as for `upload`.
        unsafe {
            self.memory.at::<u8>(from, bytes.len())?.copy_to(bytes.as_mut_ptr(), bytes.len())
        };
        Ok(())
    }

    unsafe fn start_download(&self, from: Address, bytes: usize) -> Result<Event> {
        let mut target = vec![0; bytes];
        // SAFETY: the caller vouches for it.
        unsafe { self.download(from, &mut target) }?;
        let event = Event(self.events.fetch_add(1, Relaxed));
        self.downloads.lock().unwrap().insert(event, target);
        Ok(event)
    }

    fn finish_download(&self, event: Event, bytes: &mut [u8]) -> Result<()> {
        let target = self.downloads.lock().unwrap().remove(&event);
        bytes.copy_from_slice(&target.expect("a download is finished once"));
        Ok(())
    }

    unsafe fn clear(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the range was checked.
        unsafe { self.memory.at::<f32>(address, len)?.write_bytes(0, len) };
        Ok(())
    }

    unsafe fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[u64]) -> Result<()> {
        let grid = self.broken.map_or(grid, |broken| broken.spoil(kernel, grid));
        let Grid { blocks: [x, y], threads, shared_bytes, .. } = grid;
        let name = kernel.name.as_ptr();
        let words = arguments.as_ptr();
        let bytes = size_of_val(arguments);
        let (dim, exact) = match kernel.module {
            Module::Attention { head_dim, exact } => (head_dim as c_int, exact.into()),
            Module::FlashAttention { head_dim } => (head_dim as c_int, 0),
            Module::General => (0, 0),
        };
        // SAFETY: the caller vouches for the arguments, and the shim answers with a literal or null.
        let fault = COROUTINES.with(|_| unsafe {
            let fault = shim_launch(name, dim, exact, x, y, threads, shared_bytes, words, bytes);
            (!fault.is_null()).then(|| CStr::from_ptr(fault).to_string_lossy())
        });
        fault.map_or(Ok(()), |fault| Err(Error::run(format!("{kernel:?}: {fault}"))))
    }

    unsafe fn gemm(&self, gemm: Gemm) -> Result<()> {
        blas::gemm(&self.memory, gemm, self.gemms_vary && gemm.n > 8)
    }

    fn unique_id(&self) -> Result<CommunicatorId> {
        Ok(nccl::unique_id())
    }

    fn join(&self, id: CommunicatorId, size: usize, rank: usize) -> Result<usize> {
        let communicator = Arc::new(Communicator::join(id, size, rank)?);
        let mut communicators = self.communicators.lock().unwrap();
        communicators.push(communicator);
        Ok(communicators.len() - 1)
    }

    unsafe fn communicate(&self, communicator: usize, calls: &[NcclCall]) -> Result<()> {
        let communicator = Arc::clone(&self.communicators.lock().unwrap()[communicator]);
        communicator.run(&self.memory, calls)
    }

    unsafe fn start_collectives(&self, communicator: usize, calls: &[NcclCall]) -> Result<Event> {
        // SAFETY: the caller vouches for it.
        unsafe { self.communicate(communicator, calls) }?;
        Ok(Event(self.events.fetch_add(1, Relaxed)))
    }

    unsafe fn wait_for(&self, _: Event) -> Result<()> {
        Ok(())
    }
}
