//! What recurrent layers remember of sequences between passes, and how a batch's rows continue from that
//! or from each other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rollgraph_device::{After, Bursts, Device, DeviceScan, KeptState, Run, Scan, Segment};
use rollgraph_shape::{Architecture, TensorId, Unit};

use crate::mesh::Mesh;

/// The most rows in a run of a scan. A backward pass holds two states for each run, and carries the
/// decay's gradient along a run by differences, whose rounding adds up.
const RUN_ROWS_MAX: usize = 512;

/// Where each recurrent op of a stage has its part of a state.
#[derive(Default)]
struct StateLayout {
    /// By the op's first tensor.
    starts: BTreeMap<TensorId, usize>,
    len: usize,
}

/// Makes one decoder's states, and counts those that are alive.
#[derive(Default)]
pub(crate) struct StatePool {
    layout: Arc<StateLayout>,
    /// Each state has a reference to it.
    alive: Arc<()>,
    /// The size of a state in pages of the KV cache, or 0 if the model has no recurrent layer.
    pages_each: usize,
    /// The scan of the passes of bursts, by their number of rows. CUDA graphs hold its addresses.
    burst_scans: HashMap<usize, Arc<PassScan>>,
}

/// The state of all the recurrent layers of a stage after some token of a sequence. Its clones are the
/// same state, which is freed with the last of them.
#[derive(Clone)]
pub(crate) struct RecurrentState(Arc<StateMemory>);

struct StateMemory {
    /// It gets its memory when a pass first needs it.
    values: OnceLock<KeptState>,
    layout: Arc<StateLayout>,
    _alive: Arc<()>,
}

impl StatePool {
    /// A pool whose states count as `pages_each` pages. Every rank of a replica gives the same number.
    pub(crate) fn new(mesh: &Mesh, architecture: &Architecture, pages_each: usize) -> Self {
        let mut layout = StateLayout::default();
        for layer in architecture.layers_of(mesh.layout, mesh.rank) {
            let block = architecture.block(Unit::Layer(layer));
            for (op, len) in architecture.state_lens(block, mesh.layout.tp, mesh.rank.tp) {
                layout.starts.insert(op, layout.len);
                layout.len += len;
            }
        }
        Self { layout: Arc::new(layout), pages_each, ..Self::default() }
    }

    /// A state for a pass to store to, unless the model has no recurrent layer.
    pub(crate) fn new_state(&self) -> Option<RecurrentState> {
        (self.pages_each > 0).then(|| {
            let layout = Arc::clone(&self.layout);
            let _alive = Arc::clone(&self.alive);
            RecurrentState(Arc::new(StateMemory { values: OnceLock::new(), layout, _alive }))
        })
    }

    /// The pages that so many `states` count as.
    pub(crate) fn pages(&self, states: usize) -> usize {
        states * self.pages_each
    }

    /// The pages that the states that are alive count as.
    pub(crate) fn used_pages(&self) -> usize {
        self.pages(Arc::strong_count(&self.alive) - 1)
    }

    /// Has the next passes of a burst update `states`, one for each of its rows that still takes part.
    pub(crate) fn bind(
        &mut self,
        bursts: &dyn Bursts,
        taps: usize,
        states: Vec<Option<KeptState>>,
    ) {
        let rows = bursts.padded_rows(states.len());
        let scan = self.burst_scans.entry(rows).or_insert_with(|| {
            let on_device = bursts.burst_scan(rows, taps, self.layout.len);
            Arc::new(PassScan { on_device, layout: Some(Arc::clone(&self.layout)) })
        });
        let scan = Arc::get_mut(scan).expect("no pass is being queued");
        bursts.bind_states(&mut scan.on_device, states);
    }

    /// Lets go of the states of a burst that has ended.
    pub(crate) fn unbind(&mut self) {
        for scan in self.burst_scans.values_mut().filter_map(Arc::get_mut) {
            scan.on_device.states.clear();
        }
    }

    /// The scan of a burst's pass over `rows`, if states have been bound for it.
    pub(crate) fn burst_scan(&self, rows: usize) -> Option<Arc<PassScan>> {
        self.burst_scans.get(&rows).cloned()
    }
}

impl RecurrentState {
    /// The state's memory, whose contents are arbitrary until something is stored.
    pub(crate) fn memory(&self, device: &dyn Device) -> KeptState {
        let allocate = || Arc::new(Mutex::new(device.scratch(self.0.layout.len)));
        Arc::clone(self.0.values.get_or_init(allocate))
    }

