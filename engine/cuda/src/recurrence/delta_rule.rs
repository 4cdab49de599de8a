//! The launches of the gated delta rule. A sweep that depends on a node's parent or children is launched
//! once for each level of the scan.

use std::ops::Range;

use rollgraph_device::{
    Buffer, DeltaGradients, DeltaHeads, DeltaInputs, DeltaRule, Device, DeviceScan, Scan,
};
use rollgraph_error::{Error, Result};

use super::tables::ScanTables;
use crate::gpu::Gpu;
use crate::stream::words;
use crate::{Cost, Grid, Math};

// As in `recurrence.cu`.
const PANEL_ROWS: usize = 128;
const PANEL_COLUMNS: usize = 32;
const LANES_PER_COLUMN: usize = 4;
const SWEEP_TOKENS: usize = 16;

/// Fails if the GPU's kernels cannot take these `heads` of the gated delta rule.
pub fn check_delta_heads(heads: DeltaHeads) -> Result<()> {
    let sizes =
        [("linear_key_head_dim", heads.key_dim), ("linear_value_head_dim", heads.value_dim)];
    let Some((key, size)) = sizes.into_iter().find(|(_, size)| *size > PANEL_ROWS) else {
        return Ok(());
    };
    let cause = format!("`{key}` is {size}, and the GPU's kernels take at most {PANEL_ROWS}");
    Err(Error::input(cause).hint("use `--devices cpu:N` for this model"))
}

/// What one of the three sweeps does for each token.
struct Sweep {
    /// The columns of the state, or of its transpose.
    columns: usize,
    /// The vectors that it stages in shared memory.
    vectors: usize,
    /// Its multiplications or multiply-adds for each value of the state.
    products: usize,
    /// The f32 values that it reads and writes for each token and value head.
    values: usize,
}

/// The rule's inputs as the recurrence reads them.
pub(super) struct Prepared<'a> {
    gpu: &'a Gpu,
    scan: &'a Scan,
    tables: &'a ScanTables,
    heads: DeltaHeads,
    x: DeltaInputs<&'a Buffer>,
    /// The kernels' `DeltaRule`, `RuleParameters` and `States`.
    rule: [u64; 9],
    parameters: [u64; 2],
    states: [u64; 4],
    /// The normalised queries and keys, the decays and the write strengths.
    inputs: [Buffer; 4],
    forks: Buffer,
}

impl<'a> Prepared<'a> {
    pub(super) fn new(
        gpu: &'a Gpu,
        device_scan: &'a DeviceScan,
        state_start: usize,
        rule: DeltaRule,
        x: DeltaInputs<&'a Buffer>,
    ) -> Self {
        let stream = &gpu.stream;
        let scan = &device_scan.scan;
        let heads = rule.heads;
        x.check(rule, scan.rows());
        if let Err(error) = check_delta_heads(heads) {
            stream.fail(error);
        }
        let parameters = words![stream.dense_values(rule.a_log), stream.dense_values(rule.dt_bias)];
        let mut inputs = [x.q, x.k, x.a, x.b].map(|own| gpu.scratch(own.len()));
        let [q, k, decay, beta] = inputs.each_mut().map(|own| stream.write(own));
        let DeltaHeads { keys, group, key_dim, value_dim } = heads;
        let rule = words![scan.rows(), keys, group, key_dim, value_dim, q, k, decay, beta];
        let raw = x.map(|own| stream.values(own.view()));
        let raw = words![raw.q, raw.k, raw.v, raw.a, raw.b];
        let cost = Cost::of(&[x.q, x.k, &inputs[0], &inputs[1]].map(Buffer::view));
        let grid = Grid::warps(scan.rows() * keys).costing(cost);
        // SAFETY: the inputs were checked to be whole rows of these heads.
        unsafe { stream.launch(c"delta_prepare", grid, &[&rule[..], &raw, &parameters].concat()) };

        let tables = ScanTables::of(device_scan);
        let mut forks = gpu.scratch(scan.fork_states() * heads.state_len());
        let states = tables.states(scan, state_start, heads.state_len(), stream.write(&mut forks));
        Self { gpu, scan, tables, heads, x, rule, parameters, states, inputs, forks }
    }

