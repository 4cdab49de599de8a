//! Adds rows to the rows that they belong to, in a fixed order and in blocks of like sizes.

use rollgraph_device::{Buffer, Device, View};

use crate::gpu::Gpu;
use crate::stream::words;
use crate::{Cost, Grid};

/// The most rows that one block adds. A frequent token's embedding gets hundreds in a micro-batch.
const SOURCES_MAX: usize = 8;

/// A row of the target, and a row of the source that is added to it.
type Move = (usize, usize);

impl Gpu {
    pub(crate) fn launch_scatter(&self, from: View, rows: &[Option<usize>], to: &mut Buffer) {
        let cols = from.cols();
        let to_rows = to.matrix(cols).rows();
        assert!(rows.len() == from.rows() && rows.iter().all(|row| *row < Some(to_rows)));
        let mut moves =
            Vec::from_iter(rows.iter().enumerate().filter_map(|(from, to)| Some(((*to)?, from))));
        moves.sort_unstable();
        let (few, many): (Vec<_>, Vec<_>) =
            moves.chunk_by(|a, b| a.0 == b.0).partition(|same| same.len() <= SOURCES_MAX);
        self.add_groups(from, few.iter().map(|same| (same[0].0, *same)), to);
        if many.is_empty() {
            return;
        }
        // The others are summed in bands, which are then rows to scatter in their turn.
        let bands = Vec::from_iter(many.iter().flat_map(|same| same.chunks(SOURCES_MAX)));
        let mut sums = self.scratch(bands.len() * cols);
        self.clear(&mut sums, 0..bands.len() * cols);
        self.add_groups(from, bands.iter().copied().enumerate(), &mut sums);
        let rows = Vec::from_iter(bands.iter().map(|band| Some(band[0].0)));
        self.launch_scatter(sums.matrix(cols), &rows, to);
    }

    /// For each of `groups`, adds the sources of its moves to its own row of `to`.
    fn add_groups<'a>(
        &self,
        from: View,
        groups: impl Iterator<Item = (usize, &'a [Move])>,
        to: &mut Buffer,
    ) {
        let stream = &self.stream;
        let cols = from.cols();
        let [mut targets, mut sources] = [(); 2].map(|()| Vec::<u64>::new());
        let mut block_bytes = Vec::new();
        for (row, moves) in groups {
            targets.extend(words![row, sources.len(), sources.len() + moves.len()]);
            sources.extend(moves.iter().map(|(_, source)| *source as u64));
            block_bytes.push(from.dtype().bytes(moves.len() * cols) + 2 * to.dtype().bytes(cols));
        }
        let cost = Cost::bytes(block_bytes.iter().sum()).blocks(block_bytes.iter().copied());
        let grid = Grid::rows(block_bytes.len(), cols).costing(cost);
        let targets = stream.table(targets);
        let sources = stream.table(sources);
        let arguments = words![
            stream.values_mut(to),
            stream.values(from),
            targets,
            sources,
            cols,
            from.stride()
        ];
        // SAFETY: both have the rows that the tables name.
        unsafe { stream.launch(c"scatter_rows", grid, &arguments) };
    }
}
