//! Copies between the host and a GPU. Bytes that are not pinned go through a pinned staging buffer, so
//! that uploading a kernel's tables never waits for the stream.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys as cu;
use rollgraph_error::Result;

use super::apis::DRIVER;
use super::context::CudaContext;
use super::events;
use super::ffi::call;
use super::pinned::PinnedPool;
use crate::stream::lock;
use crate::{Address, Event, HostValues};

const STAGING_BYTES: usize = 16 << 20;
const STAGING_ALIGNMENT: usize = 64;

pub(super) struct Copies {
    context: Arc<CudaContext>,
    pub(super) pinned: Arc<PinnedPool>,
    staging: Mutex<Staging>,
    /// Where each download that has not been waited for is going.
    downloads: Mutex<HashMap<Event, HostValues>>,
}

struct Staging {
    values: HostValues,
    /// The bytes at the start of `values` that queued copies may still be using.
    used_bytes: usize,
}

impl Copies {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let pinned = PinnedPool::new(context);
        let values = pinned.take(STAGING_BYTES / size_of::<f32>())?;
        let staging = Mutex::new(Staging { values, used_bytes: 0 });
        Ok(Self { context: Arc::clone(context), pinned, staging, downloads: Mutex::default() })
    }

    /// Waits for the stream, which frees the staging buffer.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.wait(&mut lock(&self.staging))
    }

    fn wait(&self, staging: &mut Staging) -> Result<()> {
        self.context.synchronize()?;
        staging.used_bytes = 0;
        Ok(())
    }

    /// The next `len` bytes of the staging buffer, after a wait if it is full.
    fn stage<'a>(&self, staging: &'a mut Staging, len: usize) -> Result<&'a mut [u8]> {
        if staging.used_bytes + len > STAGING_BYTES {
            self.wait(staging)?;
        }
        let start = staging.used_bytes;
        staging.used_bytes += len.next_multiple_of(STAGING_ALIGNMENT);
        Ok(&mut bytemuck::cast_slice_mut(&mut staging.values)[start..start + len])
    }

    /// # Safety
    /// As for [`Driver::upload`](crate::Driver::upload), with the context current.
    pub(super) unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let stream = self.context.stream;
        // SAFETY: the caller vouches for the target, and each source stays as it is until the next wait.
        let queue = |to, from: &[u8]| unsafe {
            call!(DRIVER, cu::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream))
        };
        if self.pinned.holds(bytes) {
            return queue(to, bytes);
        }
        let mut staging = lock(&self.staging);
        for (to, chunk) in (to..).step_by(STAGING_BYTES).zip(bytes.chunks(STAGING_BYTES)) {
            let staged = self.stage(&mut staging, chunk.len())?;
            staged.copy_from_slice(chunk);
            queue(to, staged)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Driver::download`](crate::Driver::download), with the context current.
    pub(super) unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        let stream = self.context.stream;
        // SAFETY: the caller vouches for the source, and each target stays borrowed until the copy is done.
        let copy = |from, to: &mut [u8]| unsafe {
            call!(
                DRIVER,
                cu::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), stream)
            )?;
            self.context.synchronize()
        };
        if self.pinned.holds(bytes) {
            return copy(from, bytes);
        }
        let mut staging = lock(&self.staging);
        for (from, chunk) in (from..).step_by(STAGING_BYTES).zip(bytes.chunks_mut(STAGING_BYTES)) {
            let staged = self.stage(&mut staging, chunk.len())?;
            copy(from, staged)?;
            chunk.copy_from_slice(staged);
            staging.used_bytes = 0;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Driver::start_download`](crate::Driver::start_download), with the context current.
    pub(super) unsafe fn start_download(&self, from: Address, bytes: usize) -> Result<Event> {
        let stream = self.context.stream;
        // Few lengths, so that the pool seldom has to pin more.
        let mut target = self.pinned.take(bytes.div_ceil(size_of::<f32>()).next_power_of_two())?;
        // SAFETY: the caller vouches for the source, and the target is kept until the copy is done.
        let event = unsafe {
            call!(
                DRIVER,
                cu::cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast(), from, bytes, stream)
            )?;
            events::record(stream)?
        };
        lock(&self.downloads).insert(event, target);
        Ok(event)
    }

    /// Ends a download, with the context current.
    pub(super) fn finish_download(&self, event: Event, bytes: &mut [u8]) -> Result<()> {
        let target = lock(&self.downloads).remove(&event).expect("a download is finished once");
        // SAFETY: the event is that of a download, which no longer has it.
        unsafe { events::synchronize(event) }?;
        bytes.copy_from_slice(&bytemuck::cast_slice(&target)[..bytes.len()]);
        Ok(())
    }
}
