//! Several tensors' collectives as one, which a device may overlap with its other work.

use std::ops::Range;

use crate::buffer::Buffer;

/// What is done to each buffer of a bucket, as by the `Device` method of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Sums all of the buffer over the ranks.
    AllReduce,
    /// Sums each rank's part for that rank.
    ReduceScatter,
    /// Fills in each rank's part from that rank. The buffer may have any dtype.
    AllGather,
}

/// One buffer of a bucket.
pub struct BucketEntry<'a> {
    /// The values, which the collective changes in place.
    pub values: &'a mut Buffer,
    /// Each rank's part of the values. An all-reduce does not read this.
    pub parts: Vec<Range<usize>>,
}
