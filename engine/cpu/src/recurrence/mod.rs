//! The kernels of recurrent layers, as the device offers them.

mod convolution;
mod delta_backward;
mod delta_rule;
mod panel;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rollgraph_device::{
    Buffer, DeltaGradients, DeltaInputs, DeltaRule, Device, DeviceScan, KeptState,
    RecurrentKernels, Scan, View,
};

use self::delta_rule::{Output, Prepared};
use crate::Cpu;
use crate::device::{mat, values_mut, values_of};
use crate::math::sigmoid;
use crate::pool::lock;

const TASK_VALUES: usize = 8192;

/// Calls `run` with a `range` of each of the kept states of `scan`.
fn with_states(scan: &DeviceScan, range: Range<usize>, run: impl FnOnce(Vec<&mut [f32]>)) {
    let mut guards = Vec::from_iter(scan.states.iter().map(|state| lock(state)));
    run(guards.iter_mut().map(|state| &mut values_mut(state)[range.clone()]).collect());
}

impl Cpu {
    fn prepared<'a>(
        &self,
        scan: &Scan,
        rule: DeltaRule,
        x: DeltaInputs<&'a Buffer>,
    ) -> Prepared<'a> {
        x.check(rule, scan.rows());
        let [a_log, dt_bias] = [rule.a_log, rule.dt_bias].map(|view| mat(view).dense());
        Prepared::new(self, rule.heads, a_log, dt_bias, x.map(values_of))
    }
}

impl RecurrentKernels for Cpu {
    fn upload_scan(&self, scan: Scan, states: Vec<KeptState>) -> DeviceScan {
        assert_eq!(states.len(), scan.kept_states());
        DeviceScan { scan, states, tables: Box::new(()) }
    }

    fn causal_conv(
        &self,
        scan: &DeviceScan,
        state_start: usize,
        weight: View,
        x: &Buffer,
    ) -> Buffer {
        let mut y = self.scratch(x.len());
        let range = state_start..state_start + weight.len() - weight.rows();
        with_states(scan, range, |states| {
            self.convolve(&scan.scan, mat(weight), values_of(x), states, values_mut(&mut y));
        });
        y
    }

    fn causal_conv_backward(
        &self,
        scan: &DeviceScan,
        weight: View,
        x: &Buffer,
        dy: &Buffer,
        dweight: Option<&mut Buffer>,
    ) -> Buffer {
        let [x, dy] = [x, dy].map(values_of);
        self.convolve_backward(&scan.scan, mat(weight), x, dy, dweight.map(values_mut)).into()
    }

    fn delta_rule(
        &self,
        scan: &DeviceScan,
        state_start: usize,
        rule: DeltaRule,
        x: DeltaInputs<&Buffer>,
    ) -> Buffer {
        let prepared = self.prepared(&scan.scan, rule, x);
        let len = rule.heads.state_len();
        let mut forks = self.memory.scratch(scan.scan.fork_states() * len);
        let mut y = self.scratch(x.v.len());
        with_states(scan, state_start..state_start + len, |kept| {
            let states = kept.into_iter().chain(forks.chunks_exact_mut(len)).collect();
            self.scan_states(&scan.scan, &prepared, states, Output::Result, values_mut(&mut y));
        });
        y
    }

    fn delta_rule_backward(
        &self,
        scan: &DeviceScan,
        rule: DeltaRule,
        x: DeltaInputs<&Buffer>,
        dy: &Buffer,
    ) -> DeltaGradients {
        let prepared = self.prepared(&scan.scan, rule, x);
        let (inputs, a_log_rows) = self.delta_gradients(&scan.scan, &prepared, values_of(dy));
        DeltaGradients { inputs: inputs.map(Buffer::from), a_log_rows: a_log_rows.into() }
    }

    fn sigmoid_gate(&self, x: &Buffer, gate: &Buffer) -> Buffer {
        assert_eq!(x.len(), gate.len());
        let mut y = self.scratch(x.len());
        let [x, gate] = [x, gate].map(|values| values_of(values).chunks(TASK_VALUES));
        self.each(
            values_mut(&mut y).chunks_mut(TASK_VALUES).zip(x).zip(gate),
            #[inline(always)]
            |((y, x), gate)| {
                for ((y, x), gate) in y.iter_mut().zip(x).zip(gate) {
                    *y = x * sigmoid(*gate);
                }
            },
        );
        y
    }

    fn sigmoid_gate_backward(&self, x: &Buffer, gate: &Buffer, dy: &Buffer) -> [Buffer; 2] {
        let dx = self.sigmoid_gate(dy, gate);
        let mut dgate = self.scratch(x.len());
        let inputs = [x, gate, &dx].map(|values| values_of(values).chunks(TASK_VALUES));
        let [x, gate, gated_dy] = inputs;
        self.each(
            values_mut(&mut dgate).chunks_mut(TASK_VALUES).zip(x).zip(gate).zip(gated_dy),
            #[inline(always)]
            |(((dgate, x), gate), dx)| {
                for (((dgate, x), gate), dx) in dgate.iter_mut().zip(x).zip(gate).zip(dx) {
                    *dgate = dx * x * sigmoid(-gate);
                }
            },
        );
        [dx, dgate]
    }
}
