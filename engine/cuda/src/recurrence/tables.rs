//! A scan as the kernels read it. It is uploaded once for all the recurrent ops of a pass.

use std::sync::{Arc, OnceLock};

use rollgraph_device::{DeviceScan, KeptState, Scan, Tap};

use crate::Address;
use crate::stream::{Allocation, Stream, lock, words};

/// The number of words in a `ScanNode` of the kernels.
const NODE_WORDS: usize = 6;

pub(super) struct ScanTables {
    /// The nodes, the convolution's sources, the stores and the kept states' addresses, in turn.
    block: Allocation,
    /// The word at which each of the last three starts.
    starts: [usize; 3],
    /// The number of nodes that leave a kept state.
    pub(super) stores: usize,
    /// The number of values in the shortest kept state.
    state_len: usize,
    /// The convolution's readers, which only a backward pass needs: the rows' starts, then the entries.
    readers: OnceLock<Allocation>,
}

impl ScanTables {
    pub(super) fn new(stream: &Arc<Stream>, scan: &Scan, states: &[KeptState]) -> Self {
        assert_eq!(states.len(), scan.kept_states());
        let mut table = Vec::new();
        for node in scan.nodes() {
            let [rows, children] = [&node.rows, &node.children];
            let words: [u64; NODE_WORDS] =
                words![rows.start, rows.end, node.start, node.end, children.start, children.end];
            table.extend(words);
        }
        let sources = table.len();
        table.extend((0..scan.rows()).flat_map(|row| scan.inputs(row)).map(|tap| match *tap {
            Tap::Row(row) => row as u64,
            Tap::Zero => (-1i64).cast_unsigned(),
            Tap::Kept { state, input } => {
                (-2 - (state * scan.taps() + input) as i64).cast_unsigned()
            }
        }));
        let stores = table.len();
        table.extend(scan.stores().flat_map(|(row, state)| words![row, state]));
        let addresses = table.len();
        table.extend(states.iter().map(|state| stream.write(&mut lock(state))));
        Self {
            block: stream.table(table),
            starts: [sources, stores, addresses],
            stores: (addresses - stores) / 2,
            state_len: states.iter().map(|state| lock(state).len()).min().unwrap_or(usize::MAX),
            readers: OnceLock::new(),
        }
    }

    pub(super) fn of(scan: &DeviceScan) -> &Self {
        scan.tables.downcast_ref().expect("a GPU was given another device's scan")
    }

    /// The address of the node at `index`.
    pub(super) fn node(&self, index: usize) -> Address {
        word_at(&self.block, index * NODE_WORDS)
    }

    pub(super) fn sources(&self) -> Address {
        word_at(&self.block, self.starts[0])
    }

    pub(super) fn store_pairs(&self) -> Address {
        word_at(&self.block, self.starts[1])
    }

    /// The kernels' `States`, for an op that has `len` values of each kept state from `start` on.
    pub(super) fn states(&self, scan: &Scan, start: usize, len: usize, forks: Address) -> [u64; 4] {
        assert!(start + len <= self.state_len, "an op's part lies outside a state");
        words![word_at(&self.block, self.starts[2]), scan.kept_states(), start, forks]
    }

    /// The addresses of the rows' starts and of the entries of [`Scan::readers`].
    pub(super) fn readers(&self, stream: &Arc<Stream>, scan: &Scan) -> [Address; 2] {
        let readers = scan.readers();
        let table = self.readers.get_or_init(|| {
            let entries = readers.entries.iter().flat_map(|(row, tap)| words![*row, *tap]);
            stream.table(readers.starts.iter().map(|start| *start as u64).chain(entries))
        });
        [table.address, word_at(table, readers.starts.len())]
    }
}

fn word_at(table: &Allocation, index: usize) -> Address {
    table.address + (index * size_of::<u64>()) as Address
}
