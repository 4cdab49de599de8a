//! Prints how many times as fast as with f32 weights a linear layer is with quantised ones, at the
//! shape of a large model's attention.
//!
//! `cargo run --release --example quantized_rates [THREADS]`

use std::time::Instant;

use rollgraph_cpu::{Cpu, Precision, quantize};
use rollgraph_device::{Buffer, DType, Device, mix};

const WIDTH: usize = 3584;
/// More weights than any cache holds in f32, as in a real model.
const LAYERS: usize = 4;

fn main() {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = std::env::args().nth(1).and_then(|n| n.parse().ok()).unwrap_or(cores);
    let device: &dyn Device = &Cpu::new(threads, Precision::F32);
    let noise = |len: usize| Vec::from_iter((0..len as u64).map(|at| f32::from(mix(0, at) as i16)));
    let values = noise(WIDTH * WIDTH);
    let models = [DType::F32, DType::Bf16, DType::Int8, DType::Nf4].map(|dtype| {
        [(); LAYERS].map(|()| {
            let mut words = device.zeros(dtype.words(values.len()));
            quantize(dtype, &values, words.host_mut().expect("a CPU's buffers are on the host"));
            Buffer::from_words(words, values.len(), dtype)
        })
    });
    println!("{}", device.describe());
    println!("pass      tokens  f32 GFLOP/s   bf16   int8    nf4");
    for (pass, tokens) in [("forward", 1), ("forward", 16), ("forward", 256), ("backward", 256)] {
        let x = device.upload(&noise(tokens * WIDTH));
        let mut dx = device.scratch(x.len());
        let [wide, bf16, int8, nf4] = models.each_ref().map(|layers| {
            let seconds = layers.iter().map(|w| {
                let [x, w] = [&x, w].map(|buffer| buffer.matrix(WIDTH));
                let started = Instant::now();
                match pass {
                    "forward" => drop(device.linear(x, &[w])),
                    _ => device.linear_input_gradient(x, w, &mut dx, false),
                }
                started.elapsed().as_secs_f64()
            });
            seconds.fold(f64::MAX, f64::min)
        });
        let rate = 2e-9 * (tokens * values.len()) as f64 / wide;
        let [bf16, int8, nf4] = [bf16, int8, nf4].map(|seconds| wide / seconds);
        println!("{pass:9} {tokens:6} {rate:12.0} {bf16:6.2} {int8:6.2} {nf4:6.2}");
    }
}