    /// A thread block for each panel of each value head of each of `nodes`.
    fn grid(&self, nodes: Range<usize>, sweep: &Sweep) -> Grid {
        let heads = self.heads.values();
        let width = sweep.columns.next_multiple_of(32 / LANES_PER_COLUMN).min(PANEL_COLUMNS);
        let panels = sweep.columns.div_ceil(width);
        let staged = SWEEP_TOKENS * (2 + 2 * PANEL_COLUMNS + sweep.vectors * PANEL_ROWS);
        let nodes = &self.scan.nodes()[nodes];
        let lens = nodes.iter().map(|node| node.rows.len());
        let rows: usize = lens.clone().sum();
        let states = nodes.iter().flat_map(|node| [node.start, node.end]).flatten().count();
        let values = rows * heads * sweep.values + states * self.heads.state_len();
        let flops = 2 * sweep.products * rows * heads * panels * width * PANEL_ROWS;
        let cost = Cost::bytes(values * size_of::<f32>()).flops(flops, Math::F32).blocks(lens);
        let blocks = [nodes.len(), heads * panels];
        Grid::new(blocks, width * LANES_PER_COLUMN, staged * size_of::<f32>()).costing(cost)
    }

    /// A sweep along the columns of the states, with so many `products`.
    fn along_columns(&self, products: usize) -> Sweep {
        let DeltaHeads { key_dim, value_dim, .. } = self.heads;
        Sweep { columns: value_dim, vectors: 2, products, values: 2 * (key_dim + value_dim) }
    }

    /// Runs the recurrence. `y` gets its result or, if it `recalls`, what each key reads before its write.
    pub(super) fn sweep_forward(&self, y: &mut Buffer, recalls: bool) {
        assert_eq!(y.len(), self.x.v.len());
        let stream = &self.gpu.stream;
        let sweep = self.along_columns(if recalls { 3 } else { 4 });
        let rest = words![stream.values(self.x.v.view()), stream.values_mut(y), recalls];
        for level in self.scan.levels() {
            let nodes = [self.tables.node(level.start)];
            let arguments = [&self.rule[..], &nodes, &self.states, &rest].concat();
            let grid = self.grid(level.clone(), &sweep);
            // SAFETY: the nodes name only rows of the batch, and states that hold the op's part.
            unsafe { stream.launch(c"delta_sweep_forward", grid, &arguments) };
        }
    }

