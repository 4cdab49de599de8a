//! Events, by which one stream waits for another, or the host for a part of a stream's work. Each is
//! recorded once and waited for once, with its context current.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use cudarc::driver::sys as cu;
use rollgraph_error::Result;

use super::apis::DRIVER;
use super::ffi::{call, status};
use crate::Event;

/// An event that ends with the work that is in `stream` by now.
///
/// # Safety
/// The stream must be one of the current context's.
pub(super) unsafe fn record(stream: cu::CUstream) -> Result<Event> {
    let flags = cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    let mut event = null_mut();
    // SAFETY: the first call writes the handle, and the caller vouches for the stream.
    unsafe {
        call!(DRIVER, cu::cuEventCreate(&mut event, flags))?;
        call!(DRIVER, cu::cuEventRecord(event, stream))?;
    }
    Ok(Event(event.expose_provenance()))
}

/// Makes the later work of `stream` wait for `event`.
///
/// # Safety
/// Both must be the current context's, and nothing may use the event again.
pub(super) unsafe fn wait_in(stream: cu::CUstream, event: Event) -> Result<()> {
    let event = with_exposed_provenance_mut(event.0);
    // SAFETY: the caller vouches for both. CUDA keeps what a queued wait needs of a destroyed event.
    unsafe {
        call!(DRIVER, cu::cuStreamWaitEvent(stream, event, 0))?;
        call!(DRIVER, cu::cuEventDestroy_v2(event))
    }
}

/// Waits for `event` on the host.
///
/// # Safety
/// It must be the current context's, and nothing may use it again.
pub(super) unsafe fn synchronize(event: Event) -> Result<()> {
    let event = with_exposed_provenance_mut(event.0);
    // SAFETY: the caller vouches for it.
    unsafe {
        DRIVER.check("the GPU's work", status!(DRIVER, cu::cuEventSynchronize(event))?)?;
        call!(DRIVER, cu::cuEventDestroy_v2(event))
    }
}
