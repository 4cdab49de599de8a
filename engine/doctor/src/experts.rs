//! The cases for the kernels of a mixture of experts.

use rollgraph_device::{Activation, Buffer, Device, ExpertGroups, Glu, RouterPenalty, Routing};
use rollgraph_error::Result;

use crate::values::{noise, random, read};

/// More choices than a warp has lanes, and then a usual number.
pub(crate) fn routers(device: &dyn Device) -> Result<Vec<Vec<f32>>> {
    let tokens = 9;
    let mut buffers = Vec::new();
    for (experts, top_k, normalize) in [(70, 35, true), (37, 3, false)] {
        let routing = Routing { experts, top_k, normalize };
        let mut logits = noise(0, tokens * experts);
        // The first token's logits all tie, and every third token is replayed.
        logits[..experts].fill(0.5);
        let replayed = |at: usize| if at / top_k % 3 == 1 { (at % experts) as f32 } else { -1.0 };
        let replayed = device.upload(&Vec::from_iter((0..tokens * top_k).map(replayed)));
        let mut probabilities = device.upload(&logits);
        let routed = device.route(routing, &mut probabilities, Some(replayed.matrix(top_k)));
        let dweights = random(device, 1, tokens * top_k);
        let token_weights = &random(device, 2, tokens);
        let expert_weights = &random(device, 3, experts);
        for penalty in [None, Some(RouterPenalty { token_weights, expert_weights })] {
            let mut d = device.upload(&logits);
            device.route_backward(routing, &mut d, &routed.choices, &dweights, penalty);
            buffers.push(d);
        }
        buffers.extend([probabilities, routed.weights, routed.choices]);
    }
    read(device, &buffers)
}

const TOKENS: usize = 70;

/// Three of five experts. The first has every token, the second has none, and the third has some.
fn groups(device: &dyn Device) -> ExpertGroups {
    let choices = (0..TOKENS).flat_map(|token| [[0.0, 3.0, 4.0][token % 3], 1.0]);
    let choices = device.upload(&Vec::from_iter(choices));
    let routing = Routing { experts: 5, top_k: 2, normalize: true };
    device.group_by_expert(routing, choices.matrix(2), 1..4)
}

/// Random rows in the slots of `groups`.
fn slots(device: &dyn Device, groups: &ExpertGroups, seed: usize, cols: usize) -> Buffer {
    device.dispatch(groups, random(device, seed, groups.choices * cols).matrix(cols))
}

/// Each choice's row of `slots`, which leaves out any slots that are not in use.
fn by_choice(device: &dyn Device, groups: &ExpertGroups, slots: &Buffer) -> Buffer {
    device.combine(groups, slots.matrix(slots.len() / groups.slots), groups.choices)
}

/// Sizes that tensor cores take, and odd ones.
pub(crate) fn gemms(device: &dyn Device) -> Result<Vec<Vec<f32>>> {
    let groups = &groups(device);
    let mut buffers = Vec::new();
    for (inputs, outputs) in [(72, 136), (19, 67)] {
        let x = device.dispatch(groups, random(device, 0, TOKENS * inputs).matrix(inputs));
        let x = x.matrix(inputs);
        let dy = slots(device, groups, 1, outputs);
        let dy = dy.matrix(outputs);
        let w = random(device, 2, groups.experts * outputs * inputs);
        let w = w.matrix(inputs);
        let mut y = device.grouped_linear(groups, x, &[w]).swap_remove(0);
        device.grouped_linear_add(groups, x, w, &mut y);
        let mut dx = slots(device, groups, 3, inputs);
        let mut dw = random(device, 4, w.len());
        device.grouped_input_gradient(groups, dy, w, &mut dx, true);
        device.grouped_weight_gradient(groups, dy, x, &mut dw);
        let y = device.combine(groups, y.matrix(outputs), TOKENS);
        buffers.extend([y, by_choice(device, groups, &dx), dw]);
    }
    read(device, &buffers)
}

pub(crate) fn gates(device: &dyn Device) -> Result<Vec<Vec<f32>>> {
    let groups = &groups(device);
    let width = 37;
    let mut buffers = vec![by_choice(device, groups, &device.slot_ones(groups))];
    // The limit is exact in bf16, and between two inputs that are.
    for glu in [Glu::Plain(Activation::GeluTanh), Glu::Clamped { alpha: 1.7, limit: 0.5 }] {
        let coarse = |seed| {
            let values = noise(seed, groups.choices * width).into_iter();
            let values = Vec::from_iter(values.map(|value| (value * 64.0).round() / 64.0));
            device.dispatch(groups, device.upload(&values).matrix(width))
        };
        let [mut gate, mut up, mut dy] = [0, 1, 2].map(coarse);
        let weights = slots(device, groups, 3, 1);
        let y = device.weighted_glu(groups, glu, [&gate, &up], &weights);
        let both = [&mut gate, &mut up];
        let dweights = device.weighted_glu_backward(groups, glu, both, &weights, &mut dy);
        buffers.extend([y, gate, up, dy, dweights].map(|own| by_choice(device, groups, &own)));
    }
    let logits = random(device, 4, 3);
    let mut x = random(device, 5, 3 * 300);
    let mut d = random(device, 6, 3 * 300);
    let dlogits = device.gate_rows_backward(&x, &logits, &mut d);
    device.gate_rows(&mut x, &logits);
    buffers.extend([x, d, dlogits]);
    read(device, &buffers)
}
