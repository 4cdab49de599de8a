//! Cases for the fused kernels, at widths that suit 16-byte loads and at one that does not. A device
//! that has none runs the ops that they stand for.

use rollgraph_device::{
    Activation, Buffer, Columns, DType, Device, NormKind, NormParams, PackedPart, Rotary, View,
    bf16_bits,
};
use rollgraph_error::Result;

use crate::values::{noise, random, read};

type Outputs = Result<Vec<Vec<f32>>>;

/// Fills `buffer` with values that bf16 holds exactly, so that every device starts from the same.
fn filled(device: &dyn Device, seed: usize, mut buffer: Buffer) -> Buffer {
    let rounded = |value: f32| f32::from_bits(u32::from(bf16_bits(value)) << 16);
    let values = Vec::from_iter(noise(seed, buffer.len()).into_iter().map(rounded));
    device.write(&mut buffer, &values);
    buffer
}

fn stored(device: &dyn Device, seed: usize, len: usize) -> Buffer {
    filled(device, seed, device.scratch_of(len, device.storage_dtype()))
}

/// `parts`, which have `rows` each, side by side.
fn packed(device: &dyn Device, parts: &[Buffer], rows: usize) -> Buffer {
    let len = parts.iter().map(Buffer::len).sum();
    let mut packed = device.scratch_of(len, parts[0].dtype());
    let mut start = 0;
    for part in parts {
        device.copy(part.matrix(part.len() / rows), &mut packed, start, len / rows);
        start += part.len() / rows;
    }
    packed
}

/// A residual sum and its norm, forward and backward.
pub(crate) fn norms(device: &dyn Device) -> Outputs {
    let mut buffers = Vec::new();
    for (rows, width, kind) in [
        (37, 24, NormKind::Layer),
        (3, 1160, NormKind::RmsZeroCentered),
        (2, 520, NormKind::Layer),
        (5, 50, NormKind::Rms),
    ] {
        let [weight, mut dweight] = [0, 1].map(|seed| random(device, seed, width));
        let [mut x, mut dx] = [2, 3].map(|seed| random(device, seed, rows * width));
        let [branch, mut dy] = [4, 5].map(|seed| stored(device, seed, rows * width));
        let norm = NormParams { weight: weight.view(), epsilon: 0.01, kind };
        if let Some(fused) = device.fused() {
            let [sum, y] = fused.sum_and_norm(norm, &branch, &x);
            fused.add_norm_gradients(norm, &sum, dy, &mut dx, Some(&mut dweight));
            buffers.extend([sum, y, dx, dweight]);
        } else {
            device.add(&mut x, branch.view());
            let y = device.norm(norm, &x);
            device.norm_backward(norm, &x, &mut dy, &mut dweight);
            device.add(&mut dx, dy.view());
            buffers.extend([x, y, dx, dweight]);
        }
    }
    read(device, &buffers)
}

pub(crate) fn activations(device: &dyn Device) -> Outputs {
    let rows = 7;
    let mut buffers = Vec::new();
    for (width, f) in [(328, Activation::Silu), (40, Activation::GeluTanh), (13, Activation::Silu)]
    {
        let mut inputs = [0, 1].map(|seed| stored(device, seed, rows * width));
        device.scale(&mut inputs[1], 4.0);
        let mut dy = stored(device, 2, rows * width);
        if let Some(fused) = device.fused() {
            let mut both = packed(device, &inputs, rows);
            buffers.push(fused.activate_packed(f, &both, width));
            fused.activate_packed_backward(f, &mut both, width, &mut dy);
            buffers.extend([both, dy]);
        } else {
            let [up, gate] = &mut inputs;
            buffers.push(device.activate(f, Some(gate), up));
            device.activate_backward(f, Some(gate), up, &mut dy);
            buffers.extend([packed(device, &inputs, rows), dy]);
        }
    }
    read(device, &buffers)
}

/// Three modules that read one input, with biases on two and the rotary embedding on two, both ways.
pub(crate) fn projections(device: &dyn Device) -> Outputs {
    let rows = 5;
    let inputs = 24;
    let mut buffers = Vec::new();
    for (heads, head_dim, turned) in [(66, 32, 32), (3, 48, 16), (2, 12, 12)] {
        let parts = [(heads, true), (1, true), (1, false)]
            .map(|(heads, is_rotated)| PackedPart { width: heads * head_dim, is_rotated });
        let lens = parts.map(|part| part.width * inputs);
        let weights = match device.fused() {
            Some(fused) => fused.adjacent(&lens, device.storage_dtype()),
            None => lens.map(|len| device.scratch_of(len, DType::F32)).into(),
        };
        let weights = Vec::from_iter((0..).zip(weights).map(|(seed, w)| filled(device, seed, w)));
        let weights = Vec::from_iter(weights.iter().map(|w| w.matrix(inputs)));
        let x = stored(device, 3, rows * inputs);
        let angles = device.angles(&noise(4, turned / 2), &[0, 1, 2, 30, 700]);
        let rotary = Rotary { angles: angles.matrix(turned), head_dim };
        let mut biases =
            [0, 1, 2].map(|at| (at != 1).then(|| random(device, 5 + at, parts[at].width)));
        let views = biases.each_ref().map(|bias| bias.as_ref().map(Buffer::view));
        buffers.extend(project(device, x.matrix(inputs), &weights, &parts, &views, rotary));

        let mut dys = parts.map(|part| stored(device, 8, rows * part.width));
        let mut dx = device.cleared(x.len());
        if let Some(fused) = device.fused() {
            let dbiases = biases.iter_mut().map(Option::as_mut).collect();
            let dy = fused.pack_gradients(&dys.each_ref(), &parts, dbiases, Some(rotary));
            dx = fused.packed_input_gradient(dy.matrix(dy.len() / rows), &weights);
        } else {
            for (((dy, part), dbias), w) in dys.iter_mut().zip(parts).zip(&mut biases).zip(&weights)
            {
                if part.is_rotated {
                    device.rotate(dy, rotary.angles, head_dim, -1.0);
                }
                dbias.iter_mut().for_each(|dbias| device.add_rows(dbias, dy));
                device.linear_input_gradient(dy.matrix(part.width), *w, &mut dx, true);
            }
        }
        buffers.extend(biases.into_iter().flatten().chain([dx]));
    }
    read(device, &buffers)
}

fn project(
    device: &dyn Device,
    x: View,
    weights: &[View],
    parts: &[PackedPart],
    biases: &[Option<View>],
    rotary: Rotary,
) -> Vec<Buffer> {
    if let Some(fused) = device.fused() {
        let width = parts.iter().map(|part| part.width).sum();
        let mut y = device.scratch_of(x.rows() * width, device.storage_dtype());
        fused.packed_linear(x, weights, Columns { matrix: &mut y, width, cols: 0..width }, false);
        return fused.unpack(&y, parts, biases, Some(rotary));
    }
    let mut ys = device.linear(x, weights);
    for ((y, part), bias) in ys.iter_mut().zip(parts).zip(biases) {
        bias.iter().for_each(|bias| device.add_bias(y, *bias));
        if part.is_rotated {
            device.rotate(y, rotary.angles, rotary.head_dim, 1.0);
        }
    }
    ys
}
