//! The geometry of recurrent layers: Gated DeltaNet's heads, and the order in which a pass scans its
//! tokens.

use std::ops::Range;
use std::sync::OnceLock;

/// The term that is added to the squared length of a query or key before it is normalised.
pub const L2_NORM_EPSILON: f32 = 1e-6;

/// The heads of the gated delta rule (arXiv 2412.06464).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// The number of key heads, each of which has a query head.
    pub keys: usize,
    /// The number of value heads that share each key head.
    pub group: usize,
    /// The number of values in a key head.
    pub key_dim: usize,
    /// The number of values in a value head.
    pub value_dim: usize,
}

impl DeltaHeads {
    /// The number of value heads.
    #[inline]
    pub fn values(self) -> usize {
        self.keys * self.group
    }

    /// The number of values in a sequence's state: a matrix of `key_dim` by `value_dim` for each value
    /// head. Each back end chooses their order.
    #[inline]
    pub fn state_len(self) -> usize {
        self.values() * self.key_dim * self.value_dim
    }
}

/// Consecutive tokens of one sequence, at whose end alone a state is forked or kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The rows in the batch, of which there is at least one.
    pub rows: Range<usize>,
    /// What the run continues.
    pub after: After,
    /// The kept state that the run leaves its final state in. No other run reads that one. If this
    /// run does, no run continues it.
    pub store: Option<usize>,
}

/// What comes before a [`Run`] in its sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum After {
    /// Nothing: the run starts a sequence.
    Nothing,
    /// An earlier run of the batch, by its index. Several may continue one.
    Run(usize),
    /// Tokens of an earlier pass, by the index of the kept state that they left.
    Kept(usize),
}

/// A [`Run`] in its place in a [`Scan`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScanNode {
    /// The rows in the batch.
    pub rows: Range<usize>,
    /// The state that the run starts from, or none for zeros.
    pub start: Option<usize>,
    /// The state that the run ends in, if anything reads it.
    pub end: Option<usize>,
    /// The nodes that continue this one.
    pub children: Range<usize>,
}

/// Where a convolution finds its input for an earlier token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tap {
    /// The token would come before the start of the sequence.
    Zero,
    /// In a row of the batch.
    Row(usize),
    /// In a kept state, which holds its sequence's last `taps − 1` inputs, the oldest first.
    Kept {
        /// The index of the state.
        state: usize,
        /// The index of the input within it.
        input: usize,
    },
}

/// The runs of a batch as a forest, in breadth-first order, so that the nodes of a level can be scanned
/// at once.
///
/// States are numbered from 0: first those that are kept between passes, and then one for each fork
/// that has none of those. A kernel holds the latter only while it runs.
#[derive(Debug)]
pub struct Scan {
    nodes: Vec<ScanNode>,
    levels: Vec<Range<usize>>,
    kept_states: usize,
    fork_states: usize,
    taps: usize,
    /// For each row, its convolution's inputs, the oldest first.
    inputs: Vec<Tap>,
    readers: OnceLock<TapReaders>,
}

/// For each row, the rows whose convolutions read it.
#[derive(Debug)]
pub struct TapReaders {
    /// Where each row's entries start, and where the last row's end.
    pub starts: Vec<usize>,
    /// Each reading row, with the tap by which it reads.
    pub entries: Vec<(usize, usize)>,
}