    pub(super) fn backward(&self, dy: &Buffer) -> DeltaGradients {
        let Self { gpu, scan, heads, x, .. } = *self;
        assert!(scan.kept_states() == 0 && dy.len() == x.v.len(), "shapes disagree");
        let stream = &gpu.stream;
        let [mut delta, mut drecalled] = [(); 2].map(|()| gpu.scratch(dy.len()));
        self.sweep_forward(&mut delta, true);
        let mut handed_states =
            gpu.scratch((scan.nodes().len() - scan.roots()) * heads.state_len());
        let handed = words![stream.write(&mut handed_states), scan.roots()];
        let with_nodes = [&self.rule[..], &[self.tables.node(0)]].concat();
        let dy_values = stream.values(dy.view());
        for level in scan.levels().iter().rev() {
            let rest = words![dy_values, stream.write(&mut drecalled), level.start];
            let grid = self.grid(level.clone(), &self.along_columns(4));
            let arguments = [&with_nodes[..], &handed, &rest].concat();
            // SAFETY: the nodes name only rows of the batch, and each after the roots has a state to hand.
            unsafe { stream.launch(c"delta_sweep_columns", grid, &arguments) };
        }

        let [mut dq, mut dk, mut dv, mut db] =
            [x.q, x.k, x.v, x.b].map(|x| gpu.activations_like(x));
        let [mut overlaps, mut changes, mut da, mut a_log_rows] =
            [(); 4].map(|()| gpu.scratch(x.a.len()));
        let [overlaps, changes] = [&mut overlaps, &mut changes].map(|own| stream.write(own));
        let moved = [x.v, dy, &dv, &delta, &delta, &drecalled, &drecalled].map(Buffer::view);
        let grid = Grid::warps(x.a.len()).costing(Cost::of(&moved));
        let rest = words![
            stream.values(x.v.view()),
            dy_values,
            stream.values_mut(&mut dv),
            stream.values_mut(&mut db),
            stream.write(&mut delta),
            stream.write(&mut drecalled),
            overlaps,
            changes,
        ];
        // SAFETY: each buffer has a value or a head's values for each row and value head.
        unsafe { stream.launch(c"delta_values_backward", grid, &[&self.rule[..], &rest].concat()) };

        let with_states = [&with_nodes[..], &self.states, &handed].concat();
        let products = self.sweep_rows(&with_states, [dy, &delta, &drecalled]);
        let query_length = (heads.key_dim as f32).sqrt().recip();
        let sides = [(x.q, &mut dq, query_length, -1.0f32), (x.k, &mut dk, 1.0, 1.0)];
        for (side, (x, dx, length, sign)) in sides.into_iter().enumerate() {
            let read = [&self.inputs[side], &self.inputs[1 - side], &products[side]];
            let cost = Cost::of(&[x, dx, read[0], read[1], read[2]].map(Buffer::view));
            let grid = Grid::warps(scan.rows() * heads.keys).costing(cost);
            let [own, other, products] = read.map(|own| stream.read(own));
            let [x, dx] = [stream.values(x.view()), stream.values_mut(dx)];
            let rest = words![x, dx, own, other, products, overlaps, changes, length, sign];
            // SAFETY: each buffer has whole rows of its heads.
            unsafe {
                stream.launch(c"delta_keys_backward", grid, &[&self.rule[..], &rest].concat())
            };
        }

        let moved = [&self.forks, &handed_states, x.a, &da, &a_log_rows].map(Buffer::view);
        let rows_max = scan.nodes().iter().map(|node| node.rows.len()).max().unwrap_or(0);
        let threads = Grid::rows(1, rows_max.max(heads.key_dim)).threads as usize;
        let grid = Grid::new([scan.nodes().len(), heads.values()], threads, 0);
        let grid = grid.costing(Cost::of(&moved));
        let [da_at, a_log_at] = [&mut da, &mut a_log_rows].map(|own| stream.write(own));
        let rest = words![stream.values(x.a.view()), changes, da_at, a_log_at];
        let arguments = [&with_states[..], &self.parameters, &rest].concat();
        // SAFETY: the nodes name only rows of the batch, and states that the sweeps have written.
        unsafe { stream.launch(c"delta_decay_backward", grid, &arguments) };
        DeltaGradients { inputs: [dq, dk, dv, da, db].into(), a_log_rows }
    }

    /// Each value head's parts of the gradients of the queries and of the keys. `first_arguments` are the
    /// kernel's, and `from` has `dy`, `δ` and `dm`.
    fn sweep_rows(&self, first_arguments: &[u64], from: [&Buffer; 3]) -> [Buffer; 2] {
        let stream = &self.gpu.stream;
        let DeltaHeads { key_dim, value_dim, .. } = self.heads;
        let mut products = [(); 2].map(|()| self.gpu.scratch(self.x.a.len() * key_dim));
        let [dy, delta, drecalled] = from.map(|own| stream.values(own.view()));
        let [of_q, of_k] = products.each_mut().map(|own| stream.write(own));
        let arguments = [first_arguments, &words![dy, delta, drecalled, of_q, of_k]].concat();
        let values = 8 * key_dim + 6 * value_dim;
        let sweep = Sweep { columns: key_dim, vectors: 3, products: 8, values };
        let grid = self.grid(0..self.scan.nodes().len(), &sweep);
        // SAFETY: the nodes name only rows of the batch, and states that the earlier sweeps have written.
        unsafe { stream.launch(c"delta_sweep_rows", grid, &arguments) };
        products
    }
}
