//! What the check runs of the grouped GEMMs.

use rollgraph_device::{DType, Device, KernelShape, Routing};

use super::cases::{Outputs, random, read};

/// The first expert gets more than one tile's rows, the second none, and the third a few.
const SLOTS: [usize; 3] = [67, 0, 5];

pub(super) fn grouped_gemms(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let KernelShape::Experts { inputs, outputs } = *shape else { return Ok(Vec::new()) };
    let dtype = device.storage_dtype();
    let routing = Routing { experts: SLOTS.len(), top_k: 1, normalize: true };
    let choices = SLOTS.iter().enumerate().flat_map(|(expert, slots)| vec![expert as f32; *slots]);
    let choices = device.upload(&Vec::from_iter(choices));
    let groups = device.group_by_expert(routing, choices.matrix(1), 0..routing.experts);
    let x = random(device, 0, groups.slots * inputs, dtype);
    let dy = random(device, 1, groups.slots * outputs, dtype);
    let w = random(device, 2, routing.experts * outputs * inputs, dtype);
    let mut dx = random(device, 3, x.len(), dtype);
    let mut dw = random(device, 4, w.len(), DType::F32);
    let y = device.grouped_linear(&groups, x.matrix(inputs), &[w.matrix(inputs)]);
    device.grouped_input_gradient(&groups, dy.matrix(outputs), w.matrix(inputs), &mut dx, true);
    device.grouped_weight_gradient(&groups, dy.matrix(outputs), x.matrix(inputs), &mut dw);
    read(device, [&y[0], &dx, &dw])
}