impl Scan {
    /// The scan of `runs`, which cover a batch's rows in order, for convolutions of `taps` tokens.
    pub fn new(runs: &[Run], kept_states: usize, taps: usize) -> Self {
        let mut children = vec![Vec::new(); runs.len()];
        let mut order = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            match run.after {
                After::Run(parent) => children[..index][parent].push(index),
                After::Nothing => order.push((index, None)),
                After::Kept(state) => order.push((index, Some(state))),
            }
        }
        check_kept_states(runs, &children, kept_states);
        let mut nodes = Vec::new();
        let mut levels = Vec::new();
        let mut states = kept_states;
        while nodes.len() < order.len() {
            let level = nodes.len()..order.len();
            for place in level.clone() {
                let (index, start) = order[place];
                let mut end = runs[index].store;
                if end.is_none() && !children[index].is_empty() {
                    end = Some(states);
                    states += 1;
                }
                let first_child = order.len();
                order.extend(children[index].iter().map(|child| (*child, end)));
                let rows = runs[index].rows.clone();
                nodes.push(ScanNode { rows, start, end, children: first_child..order.len() });
            }
            levels.push(level);
        }
        let inputs = convolution_inputs(runs, taps);
        let fork_states = states - kept_states;
        Self { nodes, levels, kept_states, fork_states, taps, inputs, readers: OnceLock::new() }
    }

    /// Every run. A node comes after its parent.
    pub fn nodes(&self) -> &[ScanNode] {
        &self.nodes
    }

    /// The nodes at each depth, from the roots on.
    pub fn levels(&self) -> &[Range<usize>] {
        &self.levels
    }

    /// The number of nodes that have no parent, which come first.
    pub fn roots(&self) -> usize {
        self.levels.first().map_or(0, Range::len)
    }

    /// The number of rows in the batch.
    pub fn rows(&self) -> usize {
        self.inputs.len() / self.taps
    }

    /// The number of states that last beyond the pass.
    pub fn kept_states(&self) -> usize {
        self.kept_states
    }

    /// The number of states that only hand a node's end to its children.
    pub fn fork_states(&self) -> usize {
        self.fork_states
    }

    /// The number of tokens that a convolution reads, the current one included.
    pub fn taps(&self) -> usize {
        self.taps
    }

    /// The inputs of the convolution at `row`, the oldest first. All but the first are those that a
    /// state keeps after that row.
    #[inline]
    pub fn inputs(&self, row: usize) -> &[Tap] {
        &self.inputs[row * self.taps..][..self.taps]
    }

    /// The last row of each node that leaves a kept state, with that state.
    pub fn stores(&self) -> impl Iterator<Item = (usize, usize)> {
        let ends = self.nodes.iter().filter_map(|node| Some((node.rows.end - 1, node.end?)));
        ends.filter(|(_, state)| *state < self.kept_states)
    }

    /// The inverse of [`inputs`](Self::inputs), along which gradients flow back and sum at forks.
    pub fn readers(&self) -> &TapReaders {
        self.readers.get_or_init(|| {
            let reads = self.inputs.iter().enumerate().filter_map(|(at, tap)| match tap {
                Tap::Row(row) => Some((*row, (at / self.taps, at % self.taps))),
                Tap::Zero | Tap::Kept { .. } => None,
            });
            let mut reads = Vec::from_iter(reads);
            reads.sort_unstable();
            let start = |row| reads.partition_point(|(read, _)| *read < row);
            TapReaders {
                starts: (0..=self.rows()).map(start).collect(),
                entries: reads.iter().map(|(_, reader)| *reader).collect(),
            }
        })
    }
}

/// Checks what [`Run::store`] promises, on which kernels rely to run a level's nodes at once.
fn check_kept_states(runs: &[Run], children: &[Vec<usize>], kept_states: usize) {
    let mut writers = vec![None; kept_states];
    for (index, run) in runs.iter().enumerate() {
        if let Some(state) = run.store {
            assert!(writers[state].replace(index).is_none(), "two runs store one state");
        }
    }
    for (index, run) in runs.iter().enumerate() {
        if let After::Kept(state) = run.after {
            let is_own = |writer| writer == index && children[index].is_empty();
            assert!(writers[state].is_none_or(is_own), "a state is overwritten while it is read");
        }
    }
}

fn convolution_inputs(runs: &[Run], taps: usize) -> Vec<Tap> {
    let mut inputs = Vec::new();
    for run in runs {
        let follows = run.rows.start * taps == inputs.len() && !run.rows.is_empty();
        assert!(follows, "runs cover the rows in order");
        for earlier in 1..taps {
            inputs.push(match run.after {
                After::Nothing => Tap::Zero,
                After::Run(parent) => inputs[(runs[parent].rows.end - 1) * taps + earlier],
                After::Kept(state) => Tap::Kept { state, input: earlier - 1 },
            });
        }
        inputs.push(Tap::Row(run.rows.start));
        for row in run.rows.clone().skip(1) {
            inputs.extend_from_within(inputs.len() + 1 - taps..);
            inputs.push(Tap::Row(row));
        }
    }
    inputs
}
