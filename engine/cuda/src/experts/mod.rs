//! Mixtures of experts. Only the GPU knows how many slots each expert has, so matrices have a row for
//! every choice, and kernels leave the unused ones alone.

mod gemm;

use std::ops::Range;

use rollgraph_device::{
    Buffer, DType, Device, ExpertGroups, ExpertKernels, Glu, Routed, RouterPenalty, Routing, View,
};

use self::gemm::{GroupedGemm, Mode};
use crate::dtypes::{Values, WIDE, suits_wide_loads};
use crate::gpu::Gpu;
use crate::stream::words;
use crate::{Address, Cost, Grid};

/// The kernels count choices in floats.
const CHOICES_MAX: usize = 1 << 24;

/// The kernels' `Routing`, and the number of tokens that `logits` are for.
fn routing_words(routing: Routing, logits: &Buffer) -> ([u64; 3], usize) {
    let Routing { experts, top_k, normalize } = routing;
    assert!((1..=experts).contains(&top_k), "a token chooses some of the experts");
    (words![experts, top_k, normalize], logits.matrix(experts).rows())
}

/// The bytes of the rows of `matrices` whose slots are likely to be in use.
fn used_bytes(groups: &ExpertGroups, matrices: &[&Buffer]) -> usize {
    let used = |own: &&Buffer| own.dtype().bytes(own.len() / groups.slots * groups.expected_slots);
    matrices.iter().map(used).sum()
}

impl Gpu {
    /// The kernels' `Groups`.
    fn groups_words(&self, groups: &ExpertGroups) -> [u64; 3] {
        let ExpertGroups { experts, choices, slots, table, .. } = groups;
        assert!(slots == choices && table.len() == experts + 1 + 2 * choices, "shapes disagree");
        words![self.stream.read(table), *experts, *choices]
    }

    /// The arguments that both kernels of the gated linear unit start with, and the length of a row.
    fn glu_words(
        &self,
        groups: &ExpertGroups,
        glu: Glu,
        matrices: [&Buffer; 3],
        weights: &Buffer,
    ) -> (Vec<u64>, usize) {
        let cols = matrices[0].len() / groups.slots;
        let fits = matrices.iter().all(|matrix| matrix.len() == groups.slots * cols);
        assert!(fits && weights.len() == groups.slots, "shapes disagree");
        let glu = glu.coefficients();
        let glu = words![glu.linear, glu.cubic, glu.offset, glu.limit];
        ([&self.groups_words(groups)[..], &glu].concat(), cols)
    }

    /// The arguments of `dispatch_rows` or `combine_rows`, between slots and `rows` rows of `cols`.
    fn move_words(
        &self,
        groups: &ExpertGroups,
        [to, from]: [Values; 2],
        [rows, cols]: [usize; 2],
    ) -> (Vec<u64>, usize) {
        assert!(rows > 0 && groups.choices.is_multiple_of(rows), "shapes disagree");
        let is_wide = suits_wide_loads(&[to, from], &[cols]);
        let rest = words![to, from, cols, groups.choices / rows, is_wide];
        let threads = if is_wide { cols / WIDE } else { cols };
        ([&self.groups_words(groups)[..], &rest].concat(), threads)
    }
}

impl ExpertKernels for Gpu {
    fn route(&self, routing: Routing, logits: &mut Buffer, replayed: Option<View>) -> Routed {
        let stream = &self.stream;
        let (first, tokens) = routing_words(routing, logits);
        let fits = |given: View| [given.rows(), given.cols()] == [tokens, routing.top_k];
        assert!(replayed.is_none_or(fits), "shapes disagree");
        let mut weights = self.scratch(tokens * routing.top_k);
        let mut choices = self.scratch(tokens * routing.top_k);
        let cost = Cost::of(&[logits.view(), logits.view(), weights.view(), choices.view()]);
        let given: Address = replayed.map_or(0, |given| stream.start(given));
        let stride = replayed.map_or(0, View::stride);
        let outputs = [logits, &mut weights, &mut choices].map(|buffer| stream.write(buffer));
        let arguments = [first, outputs, words![given, stride, tokens]].concat();
        // SAFETY: each buffer has a row for each token, and replayed experts were once chosen.
        unsafe { stream.launch(c"route_tokens", Grid::warps(tokens).costing(cost), &arguments) };
        Routed { weights, choices }
    }

