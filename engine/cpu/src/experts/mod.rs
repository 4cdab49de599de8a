//! Mixtures of experts. Each slot's row comes from the batch-invariant GEMMs, and a token adds up its
//! slots in the order of its choices, so a token's result does not depend on its batch.

mod gates;
mod gemm;
mod router;

use std::ops::Range;

use rollgraph_device::{
    Buffer, Device, ExpertGroups, ExpertKernels, Glu, Routed, RouterPenalty, Routing, View,
};

use crate::device::{mat, values_mut, values_of};
use crate::{Cpu, rows, rows_per_task};

/// The slot of a choice of another device's expert.
const NO_SLOT: u32 = u32::MAX;

/// The three parts of an [`ExpertGroups`]' table.
struct Table<'a> {
    starts: &'a [u32],
    slot_of: &'a [u32],
    choice_of: &'a [u32],
}

impl<'a> Table<'a> {
    fn of(groups: &'a ExpertGroups) -> Self {
        let words: &[u32] = bytemuck::cast_slice(values_of(&groups.table));
        let (starts, rest) = words.split_at(groups.experts + 1);
        let (slot_of, choice_of) = rest.split_at(groups.choices);
        Self { starts, slot_of, choice_of: &choice_of[..groups.slots] }
    }

    /// Each expert's slots.
    fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        self.starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }
}

impl ExpertKernels for Cpu {
    fn route(&self, routing: Routing, logits: &mut Buffer, replayed: Option<View>) -> Routed {
        let len = logits.len() / routing.experts * routing.top_k;
        let mut weights = self.scratch(len);
        let mut choices = self.scratch(len);
        let outputs = [values_mut(&mut weights), values_mut(&mut choices)];
        self.choose_experts(routing, values_mut(logits), replayed.map(mat), outputs);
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
        let penalty = penalty.map(|own| [own.token_weights, own.expert_weights].map(values_of));
        let logits = values_mut(logits);
        self.router_gradient(routing, logits, values_of(choices), values_of(dweights), penalty);
    }

    fn group_by_expert(&self, _: Routing, choices: View, own: Range<usize>) -> ExpertGroups {
        let choices = mat(choices).dense();
        let experts = own.len();
        let mut table = self.scratch(experts + 1 + 2 * choices.len());
        let words: &mut [u32] = bytemuck::cast_slice_mut(values_mut(&mut table));
        let (starts, rest) = words.split_at_mut(experts + 1);
        let (slot_of, choice_of) = rest.split_at_mut(choices.len());
        let local = |choice: &f32| {
            let expert = *choice as usize;
            own.contains(&expert).then(|| expert - own.start)
        };
        starts.fill(0);
        choices.iter().filter_map(local).for_each(|expert| starts[expert + 1] += 1);
        for expert in 0..experts {
            starts[expert + 1] += starts[expert];
        }
        let mut next = starts.to_vec();
        for (index, (choice, slot)) in choices.iter().zip(slot_of).enumerate() {
            *slot = NO_SLOT;
            if let Some(expert) = local(choice) {
                *slot = next[expert];
                choice_of[*slot as usize] = index as u32;
                next[expert] += 1;
            }
        }
        let slots = starts[experts] as usize;
        ExpertGroups { experts, choices: choices.len(), slots, expected_slots: slots, table }
    }

    fn dispatch(&self, groups: &ExpertGroups, x: View) -> Buffer {
        let choices_per_row = groups.choices / x.rows();
        let mut dispatched = self.scratch(groups.slots * x.cols());
        let x = mat(x);
        let row_of = |choice: &u32| x.row(*choice as usize / choices_per_row);
        let rows = Vec::from_iter(Table::of(groups).choice_of.iter().map(row_of));
        self.copy_rows(&rows, values_mut(&mut dispatched));
        dispatched
    }

    fn combine(&self, groups: &ExpertGroups, x: View, rows: usize) -> Buffer {
        let cols = x.cols();
        let choices_per_row = groups.choices / rows;
        let task = rows_per_task(cols * choices_per_row);
        let mut sums = self.scratch(rows * cols);
        let slots = Table::of(groups).slot_of.chunks(task * choices_per_row);
        let x = mat(x);
        self.each(
            values_mut(&mut sums).chunks_mut(task * cols).zip(slots),
            #[inline(always)]
            |(sums, slots)| {
                for (sum, slots) in sums.chunks_mut(cols).zip(slots.chunks(choices_per_row)) {
                    sum.fill(0.0);
                    for slot in slots.iter().filter(|slot| **slot != NO_SLOT) {
                        rows::add(sum, x.row(*slot as usize));
                    }
                }
            },
        );
        sums
    }

    fn slot_ones(&self, groups: &ExpertGroups) -> Buffer {
        let mut ones = self.scratch(groups.slots);
        values_mut(&mut ones).fill(1.0);
        ones
    }

    fn grouped_linear(&self, groups: &ExpertGroups, x: View, weights: &[View]) -> Vec<Buffer> {
        let output = |w: &View| self.scratch(groups.slots * (w.rows() / groups.experts));
        let mut ys = Vec::from_iter(weights.iter().map(output));
        self.experts_forward(groups, mat(x), weights, &mut ys);
        ys
    }

    fn grouped_linear_add(&self, groups: &ExpertGroups, x: View, w: View, y: &mut Buffer) {
        self.add(values_mut(y), values_of(&self.grouped_linear(groups, x, &[w])[0]));
    }

    fn grouped_input_gradient(
        &self,
        groups: &ExpertGroups,
        dy: View,
        w: View,
        dx: &mut Buffer,
        add: bool,
    ) {
        self.experts_input_gradient(groups, mat(dy), w, values_mut(dx), add);
    }

    fn grouped_weight_gradient(&self, groups: &ExpertGroups, dy: View, x: View, dw: &mut Buffer) {
        self.experts_weight_gradient(groups, mat(dy), mat(x), values_mut(dw));
    }

    fn weighted_glu(
        &self,
        _: &ExpertGroups,
        glu: Glu,
        gate_and_up: [&Buffer; 2],
        weights: &Buffer,
    ) -> Buffer {
        let mut y = self.scratch(gate_and_up[0].len());
        let inputs = gate_and_up.map(values_of);
        self.glu(glu.coefficients(), inputs, values_of(weights), values_mut(&mut y));
        y
    }

    fn weighted_glu_backward(
        &self,
        _: &ExpertGroups,
        glu: Glu,
        gate_and_up: [&mut Buffer; 2],
        weights: &Buffer,
        dy: &mut Buffer,
    ) -> Buffer {
        let mut dweights = <dyn Device>::dense(self, weights.view());
        let inputs = gate_and_up.map(values_mut);
        self.glu_backward(glu.coefficients(), inputs, values_mut(&mut dweights), values_mut(dy));
        dweights
    }

    fn gate_rows(&self, x: &mut Buffer, logits: &Buffer) {
        self.sigmoid_rows(values_mut(x), values_of(logits));
    }

    fn gate_rows_backward(&self, x: &Buffer, logits: &Buffer, d: &mut Buffer) -> Buffer {
        let mut dlogits = <dyn Device>::dense(self, logits.view());
        self.sigmoid_rows_backward(values_of(x), values_mut(&mut dlogits), values_mut(d));
        dlogits
    }
}
