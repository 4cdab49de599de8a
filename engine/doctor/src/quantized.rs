//! The cases for weights that are quantised or bf16.

use rollgraph_device::{Buffer, DType, Device, QUANT_BLOCK, View};
use rollgraph_error::Result;

use crate::values::{noise, random, read};

const ROWS: usize = 21;
const WIDTH: usize = 3 * QUANT_BLOCK;
/// A whole tile of the CPU's and a part of another.
const TOKENS: usize = 21;

fn weights(device: &dyn Device) -> [Buffer; 3] {
    [DType::Nf4, DType::Int8, DType::Bf16].map(|dtype| {
        let mut words = vec![0.0; dtype.words(ROWS * WIDTH)];
        rollgraph_cpu::quantize(dtype, &noise(0, ROWS * WIDTH), &mut words);
        Buffer::from_words(device.upload(&words), ROWS * WIDTH, dtype)
    })
}

/// A part that suits wide kernels, and one that starts and ends at odd places within blocks.
fn parts(weights: &Buffer) -> [View<'_>; 2] {
    [8..WIDTH - 8, 37..WIDTH - 2].map(|cols| weights.matrix(WIDTH).part(2..ROWS, cols))
}

pub(crate) fn values(device: &dyn Device) -> Result<Vec<Vec<f32>>> {
    let mut outputs = Vec::new();
    for all in weights(device) {
        for part in parts(&all) {
            outputs.extend([DType::F32, DType::Bf16].map(|dtype| device.cast(part, dtype)));
            let gathered = device.gather(part, &[Some(4), None, Some(0)]);
            outputs.push(device.cast(gathered.view(), DType::Bf16));
        }
        let blocks = all.matrix(WIDTH).part(1..ROWS, QUANT_BLOCK..WIDTH);
        let words = device.upload(&device.pin(device.words_of(blocks).view())?);
        outputs.push(Buffer::from_words(words, blocks.len(), all.dtype()));
    }
    read(device, &outputs)
}

pub(crate) fn gemms(device: &dyn Device) -> Result<Vec<Vec<f32>>> {
    let mut outputs = Vec::new();
    for all in weights(device) {
        for part in parts(&all) {
            let mut x = random(device, 1, TOKENS * part.cols());
            let dy = random(device, 2, TOKENS * part.rows());
            outputs.extend(device.linear(x.matrix(part.cols()), &[part]));
            device.linear_input_gradient(dy.matrix(part.rows()), part, &mut x, true);
            outputs.push(x);
        }
    }
    read(device, &outputs)
}
