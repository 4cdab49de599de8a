//! The recurrent kernels against the definitions in f64, which take each row's sequence on its own.

use rollgraph_device::{
    After, Buffer, DeltaHeads, DeltaInputs, DeltaRule, Device, DeviceScan, Precision, Run, Scan,
    mix,
};

use crate::{Cpu, Simd};

/// Both sizes span two panels, of which the second is narrow.
const HEADS: DeltaHeads = DeltaHeads { keys: 2, group: 2, key_dim: 35, value_dim: 37 };
const TAPS: usize = 4;

/// Two trees. One forks twice, after runs that are shorter than the convolution.
fn runs() -> Vec<Run> {
    let runs = [
        (0..18, After::Nothing),
        (18..19, After::Run(0)),
        (19..23, After::Run(1)),
        (23..25, After::Nothing),
        (25..27, After::Run(1)),
        (27..30, After::Run(0)),
    ];
    runs.map(|(rows, after)| Run { rows, after, store: None }).into()
}

const ROWS: usize = 30;

/// The rows of the sequence that ends at `row`.
fn path(row: usize) -> Vec<usize> {
    let runs = runs();
    let run = runs.iter().find(|run| run.rows.contains(&row)).unwrap();
    let before = match run.after {
        After::Run(parent) => path(runs[parent].rows.end - 1),
        _ => Vec::new(),
    };
    before.into_iter().chain(run.rows.start..=row).collect()
}

fn noise(seed: u64, len: usize) -> Vec<f64> {
    (0..len as u64).map(|at| f64::from(mix(seed, at) as i16) / 32768.0).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `inputs` are `x` and the weight.
fn convolution(inputs: &[Vec<f64>]) -> Vec<f64> {
    let channels = inputs[1].len() / TAPS;
    let value = |at: usize| {
        let channel = at % channels;
        let taps = inputs[1][channel * TAPS..][..TAPS].iter().rev();
        let rows = path(at / channels).into_iter().rev();
        let sum: f64 = taps.zip(rows).map(|(w, row)| w * inputs[0][row * channels + channel]).sum();
        sum * sigmoid(sum)
    };
    (0..inputs[0].len()).map(value).collect()
}

/// `inputs` are `q`, `k`, `v`, `a`, `b`, `a_log` and `dt_bias`.
fn delta_rule(inputs: &[Vec<f64>]) -> Vec<f64> {
    let [q, k, v, a, b, a_log, dt_bias] = inputs else { unreachable!() };
    let DeltaHeads { group, key_dim, value_dim, .. } = HEADS;
    let unit = |x: &[f64], at: usize| {
        let x = &x[at / group * key_dim..][..key_dim];
        let length = (dot(x, x) + 1e-6).sqrt();
        Vec::from_iter(x.iter().map(|own| own / length))
    };
    let mut y = vec![0.0; v.len()];
    for (last, head) in [22, 24, 26, 29].into_iter().flat_map(|last| (0..4).map(move |h| (last, h)))
    {
        let mut columns = vec![vec![0.0; key_dim]; value_dim];
        for at in path(last).into_iter().map(|row| row * HEADS.values() + head) {
            let [q, k] = [unit(q, at), unit(k, at)];
            let decay = (-a_log[head].exp() * (a[at] + dt_bias[head]).exp().ln_1p()).exp();
            for (place, column) in (at * value_dim..).zip(&mut columns) {
                let delta = sigmoid(b[at]) * (v[place] - decay * dot(column, &k));
                column.iter_mut().zip(&k).for_each(|(s, k)| *s = decay * *s + k * delta);
                y[place] = dot(column, &q) / (key_dim as f64).sqrt();
            }
        }
    }
    y
}

/// Holds `kernel`, which gives the output and then each input's gradient, to `definition`.
fn check(
    inputs: &[Vec<f64>],
    definition: fn(&[Vec<f64>]) -> Vec<f64>,
    kernel: impl Fn(&dyn Device, &DeviceScan, &[Buffer], &Buffer) -> Vec<Buffer>,
) {
    let expected = definition(inputs);
    let dy = noise(50, expected.len());
    let derivative = |index: usize| {
        let direction = noise(60, inputs[index].len());
        let [above, below] = [1e-4, -1e-4].map(|step| {
            let mut moved = inputs.to_vec();
            moved[index].iter_mut().zip(&direction).for_each(|(value, d)| *value += step * d);
            dot(&definition(&moved), &dy)
        });
        (direction, (above - below) / 2e-4)
    };
    let derivatives = Vec::from_iter((0..inputs.len()).map(derivative));
    for simd in Simd::available() {
        let cpu: &dyn Device = &Cpu { simd, ..Cpu::new(2, Precision::F32) };
        let upload = |x: &Vec<f64>| cpu.upload(&Vec::from_iter(x.iter().map(|x| *x as f32)));
        let scan = cpu.upload_scan(Scan::new(&runs(), 0, TAPS), Vec::new());
        let found = kernel(cpu, &scan, &Vec::from_iter(inputs.iter().map(upload)), &upload(&dy));
        let widen = |x: &Buffer| Vec::from_iter(x.host().unwrap().iter().copied().map(f64::from));
        let found = Vec::from_iter(found.iter().map(widen));
        assert_eq!((found.len(), found[0].len()), (1 + inputs.len(), expected.len()));
        assert!(found[0].iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-6), "{simd:?}");
        for (index, (gradient, (direction, expected))) in
            found[1..].iter().zip(&derivatives).enumerate()
        {
            let error =
                (dot(gradient, direction) - expected).abs() / dot(gradient, gradient).sqrt();
            assert!(error < 1e-4, "input {index} is off by {error} on {simd:?}");
        }
    }
}