    fn route_backward(
        &self,
        routing: Routing,
        logits: &mut Buffer,
        choices: &Buffer,
        dweights: &Buffer,
        penalty: Option<RouterPenalty>,
    ) {
        let stream = &self.stream;
        let (first, tokens) = routing_words(routing, logits);
        let penalty = penalty.map(|own| [own.token_weights, own.expert_weights]);
        assert!([choices.len(), dweights.len()] == [tokens * routing.top_k; 2], "shapes disagree");
        assert!(penalty.is_none_or(|own| own.map(Buffer::len) == [tokens, routing.experts]));
        let cost = Cost::of(&[logits.view(), logits.view(), choices.view(), dweights.view()]);
        let [by_token, by_expert] = penalty.map_or([0; 2], |own| own.map(|own| stream.read(own)));
        let inputs =
            words![stream.write(logits), stream.read(choices), stream.values(dweights.view())];
        let arguments = [first, inputs, words![by_token, by_expert, tokens]].concat();
        // SAFETY: each buffer has a row for each token, or a value for each expert.
        unsafe { stream.launch(c"route_backward", Grid::warps(tokens).costing(cost), &arguments) };
    }

    fn group_by_expert(&self, routing: Routing, choices: View, own: Range<usize>) -> ExpertGroups {
        let count = choices.len();
        assert!((1..=CHOICES_MAX).contains(&count) && !own.is_empty(), "there is nothing to sort");
        let groups = ExpertGroups {
            experts: own.len(),
            choices: count,
            slots: count,
            expected_slots: (count * own.len()).div_ceil(routing.experts),
            table: self.scratch(own.len() + 1 + 2 * count),
        };
        let threads = count.next_multiple_of(32).min(256);
        let grid = Grid::new([own.len(), 1], threads, (32 + threads) * size_of::<f32>());
        let grid = grid.costing(Cost::bytes(own.len() * DType::F32.bytes(count)));
        let rest = words![self.stream.dense(choices), own.start];
        let arguments = [&self.groups_words(&groups)[..], &rest].concat();
        // SAFETY: the table has room for every choice, and nothing else has it yet.
        unsafe { self.stream.launch(c"group_choices", grid, &arguments) };
        groups
    }

    fn dispatch(&self, groups: &ExpertGroups, x: View) -> Buffer {
        let stream = &self.stream;
        let dtype = if x.cols() == 1 { DType::F32 } else { self.storage_dtype() };
        let mut to = self.scratch_of(groups.slots * x.cols(), dtype);
        let operands = [stream.values_mut(&mut to), stream.dense_values(x)];
        let (arguments, threads) = self.move_words(groups, operands, [x.rows(), x.cols()]);
        let read = x.dtype().bytes(groups.expected_slots * x.cols());
        let cost = Cost::bytes(read + used_bytes(groups, &[&to]));
        let grid = Grid::rows(groups.slots, threads).costing(cost);
        // SAFETY: `to` has a row for each slot, and `x` one for each choice or token.
        unsafe { stream.launch(c"dispatch_rows", grid, &arguments) };
        to
    }

    fn combine(&self, groups: &ExpertGroups, x: View, rows: usize) -> Buffer {
        assert_eq!(x.rows(), groups.slots);
        let stream = &self.stream;
        let mut to = self.scratch(rows * x.cols());
        let operands = [stream.values_mut(&mut to), stream.dense_values(x)];
        let (arguments, threads) = self.move_words(groups, operands, [rows, x.cols()]);
        let read = x.dtype().bytes(groups.expected_slots * x.cols());
        let grid =
            Grid::rows(rows, threads).costing(Cost::bytes(read + DType::F32.bytes(to.len())));
        // SAFETY: `x` has a row for each slot, and `to` one for each block.
        unsafe { stream.launch(c"combine_rows", grid, &arguments) };
        to
    }

    fn slot_ones(&self, groups: &ExpertGroups) -> Buffer {
        let mut ones = self.scratch(groups.slots);
        let grid = Grid::values(groups.slots).costing(Cost::of(&[ones.view()]));
        let arguments = words![self.stream.write(&mut ones), groups.slots];
        // SAFETY: the buffer has that many values.
        unsafe { self.stream.launch(c"fill_ones", grid, &arguments) };
        ones
    }

