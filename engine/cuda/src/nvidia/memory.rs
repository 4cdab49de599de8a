//! A GPU's memory: one arena, taken when the GPU is opened, so that no later allocation calls the driver.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys as cu;
use rollgraph_error::{Error, Result};

use super::apis::DRIVER;
use super::context::CudaContext;
use super::ffi::{call, status};
use crate::stream::lock;
use crate::{Address, Heap, arena_bytes};

/// The environment variable that makes each block an allocation of its own, whose bounds
/// compute-sanitizer can see. It is slow.
const NO_CACHING: &str = "ROLLGRAPH_CUDA_NO_CACHING";
/// With less than this free, cuBLAS cannot load its kernels beside any model.
const FREE_BYTES_MIN: usize = 256 << 20;

pub(super) struct DeviceMemory {
    context: Arc<CudaContext>,
    /// The bytes that blocks may take in all.
    pub(super) bytes: usize,
    arena: Option<(Address, Mutex<Heap>)>,
}

impl DeviceMemory {
    /// Takes what is free, up to `limit_bytes`, less the reserve for NVIDIA's libraries.
    pub(super) fn take(context: &Arc<CudaContext>, limit_bytes: Option<usize>) -> Result<Self> {
        let free_bytes = context.free_bytes()?;
        let taken = || {
            let [free, total] = [free_bytes, context.gpu.total_bytes].map(|bytes| bytes >> 20);
            Error::input(format!("too little memory is free: {free} MiB of {total}")).hint(
                "end the other processes that `nvidia-smi` lists on it, or choose another GPU",
            )
        };
        if free_bytes < FREE_BYTES_MIN {
            return Err(taken());
        }
        let bytes = arena_bytes(limit_bytes.map_or(free_bytes, |limit| limit.min(free_bytes)));
        let mut this = Self { context: Arc::clone(context), bytes, arena: None };
        if std::env::var_os(NO_CACHING).is_none_or(|value| value != "1") {
            let start = this.allocate_from_driver(bytes.max(1))?.ok_or_else(taken)?;
            this.arena = Some((start, Mutex::new(Heap::new(start, bytes))));
        }
        Ok(this)
    }

    pub(super) fn has_arena(&self) -> bool {
        self.arena.is_some()
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        match &self.arena {
            Some((_, heap)) => Ok(lock(heap).allocate(bytes)),
            None => self.allocate_from_driver(bytes),
        }
    }

    pub(super) fn allocate_persistent(&self, bytes: usize) -> Result<Option<Address>> {
        match &self.arena {
            Some((_, heap)) => Ok(lock(heap).allocate_persistent(bytes)),
            None => self.allocate_from_driver(bytes),
        }
    }

    /// # Safety
    /// The block must come from this allocator, and nothing may be queued on it afterwards.
    pub(super) unsafe fn free(&self, address: Address, bytes: usize) {
        match &self.arena {
            Some((_, heap)) => lock(heap).deallocate(address, bytes),
            // SAFETY: without an arena, each block is the driver's.
            None => unsafe { self.return_to_driver(address) },
        }
    }

    fn allocate_from_driver(&self, bytes: usize) -> Result<Option<Address>> {
        self.context.enter()?;
        let mut address = 0;
        // SAFETY: the call only writes the address.
        let status = unsafe { status!(DRIVER, cu::cuMemAlloc_v2(&mut address, bytes)) }?;
        if status == cu::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 {
            return Ok(None);
        }
        DRIVER.check("cuMemAlloc", status).map(|()| Some(address))
    }

    /// # Safety
    /// `address` must have come from the driver, and nothing may be queued on it afterwards.
    unsafe fn return_to_driver(&self, address: Address) {
        // A stream that has failed runs nothing more, and its next wait reports that.
        let _ = self.context.synchronize();
        // SAFETY: the work that used it is done.
        let _ = unsafe { call!(DRIVER, cu::cuMemFree_v2(address)) };
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Some((start, _)) = self.arena {
            // SAFETY: every block keeps its driver alive, so none is left.
            unsafe { self.return_to_driver(start) };
        }
    }
}
