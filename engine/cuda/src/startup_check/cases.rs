//! What the check runs of the general kernels.

use rollgraph_device::{
    Buffer, DType, Device, FusedKernels, Heads, KernelShape, LogitGradient, NormParams, PackedPart,
    Rotary, SamplingParams, mix,
};
use rollgraph_error::Result;

/// The values of each buffer that a case computes.
pub(super) type Outputs = Result<Vec<Vec<f32>>>;

/// Odd, and more than one thread block takes.
const ROWS: usize = 11;

/// `len` values between −1 and 1 that depend on `seed`.
pub(super) fn random(device: &dyn Device, seed: u64, len: usize, dtype: DType) -> Buffer {
    let values = (0..len as u64).map(|at| f32::from(mix(seed, at) as i16) / 32768.0);
    let mut buffer = device.scratch_of(len, dtype);
    device.write(&mut buffer, &Vec::from_iter(values));
    buffer
}

pub(super) fn read<'a>(
    device: &dyn Device,
    buffers: impl IntoIterator<Item = &'a Buffer>,
) -> Outputs {
    buffers.into_iter().map(|buffer| Ok(device.read(buffer.view())?.into_owned())).collect()
}

fn fused(device: &dyn Device) -> &dyn FusedKernels {
    device.fused().expect("a GPU has fused kernels")
}

/// `ROWS` rows of activations.
fn activations(device: &dyn Device, seed: u64, width: usize) -> Buffer {
    random(device, seed, ROWS * width, device.storage_dtype())
}

pub(super) fn rows(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let KernelShape::Norm { width, .. } = *shape else { return Ok(Vec::new()) };
    let from = activations(device, 0, width);
    let mut to = random(device, 1, 2 * ROWS * width, DType::F32);
    device.copy(from.matrix(width), &mut to, width, 2 * width);
    let rounded = device.cast(to.view(), device.storage_dtype());
    let gathered = device.gather(from.matrix(width), &[Some(ROWS - 1), None, Some(2)]);
    read(device, [&to, &rounded, &gathered, &fused(device).sum(&rounded, &to)])
}

pub(super) fn norm(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let KernelShape::Norm { width, kind } = *shape else { return Ok(Vec::new()) };
    let [weight, mut dweight] = [0, 1].map(|seed| random(device, seed, width, DType::F32));
    let [x, mut dx] = [2, 3].map(|seed| random(device, seed, ROWS * width, DType::F32));
    let [branch, dy, mut in_place] = [4, 5, 6].map(|seed| activations(device, seed, width));
    let norm = NormParams { weight: weight.view(), epsilon: 1e-2, kind };
    let [sum, y] = fused(device).sum_and_norm(norm, &branch, &x);
    fused(device).add_norm_gradients(norm, &x, dy, &mut dx, Some(&mut dweight));
    device.norm_backward(norm, &branch, &mut in_place, &mut dweight);
    read(device, [&sum, &y, &device.norm(norm, &branch), &dx, &in_place, &dweight])
}

pub(super) fn activation(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let KernelShape::Activation { width, function } = *shape else { return Ok(Vec::new()) };
    let mut packed = activations(device, 0, 2 * width);
    device.scale(&mut packed, 4.0);
    let [mut dy, mut up, mut ungated_dy] = [1, 2, 3].map(|seed| activations(device, seed, width));
    let y = fused(device).activate_packed(function, &packed, width);
    let ungated = device.activate(function, None, &up);
    fused(device).activate_packed_backward(function, &mut packed, width, &mut dy);
    device.activate_backward(function, None, &mut up, &mut ungated_dy);
    read(device, [&y, &packed, &dy, &ungated, &up, &ungated_dy])
}

