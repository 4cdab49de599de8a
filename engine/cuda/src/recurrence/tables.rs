//! A scan as the kernels read it. It is uploaded once for all the recurrent ops of a pass.

use std::sync::{Arc, OnceLock};

use rollgraph_device::{After, DeviceScan, KeptState, Run, Scan, Tap};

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
    /// The kept states' addresses, as the table has them.
    addresses: Vec<Address>,
    /// The number of values in the shortest kept state.
    state_len: usize,
    /// The convolution's readers, which only a backward pass needs: the rows' starts, then the entries.
    readers: OnceLock<Allocation>,
}

impl ScanTables {
    pub(super) fn new(stream: &Arc<Stream>, scan: &Scan, states: &[KeptState]) -> Self {
        let addresses = states.iter().map(|state| stream.write(&mut lock(state))).collect();
        let state_len = states.iter().map(|state| lock(state).len()).min().unwrap_or(usize::MAX);
        Self::with_addresses(stream, scan, addresses, state_len)
    }

    fn with_addresses(
        stream: &Arc<Stream>,
        scan: &Scan,
        addresses: Vec<Address>,
        state_len: usize,
    ) -> Self {
        assert_eq!(addresses.len(), scan.kept_states());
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
        let states = table.len();
        table.extend(&addresses);
        Self {
            block: stream.table(table),
            starts: [sources, stores, states],
            stores: (states - stores) / 2,
            addresses,
            state_len,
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

/// The scan of a burst's passes, in which each of `rows` updates a state of its own. None is bound yet.
pub(crate) fn burst_scan(
    stream: &Arc<Stream>,
    rows: usize,
    taps: usize,
    state_len: usize,
) -> DeviceScan {
    let run = |row| Run { rows: row..row + 1, after: After::Kept(row), store: Some(row) };
    let scan = Scan::new(&Vec::from_iter((0..rows).map(run)), rows, taps);
    let tables = Box::new(ScanTables::with_addresses(stream, &scan, vec![0; rows], state_len));
    DeviceScan { scan, states: Vec::new(), tables }
}

/// Changes the states' addresses where the graphs of a [`burst_scan`] read them.
pub(crate) fn bind_states(stream: &Stream, scan: &mut DeviceScan, states: Vec<Option<KeptState>>) {
    let tables: &mut ScanTables = scan.tables.downcast_mut().expect("a GPU made the scan");
    let address = |state: &KeptState| stream.write_range(&mut lock(state), &(0..tables.state_len));
    let mut addresses =
        Vec::from_iter(states.iter().map(|state| state.as_ref().map_or(0, address)));
    assert!(addresses.len() <= tables.addresses.len(), "the scan has too few rows");
    addresses.resize(tables.addresses.len(), 0);
    scan.states = states.into_iter().flatten().collect();
    if addresses != tables.addresses {
        let to = word_at(&tables.block, tables.starts[2]);
        // SAFETY: the table ends with as many addresses, and these are not pinned.
        stream.queue(|driver| unsafe { driver.upload(to, bytemuck::cast_slice(&addresses)) });
        tables.addresses = addresses;
    }
}

fn word_at(table: &Allocation, index: usize) -> Address {
    table.address + (index * size_of::<u64>()) as Address
}