    fn grouped_linear(&self, groups: &ExpertGroups, x: View, weights: &[View]) -> Vec<Buffer> {
        let output = |w: &View| {
            let len = groups.slots * (w.rows() / groups.experts);
            let mut y = self.scratch_of(len, self.storage_dtype());
            let gemm = GroupedGemm { mode: Mode::Forward, groups, left: x, right: *w, add: false };
            self.grouped_gemm(gemm, &mut y);
            y
        };
        weights.iter().map(output).collect()
    }

    fn grouped_linear_add(&self, groups: &ExpertGroups, x: View, w: View, y: &mut Buffer) {
        let gemm = GroupedGemm { mode: Mode::Forward, groups, left: x, right: w, add: true };
        self.grouped_gemm(gemm, y);
    }

    fn grouped_input_gradient(
        &self,
        groups: &ExpertGroups,
        dy: View,
        w: View,
        dx: &mut Buffer,
        add: bool,
    ) {
        let gemm = GroupedGemm { mode: Mode::InputGradient, groups, left: dy, right: w, add };
        self.grouped_gemm(gemm, dx);
    }

    fn grouped_weight_gradient(&self, groups: &ExpertGroups, dy: View, x: View, dw: &mut Buffer) {
        let gemm =
            GroupedGemm { mode: Mode::WeightGradient, groups, left: dy, right: x, add: true };
        self.grouped_gemm(gemm, dw);
    }

    fn weighted_glu(
        &self,
        groups: &ExpertGroups,
        glu: Glu,
        [gate, up]: [&Buffer; 2],
        weights: &Buffer,
    ) -> Buffer {
        let stream = &self.stream;
        let mut y = self.scratch_of(up.len(), self.storage_dtype());
        let (mut arguments, cols) = self.glu_words(groups, glu, [&y, gate, up], weights);
        let cost = Cost::bytes(used_bytes(groups, &[&y, gate, up]));
        let [gate, up, weights] = [gate, up, weights].map(|own| stream.values(own.view()));
        arguments.extend(words![stream.values_mut(&mut y), gate, up, weights, cols]);
        let grid = Grid::rows(groups.slots, cols).costing(cost);
        // SAFETY: each buffer has a row for each slot.
        unsafe { stream.launch(c"weighted_glu", grid, &arguments) };
        y
    }

    fn weighted_glu_backward(
        &self,
        groups: &ExpertGroups,
        glu: Glu,
        [gate, up]: [&mut Buffer; 2],
        weights: &Buffer,
        dy: &mut Buffer,
    ) -> Buffer {
        let stream = &self.stream;
        let (mut arguments, cols) = self.glu_words(groups, glu, [dy, gate, up], weights);
        let cost = Cost::bytes(2 * used_bytes(groups, &[dy, gate, up]));
        let mut dweights = self.scratch(groups.slots);
        let [dy, gate, up] = [dy, gate, up].map(|own| stream.values_mut(own));
        let weights = stream.values(weights.view());
        arguments.extend(words![dy, gate, up, weights, cols, stream.write(&mut dweights)]);
        let grid = Grid::rows(groups.slots, cols).costing(cost);
        // SAFETY: each buffer has a row for each slot.
        unsafe { stream.launch(c"weighted_glu_backward", grid, &arguments) };
        dweights
    }

    fn gate_rows(&self, x: &mut Buffer, logits: &Buffer) {
        let stream = &self.stream;
        let cols = x.len() / logits.len().max(1);
        assert_eq!(x.len(), logits.len() * cols);
        let grid = Grid::rows(logits.len(), cols).costing(Cost::of(&[x.view(), x.view()]));
        let arguments = words![stream.values_mut(x), stream.values(logits.view()), cols];
        // SAFETY: there is a row and a logit for each block.
        unsafe { stream.launch(c"gate_rows", grid, &arguments) };
    }

    fn gate_rows_backward(&self, x: &Buffer, logits: &Buffer, d: &mut Buffer) -> Buffer {
        let stream = &self.stream;
        let cols = x.len() / logits.len().max(1);
        assert!([x.len(), d.len()] == [logits.len() * cols; 2], "shapes disagree");
        let grid =
            Grid::rows(logits.len(), cols).costing(Cost::of(&[x.view(), d.view(), d.view()]));
        let mut dlogits = self.scratch(logits.len());
        let [x, logits] = [x, logits].map(|own| stream.values(own.view()));
        let arguments = words![x, logits, stream.values_mut(d), stream.write(&mut dlogits), cols];
        // SAFETY: each buffer has a row or a value for each block.
        unsafe { stream.launch(c"gate_rows_backward", grid, &arguments) };
        dlogits
    }
}
