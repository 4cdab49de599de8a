//! Quantised and bf16 weights, at every instruction level that this machine has.

use fastrand::Rng;
use rollgraph_device::{Buffer, Device};
use rollgraph_numerics::*;

use crate::*;

const DTYPES: [DType; 3] = [DType::Nf4, DType::Int8, DType::Bf16];

fn random(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() * 2.0 - 1.0).powi(3)).collect()
}

fn stored(device: &dyn Device, dtype: DType, values: &[f32]) -> Buffer {
    let mut words = vec![0.0; dtype.words(values.len())];
    quantize(dtype, values, &mut words);
    Buffer::from_words(device.upload(&words), values.len(), dtype)
}

#[test]
fn each_quantised_value_is_the_nearest_level_times_its_block_s_scale() {
    let mut values = random(&mut Rng::with_seed(1), 40 * QUANT_BLOCK);
    values[..QUANT_BLOCK].fill(0.0);
    let int8 = Vec::from_iter((-127..=127).map(|level| f64::from(level) / 127.0));
    for (dtype, levels) in [(DType::Nf4, NF4_LEVELS.map(f64::from).to_vec()), (DType::Int8, int8)] {
        for simd in Simd::available() {
            let device: &dyn Device = &Cpu { simd, ..Cpu::new(1, Precision::F32) };
            let buffer = stored(device, dtype, &values);
            let found = device.read(buffer.view()).unwrap();
            for (block, found) in values.chunks(QUANT_BLOCK).zip(found.chunks(QUANT_BLOCK)) {
                let scale = f64::from(block.iter().fold(0.0, |most, value| value.abs().max(most)));
                for (value, found) in block.iter().zip(found) {
                    let distance = |level: &f64| (level - f64::from(*value)).abs();
                    let levels = levels.iter().map(|level| level * scale);
                    let nearest = levels.min_by(|a, b| distance(a).total_cmp(&distance(b)));
                    assert!((f64::from(*found) - nearest.unwrap()).abs() < 2e-7, "{value} {found}");
                }
            }
        }
        // A damaged weight must not turn into a plausible one.
        let device: &dyn Device = &Cpu::new(1, Precision::F32);
        let mut block = [0.5; QUANT_BLOCK];
        block[7] = f32::NAN;
        assert!(device.read(stored(device, dtype, &block).view()).unwrap()[7].is_nan());
    }
}

#[test]
fn quantised_weights_give_the_bits_of_their_dequantised_values() {
    let mut rng = Rng::with_seed(2);
    let width = 10 * QUANT_BLOCK;
    let values = random(&mut rng, 600 * width);
    let cases = [(1, 0..3, 70..75), (5, 2..55, 37..604), (131, 1..8, 0..128), (3, 0..600, 64..99)];
    // With these, a tile widens the next one's weights: strided and ragged, and across parts of the depth.
    let cases = [&cases[..], &[(37, 2..115, 16..640), (16, 0..100, 0..640)]].concat();
    for simd in Simd::available() {
        for (precision, dtype) in
            DTYPES.iter().flat_map(|dtype| [(Precision::F32, *dtype), (Precision::Bf16, *dtype)])
        {
            let device: &dyn Device = &Cpu { simd, ..Cpu::new(3, precision) };
            let narrow = stored(device, dtype, &values);
            let wide = device.cast(narrow.view(), DType::F32);
            for (tokens, rows, cols) in cases.clone() {
                let x = device.upload(&random(&mut rng, tokens * cols.len()));
                let dy = device.upload(&random(&mut rng, tokens * rows.len()));
                let [found, due] = [&narrow, &wide].map(|all| {
                    let w = all.matrix(width).part(rows.clone(), cols.clone());
                    let plain = wide.matrix(width).part(0..2, cols.clone());
                    let mut results = device.linear(x.matrix(cols.len()), &[w, plain, w]);
                    let mut dx = device.dense(x.view());
                    device.linear_input_gradient(dy.matrix(rows.len()), w, &mut dx, true);
                    results.extend([dx, device.gather(w, &[Some(2), None, Some(0)])]);
                    Vec::from_iter(results.iter().map(|result| result.host().unwrap().to_vec()))
                });
                assert!(found == due, "{simd:?} {precision} {dtype:?} {rows:?} {cols:?}");
            }
        }
    }
}
