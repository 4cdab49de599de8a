//! The exchange of tokens among the replicas that share a layer's experts.

use std::ops::Range;

use rollgraph_device::{Buffer, Device, View};
use rollgraph_error::Result;

use crate::mesh::Mesh;

/// Some rows of each replica that shares the experts, one replica's after another's.
pub(super) struct Round<'a> {
    mesh: &'a Mesh<'a>,
    /// This replica's rows, among those of its batch.
    own: Range<usize>,
    /// Each replica's rows, among those of the round.
    parts: Vec<Range<usize>>,
}

/// A matrix with a row for each token of a round.
pub(super) enum Gathered<'a> {
    Own(View<'a>),
    All { values: Buffer, cols: usize },
}

impl Gathered<'_> {
    pub(super) fn view(&self) -> View<'_> {
        match self {
            Self::Own(view) => *view,
            Self::All { values, cols } => values.matrix(*cols),
        }
    }
}

impl<'a> Round<'a> {
    /// The rounds that cover each replica's `rows`, with at most `limit` from one replica in each.
    pub(super) fn all(mesh: &'a Mesh<'a>, rows: &[usize], limit: usize) -> Vec<Self> {
        let longest = rows.iter().copied().max().unwrap_or(0);
        let size = longest.div_ceil(longest.div_ceil(limit).max(1)).max(1);
        let round = |first: usize| {
            let share = |rows: usize| first.min(rows)..rows.min(first + size);
            let mut end = 0;
            let parts = rows.iter().map(|rows| {
                let start = end;
                end += share(*rows).len();
                start..end
            });
            Self { mesh, parts: parts.collect(), own: share(rows[mesh.ep.rank()]) }
        };
        (0..longest).step_by(size).map(round).collect()
    }

    /// The number of rows from all replicas, which is never 0.
    pub(super) fn tokens(&self) -> usize {
        self.parts.last().map_or(0, |last| last.end)
    }

    fn value_ranges(&self, cols: usize) -> Vec<Range<usize>> {
        self.parts.iter().map(|rows| rows.start * cols..rows.end * cols).collect()
    }

    /// The round's rows of every replica's `matrix`.
    pub(super) fn gather<'b>(&self, matrix: &'b Buffer, cols: usize) -> Result<Gathered<'b>> {
        let Mesh { device, ep, .. } = self.mesh;
        let own = matrix.matrix(cols).part(self.own.clone(), 0..cols);
        if ep.size() == 1 {
            return Ok(Gathered::Own(own));
        }
        let parts = self.value_ranges(cols);
        let mut values = device.scratch_of(self.tokens() * cols, matrix.dtype());
        device.copy(own, &mut values, parts[ep.rank()].start, cols);
        device.all_gather(ep, &mut values, &parts)?;
        Ok(Gathered::All { values, cols })
    }

    /// This replica's rows of the sum of every replica's `partial` result for the round.
    pub(super) fn reduce(&self, mut partial: Buffer) -> Result<Buffer> {
        let Mesh { device, ep, .. } = self.mesh;
        if ep.size() == 1 {
            return Ok(partial);
        }
        let parts = self.value_ranges(partial.len() / self.tokens());
        match device.is_host() {
            // A ring's order of sums would depend on the replica that holds the token.
            true => device.all_reduce_in_order(ep, &mut partial)?,
            false => device.reduce_scatter(ep, &mut partial, &parts)?,
        }
        Ok(device.dense(partial.slice(parts[ep.rank()].clone())))
    }
}

/// The values of `parts`, one after another.
pub(super) fn joined(device: &dyn Device, mut parts: Vec<Buffer>) -> Buffer {
    if parts.len() == 1 {
        return parts.swap_remove(0);
    }
    let mut whole = device.scratch(parts.iter().map(Buffer::len).sum());
    let mut start = 0;
    for part in parts {
        device.copy(part.view(), &mut whole, start, part.len());
        start += part.len();
    }
    whole
}