    /// Makes this state a copy of another.
    pub(crate) fn copy_from(&self, device: &dyn Device, other: &Self) {
        let both = [self, other].map(|state| state.memory(device));
        let [mut own, other] =
            both.each_ref().map(|state| state.lock().unwrap_or_else(PoisonError::into_inner));
        device.copy(other.view(), &mut own, 0, other.len());
    }
}

/// What each segment of a batch continues, and after which rows the pass keeps a state.
#[derive(Default)]
pub(crate) struct StateLinks {
    /// The row before each segment that continues another, by the segment's first row.
    parents: BTreeMap<usize, usize>,
    /// The kept state that a segment starts from, by its first row.
    loads: BTreeMap<usize, usize>,
    /// The kept state that a row ends in.
    stores: BTreeMap<usize, usize>,
    states: Vec<RecurrentState>,
    /// By a state's address: its index, and the row after which this pass stores it.
    known: HashMap<usize, (usize, Option<usize>)>,
}

/// A pass's scan on its device.
pub(crate) struct PassScan {
    pub(crate) on_device: DeviceScan,
    layout: Option<Arc<StateLayout>>,
}

impl PassScan {
    /// Where the op whose first tensor is `op` has its part of a kept state.
    pub(crate) fn state_start(&self, op: TensorId) -> usize {
        self.layout.as_ref().map_or(0, |layout| layout.starts[&op])
    }
}

impl StateLinks {
    /// Has the segment at `first_row` continue the batch's row `parent`.
    pub(crate) fn follow(&mut self, first_row: usize, parent: usize) {
        self.parents.insert(first_row, parent);
    }

    /// Has the segment at `first_row` continue from `state`, which an earlier pass or an earlier segment
    /// has stored.
    pub(crate) fn load(&mut self, first_row: usize, state: &RecurrentState) {
        match *self.entry(state) {
            (_, Some(row)) => self.parents.insert(first_row, row),
            (index, None) => self.loads.insert(first_row, index),
        };
    }

    /// Has the pass leave its state after `row` in `state`. If that is loaded too, it must be by the same
    /// segment alone, and `row` must be that segment's last.
    pub(crate) fn store(&mut self, row: usize, state: &RecurrentState) {
        let (index, stored_after) = self.entry(state);
        *stored_after = Some(row);
        let index = *index;
        assert!(self.stores.insert(row, index).is_none(), "a row ends in one state");
    }

    fn entry(&mut self, state: &RecurrentState) -> &mut (usize, Option<usize>) {
        self.known.entry(Arc::as_ptr(&state.0).addr()).or_insert_with(|| {
            self.states.push(state.clone());
            (self.states.len() - 1, None)
        })
    }

    /// The scan of a batch of `segments`, unless the model has no recurrent layer.
    pub(crate) fn scan(
        &self,
        device: &dyn Device,
        architecture: &Architecture,
        segments: &[Segment],
    ) -> Option<Arc<PassScan>> {
        let taps = architecture.convolution_taps()?;
        let scan = Scan::new(&self.runs(segments), self.states.len(), taps);
        let states = self.states.iter().map(|state| state.memory(device)).collect();
        let layout = self.states.first().map(|state| Arc::clone(&state.0.layout));
        Some(Arc::new(PassScan { on_device: device.upload_scan(scan, states), layout }))
    }

    /// The segments, cut wherever a state is forked or kept.
    fn runs(&self, segments: &[Segment]) -> Vec<Run> {
        let cuts = self.parents.values().chain(self.stores.keys()).map(|row| row + 1);
        let cuts = BTreeSet::from_iter(cuts);
        let mut runs = Vec::<Run>::new();
        for segment in segments {
            let rows = &segment.rows;
            let mut after = match (self.parents.get(&rows.start), self.loads.get(&rows.start)) {
                (Some(row), _) => After::Run(runs.partition_point(|run| run.rows.end <= *row)),
                (None, Some(state)) => After::Kept(*state),
                (None, None) => After::Nothing,
            };
            let is_first = segment.first_position() == 0;
            assert_eq!(is_first, after == After::Nothing, "a segment lacks the state before it");
            // A state that is updated in place takes one run, however long.
            let store = self.stores.get(&(rows.end - 1));
            let is_in_place = store.is_some_and(|state| after == After::Kept(*state));
            let rows_max = if is_in_place { rows.len() } else { RUN_ROWS_MAX };
            let mut start = rows.start;
            while start < rows.end {
                let cut = cuts.range(start + 1..).next().copied().unwrap_or(usize::MAX);
                let end = rows.end.min(start + rows_max).min(cut);
                runs.push(Run {
                    rows: start..end,
                    after,
                    store: self.stores.get(&(end - 1)).copied(),
                });
                after = After::Run(runs.len() - 1);
                start = end;
            }
        }
        runs
    }
}
