//! How the CUDA back end cuts products into parts, on the stand-in, against the CPU.

use rollgraph::Precision;
use rollgraph_cpu::Cpu;
use rollgraph_device::{Buffer, DType, Device};

fn gpu(precision: Precision) -> Box<dyn Device> {
    rollgraph_cuda_host::gpus("cuda:0").unwrap().open(0, precision, None).unwrap()
}

fn random(device: &dyn Device, seed: u64, len: usize) -> Buffer {
    let mut rng = fastrand::Rng::with_seed(seed);
    device.upload(&Vec::from_iter((0..len).map(|_| 2.0 * rng.f32() - 1.0)))
}

fn read(device: &dyn Device, buffers: &[&Buffer]) -> Vec<Vec<f32>> {
    device.synchronize().unwrap();
    buffers.iter().map(|buffer| device.read(buffer.view()).unwrap().into_owned()).collect()
}

#[track_caller]
fn assert_close(found: &[Vec<f32>], due: &[Vec<f32>], what: &str) {
    for (index, (found, due)) in found.iter().zip(due).enumerate() {
        let largest = due.iter().fold(0.0_f32, |most, value| most.max(value.abs()));
        let is_close = |(found, due): (&f32, &f32)| (found - due).abs() <= 2e-5 * largest;
        assert!(found.len() == due.len() && largest > 0.0, "{what}: result {index}");
        assert!(found.iter().zip(due).all(is_close), "{what}: result {index} differs");
    }
}

#[test]
fn products_with_an_odd_vocabulary_agree_with_the_cpu() {
    for (rows, vocab, hidden) in [(3, 1027, 16), (1029, 1027, 3)] {
        let products = |device: &dyn Device| {
            let [x, w, dy, mut dx, mut dw] = [
                (0, rows, hidden),
                (1, vocab, hidden),
                (2, rows, vocab),
                (3, rows, hidden),
                (4, vocab, hidden),
            ]
            .map(|(seed, rows, cols)| random(device, seed, rows * cols));
            let x = x.matrix(hidden);
            let w = w.matrix(hidden);
            let dy = dy.matrix(vocab);
            let y = device.linear(x, &[w]);
            device.linear_input_gradient(dy, w, &mut dx, rows > 3);
            device.linear_weight_gradient(dy, x, &mut dw);
            read(device, &[&y[0], &dx, &dw])
        };
        let due = products(&Cpu::portable(Precision::Bf16));
        assert_close(&products(&*gpu(Precision::Bf16)), &due, &format!("{rows} rows"));
    }
}

#[test]
fn a_row_that_is_scattered_to_many_times_gets_them_all() {
    // Row 1 gets 150 rows, which take three rounds of bands, row 0 nine and row 2 one.
    let target =
        |row: usize| Some(if row.is_multiple_of(17) && row < 150 { 0 } else { 1 + row / 159 });
    let rows = Vec::from_iter((0..160).map(target).chain([None]));
    let sums = |device: &dyn Device| {
        let from = device.upload(&Vec::from_iter((0..161 * 3_u16).map(f32::from)));
        let mut to = device.upload(&[0.5; 4 * 3]);
        device.scatter_add(from.matrix(3), &rows, &mut to);
        device.read(to.view()).unwrap().into_owned()
    };
    assert_eq!(sums(&*gpu(Precision::F32)), sums(&Cpu::portable(Precision::F32)));
}

#[test]
fn a_long_upload_in_bf16_puts_every_piece_in_its_place() {
    let device = gpu(Precision::Bf16);
    // Whole numbers up to 256 are exact in bf16, and 251 divides no piece's length.
    let values = Vec::from_iter((0..600_001).map(|at| (at % 251) as f32));
    let mut stored = device.zeros_of(values.len(), DType::Bf16);
    device.write(&mut stored, &values);
    assert!(read(&*device, &[&stored]) == [values]);
}
