//! Cases for the kernels of recurrent layers.

use std::sync::{Arc, Mutex};

use rollgraph_device::{
    After, Buffer, DeltaHeads, DeltaInputs, DeltaRule, Device, DeviceScan, Run, Scan,
};
use rollgraph_error::Result;

use crate::values::{random, read};

pub(crate) const NARROW: DeltaHeads = DeltaHeads { keys: 2, group: 2, key_dim: 6, value_dim: 7 };
/// The longest keys that a GPU takes, and values that end within a panel.
pub(crate) const WIDE: DeltaHeads = DeltaHeads { keys: 1, group: 1, key_dim: 128, value_dim: 37 };
const TAPS: usize = 4;
const ROWS: usize = 28;

/// The runs of a batch, with what each continues and where it is stored, if the pass `keeps_states`. The
/// first is longer than a GPU's tile of tokens, and has two children.
fn scan(keeps_states: bool) -> Scan {
    let kept = |state| if keeps_states { After::Kept(state) } else { After::Nothing };
    let runs = [
        (0..19, After::Nothing, None),
        (19..20, After::Run(0), Some(2)),
        (20..23, After::Run(1), None),
        (23..25, After::Run(0), None),
        (25..26, kept(0), Some(0)),
        (26..ROWS, kept(1), Some(3)),
    ];
    let run = |(rows, after, store): (_, _, Option<usize>)| Run {
        rows,
        after,
        store: store.filter(|_| keeps_states),
    };
    Scan::new(&runs.map(run), if keeps_states { 4 } else { 0 }, TAPS)
}

/// The outputs of `forward` in two passes. Devices order a state as they choose, so the states start as
/// zeros, and what the first pass leaves in them shows in the second.
fn through_states(
    device: &dyn Device,
    state_len: usize,
    forward: impl Fn(&DeviceScan) -> Buffer,
) -> [Buffer; 2] {
    let mut states = Vec::from_iter((0..4).map(|_| Arc::new(Mutex::new(device.zeros(state_len)))));
    [(); 2].map(|()| {
        let y = forward(&device.upload_scan(scan(true), states.clone()));
        states.swap(1, 2);
        y
    })
}

pub(crate) fn convolution(device: &dyn Device) -> Result<Vec<Vec<f32>>> {
    let channels = 70;
    let [x, dy] = [0, 1].map(|seed| random(device, seed, ROWS * channels));
    let [weight, mut dweight] = [2, 3].map(|seed| random(device, seed, channels * TAPS));
    let weight = weight.matrix(TAPS);
    let state_len = 5 + channels * (TAPS - 1);
    let ys = through_states(device, state_len, |scan| device.causal_conv(scan, 5, weight, &x));
    let whole = device.upload_scan(scan(false), Vec::new());
    let dx = device.causal_conv_backward(&whole, weight, &x, &dy, Some(&mut dweight));
    read(device, ys.iter().chain([&dx, &dweight]))
}

pub(crate) fn delta_rule(device: &dyn Device, heads: DeltaHeads) -> Result<Vec<Vec<f32>>> {
    let keys = heads.keys * heads.key_dim;
    let widths = [keys, keys, heads.values() * heads.value_dim, heads.values(), heads.values()];
    let x: [Buffer; 5] = std::array::from_fn(|seed| random(device, seed, ROWS * widths[seed]));
    let x = DeltaInputs::from(x.each_ref());
    let [a_log, dt_bias] = [5, 6].map(|seed| random(device, seed, heads.values()));
    let rule = DeltaRule { heads, a_log: a_log.view(), dt_bias: dt_bias.view() };
    let state_len = 5 + heads.state_len();
    let ys = through_states(device, state_len, |scan| device.delta_rule(scan, 5, rule, x));
    let whole = device.upload_scan(scan(false), Vec::new());
    let dx = device.delta_rule_backward(&whole, rule, x, &random(device, 7, x.v.len()));
    read(device, ys.iter().chain(&dx.inputs.into_array()).chain([&dx.a_log_rows]))
}

pub(crate) fn sigmoid_gate(device: &dyn Device) -> Result<Vec<Vec<f32>>> {
    let [x, mut gate, dy] = [0, 1, 2].map(|seed| random(device, seed, 1100));
    device.scale(&mut gate, 8.0);
    let [dx, dgate] = device.sigmoid_gate_backward(&x, &gate, &dy);
    read(device, [&device.sigmoid_gate(&x, &gate), &dx, &dgate])
}
