//! Collectives on the second stream. Each buffer knows the last of them that uses it, and the compute
//! stream waits for that one before anything else gets the buffer's address, or its memory.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use rollgraph_device::Buffer;
use rollgraph_error::Result;

use super::{Allocation, Stream, lock};
use crate::{Event, NcclCall};

/// The collectives that the compute stream has not waited for yet.
#[derive(Default)]
pub(super) struct Overlapped {
    /// The number of the last one to start. They count from 1.
    started: u64,
    /// The event that ends each of the last to start, oldest first.
    events: VecDeque<Event>,
}

impl Stream {
    /// Queues `calls` on the second stream, after all the work so far.
    ///
    /// # Safety
    /// The calls must name only values in `buffers`.
    pub(crate) unsafe fn start_collectives<'a>(
        &self,
        communicator: usize,
        calls: &[NcclCall],
        buffers: impl Iterator<Item = &'a Buffer>,
    ) -> Result<()> {
        let blocks = Vec::from_iter(buffers.map(|buffer| &self.handle_of(buffer).block));
        // SAFETY: the caller vouches for the calls, and no block is used or freed until they end.
        let event = self.call(|driver| unsafe { driver.start_collectives(communicator, calls) })?;
        let mut overlapped = lock(&self.overlapped);
        overlapped.started += 1;
        overlapped.events.push_back(event);
        blocks.iter().for_each(|block| block.collective.store(overlapped.started, Relaxed));
        Ok(())
    }

    /// Makes later work wait for the collectives up to the one with the number `last`.
    pub(crate) fn wait_for_collectives(&self, last: u64) {
        let mut overlapped = lock(&self.overlapped);
        while overlapped.started - (overlapped.events.len() as u64) < last
            && let Some(event) = overlapped.events.pop_front()
        {
            // SAFETY: the event is this driver's, and is given up here.
            self.queue(|driver| unsafe { driver.wait_for(event) });
        }
    }
}

impl Allocation {
    /// Makes later work wait for the collective that is using this block, if there is one.
    pub(super) fn wait_for_collective(&self) {
        let last = self.collective.swap(0, Relaxed);
        if last > 0 {
            self.stream.wait_for_collectives(last);
        }
    }
}