/// Queries, keys and values with biases, whose heads turn in whole and by half.
pub(super) fn packing(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let KernelShape::Attention(Heads { kv, group, dim, .. }) = *shape else {
        return Ok(Vec::new());
    };
    let parts = [(group, true), (1, true), (1, false)]
        .map(|(heads, is_rotated)| PackedPart { width: heads * kv * dim, is_rotated });
    let mut buffers = Vec::new();
    for turned in [dim / 2 * 2, dim / 4 * 2].into_iter().filter(|turned| *turned > 0) {
        let angles = random(device, 0, ROWS * turned, DType::F32);
        let rotary = Some(Rotary { angles: angles.matrix(turned), head_dim: dim });
        let packed = activations(device, 1, (group + 2) * kv * dim);
        let mut biases =
            [0, 1, 2].map(|at| random(device, 2 + at as u64, parts[at].width, DType::F32));
        let mut ys = fused(device).unpack(
            &packed,
            &parts,
            &biases.each_ref().map(|bias| Some(bias.view())),
            rotary,
        );
        device.rotate(&mut ys[2], angles.matrix(turned), dim, -1.0);
        let dbiases = biases.iter_mut().map(Some).collect();
        buffers.push(fused(device).pack_gradients(&Vec::from_iter(&ys), &parts, dbiases, rotary));
        buffers.extend(ys.into_iter().chain(biases));
    }
    read(device, &buffers)
}

pub(super) fn logits(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let KernelShape::Logits { width } = *shape else { return Ok(Vec::new()) };
    let spread = |rows: usize| {
        let mut logits = random(device, 0, rows * width, device.storage_dtype());
        device.scale(&mut logits, 8.0);
        logits
    };
    let temperatures = [1.0, 0.6];
    let targets = [Some(width - 1), None];
    let mut logits = spread(targets.len());
    let mut outputs = Vec::new();
    let mut gradients = Vec::new();
    for (row, (softmax, logit)) in
        device.softmax(&logits, &temperatures, &targets)?.into_iter().enumerate()
    {
        outputs.extend([vec![softmax.max, logit], vec![softmax.sum, softmax.weighted]]);
        let temperature = temperatures[row];
        gradients.push(LogitGradient {
            softmax,
            temperature,
            target: targets[row],
            logprob: 0.7,
            entropy: -0.4,
        });
    }
    device.softmax_backward(&mut logits, &gradients);
    outputs.extend(device.read(logits.view())?.chunks(width).map(<[f32]>::to_vec));

    let every_other = Vec::from_iter((1..width as u32).step_by(2));
    let plain = |key| SamplingParams { key, temperature: 0.8, ..SamplingParams::PLAIN };
    let params = [
        plain(1),
        SamplingParams { greedy: true, ..plain(2) },
        SamplingParams { top_p: 0.3, banned: &every_other, ..plain(3) },
        SamplingParams { top_k: 5, ..plain(4) },
        SamplingParams { top_k: 20, top_p: 0.5, min_p: 0.2, ..plain(5) },
        // A penalty of 2 needs no rounding in bf16.
        SamplingParams { repetition_penalty: 2.0, seen: &every_other, ..plain(6) },
    ];
    for (token, logprob) in device.sample(spread(params.len()), &params)? {
        // Bit by bit, since neighbouring tokens would differ by less than rounding does.
        outputs.push((0..u32::BITS).map(|bit| (token >> bit & 1) as f32).collect());
        outputs.push(vec![logprob, 1.0]);
    }
    Ok(outputs)
}

pub(super) fn invariant_gemm(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let (KernelShape::Linear { inputs, outputs }, true) =
        (shape, fused(device).is_batch_invariant())
    else {
        return Ok(Vec::new());
    };
    // Enough for a second tile each way, where the module has that many outputs.
    let outputs = outputs[0].min(136);
    let rows = if outputs > 128 { 131 } else { ROWS };
    let x = random(device, 0, rows * inputs, device.storage_dtype());
    let w = random(device, 1, outputs * inputs, device.storage_dtype());
    read(device, &device.linear(x.matrix(*inputs), &[w.matrix(*inputs)]))
}
