//! One FSDP unit's collectives as one group of calls, which a GPU overlaps with the work that follows.

use std::ops::Range;

use rollgraph_comm::Group;
use rollgraph_device::{BucketEntry, Buffer, Collective, Device};
use rollgraph_error::Result;

/// Buffers that wait for one kind of collective, by the process group that shares them.
#[derive(Default)]
pub(crate) struct Bucket<'a>(Vec<(&'a Group, Vec<BucketEntry<'a>>)>);

impl<'a> Bucket<'a> {
    /// Adds `values`, of which each of `replicas` has one of `parts`.
    pub(crate) fn push(
        &mut self,
        replicas: &'a Group,
        values: &'a mut Buffer,
        parts: Vec<Range<usize>>,
    ) {
        let entry = BucketEntry { values, parts };
        match self.0.iter_mut().find(|(group, _)| std::ptr::eq(*group, replicas)) {
            Some((_, entries)) => entries.push(entry),
            None => self.0.push((replicas, vec![entry])),
        }
    }

    /// Starts `collective` on all the buffers, and empties the bucket. Whatever uses one of them
    /// next waits for it.
    pub(crate) fn start(&mut self, device: &dyn Device, collective: Collective) -> Result<()> {
        let start = |(replicas, mut entries): (&Group, Vec<BucketEntry>)| {
            device.start_bucket(replicas, collective, &mut entries)
        };
        self.0.drain(..).try_for_each(start)
    }
}