#[test]
fn the_convolution_follows_each_path_of_a_tree_and_gradients_sum_at_forks() {
    let channels = 41;
    let inputs = [noise(0, ROWS * channels), noise(1, channels * TAPS)];
    check(&inputs, convolution, |cpu, scan, x, dy| {
        let weight = x[1].matrix(TAPS);
        let mut dweight = cpu.zeros(weight.len());
        let dx = cpu.causal_conv_backward(scan, weight, &x[0], dy, Some(&mut dweight));
        vec![cpu.causal_conv(scan, 0, weight, &x[0]), dx, dweight]
    });
}

#[test]
fn the_delta_rule_follows_each_path_of_a_tree_whether_states_last_or_fade_at_once() {
    let (keys, values) = (HEADS.keys * HEADS.key_dim, HEADS.values());
    let lens = [keys, keys, values * HEADS.value_dim, values, values].map(|width| ROWS * width);
    // At the second rate the decay is about 1e-4, and so is its gradient, which must not drown in rounding.
    for log_rate in [-2.0, 2.8] {
        let mut inputs = Vec::from_iter((0..).zip(lens).map(|(seed, len)| noise(seed, len)));
        inputs.push(noise(8, values).iter().map(|x| log_rate + 0.25 * x).collect());
        inputs.push(noise(9, values).iter().map(|x| 0.25 * x).collect());
        check(&inputs, delta_rule, |cpu, scan, x, dy| {
            let rule = DeltaRule { heads: HEADS, a_log: x[5].view(), dt_bias: x[6].view() };
            let x = DeltaInputs::from([0, 1, 2, 3, 4].map(|input| &x[input]));
            let gradients = cpu.delta_rule_backward(scan, rule, x, dy);
            let [mut da_log, mut ddt_bias] = [(); 2].map(|()| cpu.zeros(values));
            cpu.add_rows(&mut da_log, &gradients.a_log_rows);
            cpu.add_rows(&mut ddt_bias, &gradients.inputs.a);
            let all = [cpu.delta_rule(scan, 0, rule, x)].into_iter();
            all.chain(gradients.inputs.into_array()).chain([da_log, ddt_bias]).collect()
        });
    }
}
