//! The kernels at a real model's shapes. The device computes each whole result, and the reference
//! only the rows and columns that are compared, which is what keeps it quick.

use rollgraph_cpu::Cpu;
use rollgraph_device::{
    Activation, AdamStep, Buffer, Device, Heads, LogitGradient, NormKind, NormParams, Pages,
    Precision, SamplingParams, mix,
};
use rollgraph_error::Result;

use crate::Check;
use crate::shapes::{ModelShape, PERIOD, PagedSequences, Scale, matrix, qkv, submatrix};
use crate::values::{random, read};

type Outputs = Result<Vec<Vec<f32>>>;
type Case = fn(Side, ModelShape) -> Outputs;

/// The number of rows or columns that are compared, evenly spread from the first to the last.
const PROBES: usize = 40;
const REFERENCE_THREADS: usize = 2;
const ROUNDING: f64 = 2e-5;
/// The error limit for sums of up to a vocabulary's worth of f32 values.
const LONG_SUM: f64 = 2e-4;

pub(crate) fn check(device: &dyn Device, precision: Precision, scale: Scale) -> Result<Vec<Check>> {
    let shape = scale.checked();
    let ModelShape { hidden, intermediate, vocab, heads, tokens, .. } = shape;
    // Tensor cores truncate their running sums, so the error grows with a sum's length.
    let is_coarse = precision == Precision::Bf16 && !device.is_host();
    let (gemm_limit, attention_limit) = if is_coarse { (2e-3, 2e-2) } else { (LONG_SUM, 1e-3) };
    let megabytes = (vocab * hidden * size_of::<f32>()) >> 20;
    let cases: [(String, Case, f64); _] = [
        (format!("GEMMs, {hidden} × {intermediate}"), mlp_gemms, gemm_limit),
        (format!("GEMMs, {hidden} × {vocab}"), head_gemms, gemm_limit),
        (format!("norms, {tokens} × {hidden}"), norms, LONG_SUM),
        (format!("SwiGLU, {tokens} × {intermediate}"), swiglu, ROUNDING),
        (format!("rotary embedding, heads of {}", heads.dim), rotary, ROUNDING),
        (
            format!("attention, groups of {} × {}", heads.group, heads.dim),
            attention,
            attention_limit,
        ),
        (format!("decoding after {tokens} tokens"), long_decode, attention_limit),
        (format!("log-probabilities, {hidden} × {vocab}"), logprobs, LONG_SUM),
        (format!("sampling, {hidden} × {vocab}"), sampling, LONG_SUM),
        (format!("copies and sums, {megabytes} MiB"), embedding, LONG_SUM),
        (format!("AdamW, {megabytes} MiB"), adamw, ROUNDING),
    ];
    // For a GPU, the processor's fastest kernels are as independent as its portable ones.
    let reference = match device.is_host() {
        true => Cpu::portable(precision),
        false => Cpu::new(REFERENCE_THREADS, precision),
    };
    let run = |(name, case, limit): (String, Case, f64)| {
        let found = case(Side { device, is_whole: true }, shape);
        let found = found.map_err(|error| error.context(&name))?;
        let expected = case(Side { device: &reference, is_whole: false }, shape)?;
        Ok(Check::new(name, &found, &expected, limit))
    };
    cases.into_iter().map(run).collect()
}

/// The device under test, which computes all of a result, or the reference.
#[derive(Clone, Copy)]
struct Side<'a> {
    device: &'a dyn Device,
    is_whole: bool,
}

/// The indices along an axis that one side computes.
struct Axis {
    indices: Vec<usize>,
    /// The positions in `indices` of the ones that are compared.
    compared: Vec<usize>,
}

impl Axis {
    /// An axis that is summed over, so that both sides need all of it.
    fn whole(len: usize) -> Self {
        Self { indices: (0..len).collect(), compared: (0..len).collect() }
    }

    fn len(&self) -> usize {
        self.indices.len()
    }
}

impl Side<'_> {
    /// An axis along which results do not depend on each other.
    fn probed(self, len: usize) -> Axis {
        let mut probes = Vec::from_iter((0..PROBES).map(|at| at * (len - 1) / (PROBES - 1)));
        probes.dedup();
        match self.is_whole {
            true => Axis { indices: (0..len).collect(), compared: probes },
            false => Axis { compared: (0..probes.len()).collect(), indices: probes },
        }
    }

    fn input(self, seed: usize, rows: &Axis, cols: &Axis) -> Buffer {
        submatrix(self.device, seed, &rows.indices, &cols.indices)
    }

    /// The values of `result` that are compared.
    fn output(self, result: &Buffer, rows: &Axis, cols: &Axis) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        for row in &rows.compared {
            let row = self.device.read(result.slice(row * cols.len()..(row + 1) * cols.len()))?;
            values.extend(cols.compared.iter().map(|col| row[*col]));
        }
        Ok(values)
    }
}

fn mlp_gemms(side: Side, shape: ModelShape) -> Outputs {
    let training = gemms(side, shape.tokens, shape.hidden, shape.intermediate)?;
    // cuBLAS takes other kernels for a few rows.
    let decoding = gemms(side, 3, shape.intermediate, shape.hidden)?;
    Ok([training, decoding].concat())
}

fn head_gemms(side: Side, shape: ModelShape) -> Outputs {
    gemms(side, shape.decode_batch, shape.hidden, shape.vocab)
}

fn gemms(side: Side, tokens: usize, inputs: usize, outputs: usize) -> Outputs {
    let device = side.device;
    let [all_tokens, all_inputs, all_outputs] = [tokens, inputs, outputs].map(Axis::whole);
    let [tokens, inputs, outputs] = [tokens, inputs, outputs].map(|len| side.probed(len));

    let forward = {
        let x = side.input(0, &tokens, &all_inputs);
        let w = side.input(1, &outputs, &all_inputs);
        let y = device.linear(x.matrix(all_inputs.len()), &[w.matrix(all_inputs.len())]);
        side.output(&y[0], &tokens, &outputs)?
    };
    let input_gradient = {
        let dy = side.input(2, &tokens, &all_outputs);
        let w = side.input(1, &all_outputs, &inputs);
        let mut dx = device.scratch(tokens.len() * inputs.len());
        let dy = dy.matrix(all_outputs.len());
        let w = w.matrix(inputs.len());
        device.linear_input_gradient(dy, w, &mut dx, false);
        side.output(&dx, &tokens, &inputs)?
    };
    let dy = side.input(2, &all_tokens, &outputs);
    let x = side.input(0, &all_tokens, &inputs);
    let mut dw = side.input(3, &outputs, &inputs);
    device.linear_weight_gradient(dy.matrix(outputs.len()), x.matrix(inputs.len()), &mut dw);
    Ok(vec![forward, input_gradient, side.output(&dw, &outputs, &inputs)?])
}

fn norms(Side { device, .. }: Side, ModelShape { tokens, hidden, .. }: ModelShape) -> Outputs {
    let [x, mut d] = [0, 1].map(|seed| matrix(device, seed, tokens, hidden));
    let [weight, mut dweight] = [2, 3].map(|seed| random(device, seed, hidden));
    let norm = NormParams { weight: weight.view(), epsilon: 1e-6, kind: NormKind::Rms };
    device.norm_backward(norm, &x, &mut d, &mut dweight);
    read(device, [&device.norm(norm, &x), &d, &dweight])
}

fn swiglu(side: Side, shape: ModelShape) -> Outputs {
    let rows = side.probed(shape.tokens);
    let cols = Axis::whole(shape.intermediate);
    let [mut gate, mut up, mut dy] = [0, 1, 2].map(|seed| side.input(seed, &rows, &cols));
    side.device.scale(&mut gate, 6.0);
    let y = side.device.activate(Activation::Silu, Some(&gate), &up);
    side.device.activate_backward(Activation::Silu, Some(&mut gate), &mut up, &mut dy);
    [y, gate, up, dy].iter().map(|result| side.output(result, &rows, &cols)).collect()
}

fn rotary(side: Side, ModelShape { tokens, heads, .. }: ModelShape) -> Outputs {
    let rows = side.probed(tokens);
    let cols = Axis::whole(heads.kv * heads.group * heads.dim);
    let frequency = |pair: usize| 1e6f32.powf(-2.0 * pair as f32 / heads.dim as f32);
    let frequencies = Vec::from_iter((0..heads.dim / 2).map(frequency));
    let angles = side.device.angles(&frequencies, &rows.indices);
    let mut x = side.input(0, &rows, &cols);
    side.device.rotate(&mut x, angles.matrix(heads.dim), heads.dim, 1.0);
    Ok(vec![side.output(&x, &rows, &cols)?])
}

/// A prompt with three responses, forward and backward, and then a decode step.
fn attention(Side { device, .. }: Side, shape: ModelShape) -> Outputs {
    // The reference computes all of it, and further KV heads would repeat the same work.
    let heads = Heads { kv: shape.heads.kv.min(2), ..shape.heads };
    let mut sequences = PagedSequences::default();
    sequences
        .push(shape.prompt_tokens + 9, &[shape.response_tokens / 2 + 5, shape.prompt_tokens, 1]);
    let mut pages = sequences.cache(device, heads);
    let x = qkv(device, 0, heads, sequences.tokens());
    let y = device.attend(
        heads,
        &sequences.segments,
        x.as_ref(),
        Pages { pool: &mut pages, start: 0 },
        None,
    );
    let dx = device.attend_backward(
        heads,
        &sequences.rows,
        x.as_ref(),
        y.as_ref(),
        &random(device, 3, x.q.len()),
        None,
    );
    let step = sequences.decode_step();
    let next = qkv(device, 4, heads, step.len());
    let decoded =
        device.attend(heads, &step, next.as_ref(), Pages { pool: &mut pages, start: 0 }, None);
    read(device, [&y.values, &dx.q, &dx.k, &dx.v, &decoded.values])
}

fn long_decode(Side { device, .. }: Side, shape: ModelShape) -> Outputs {
    let heads = Heads { kv: 1, ..shape.heads };
    let mut sequences = PagedSequences::default();
    sequences.push(shape.tokens, &[1, 2, shape.prompt_tokens]);
    let mut pages = sequences.cache(device, heads);
    // One query head fills the same cache as a whole group, for a fraction of the work.
    let lone = Heads { group: 1, ..heads };
    let mut x = qkv(device, 0, lone, sequences.tokens());
    // Values that repeat would hide a page that is read in place of another.
    x.v = random(device, 3, x.v.len());
    let y = device.attend(
        lone,
        &sequences.segments,
        x.as_ref(),
        Pages { pool: &mut pages, start: 0 },
        None,
    );
    let step = sequences.decode_step();
    let next = qkv(device, 4, heads, step.len());
    let decoded =
        device.attend(heads, &step, next.as_ref(), Pages { pool: &mut pages, start: 0 }, None);
    read(device, [&y.values, &decoded.values])
}

/// As many rows of logits as make a buffer the size of the embedding.
fn logits(side: Side, shape: ModelShape) -> (Buffer, Axis) {
    let rows = side.probed(shape.hidden);
    let mut logits = side.input(0, &rows, &Axis::whole(shape.vocab));
    side.device.scale(&mut logits, 8.0);
    (logits, rows)
}

fn logprobs(side: Side, shape: ModelShape) -> Outputs {
    let (mut logits, rows) = logits(side, shape);
    let temperatures = Vec::from_iter(rows.indices.iter().map(|row| [1.0, 0.7][row % 2]));
    let target = |row: &usize| Some(mix(1, *row as u64) as usize % shape.vocab);
    let targets = Vec::from_iter(rows.indices.iter().map(target));
    let statistics = side.device.softmax(&logits, &temperatures, &targets)?;
    let gradient = |at: usize| LogitGradient {
        softmax: statistics[at].0,
        temperature: temperatures[at],
        target: targets[at],
        logprob: 0.7,
        entropy: -0.4,
    };
    side.device.softmax_backward(&mut logits, &Vec::from_iter((0..rows.len()).map(gradient)));
    let scores = rows.compared.iter().flat_map(|at| {
        let (softmax, logit) = statistics[*at];
        [softmax.logprob(logit, temperatures[*at]), softmax.entropy()]
    });
    let vocab = Axis::whole(shape.vocab);
    let gradients = side.output(&logits, &rows, &vocab)?;
    // A target's gradient dwarfs the rest of its row, so the rest is also compared without it.
    let mut others = gradients.clone();
    for (row, at) in others.chunks_mut(shape.vocab).zip(&rows.compared) {
        targets[*at].into_iter().for_each(|target| row[target] = 0.0);
    }
    Ok(vec![scores.collect(), gradients, others])
}

fn sampling(side: Side, shape: ModelShape) -> Outputs {
    let (logits, rows) = logits(side, shape);
    let params_of = |row: &usize| SamplingParams {
        key: mix(7, *row as u64),
        temperature: [1.0, 0.6][row % 2],
        greedy: false,
        top_p: [1.0, 1.0, 0.9][row % 3],
        banned: &[5],
        top_k: [0, 50, 0, 0, 2000][row % 5],
        ..SamplingParams::PLAIN
    };
    let sampled =
        side.device.sample(logits, &Vec::from_iter(rows.indices.iter().map(params_of)))?;
    let compared = rows.compared.iter().map(|at| sampled[*at]);
    // In two small parts, since a whole id that is off by one would be within the limit.
    let ids = compared.clone().flat_map(|(id, _)| [(id % 512) as f32, (id / 512) as f32]);
    Ok(vec![ids.collect(), compared.map(|(_, logprob)| logprob).collect()])
}

/// What a step does with the embedding and its gradient, besides GEMMs.
fn embedding(side: Side, shape: ModelShape) -> Outputs {
    let device = side.device;
    let rows = side.probed(shape.vocab);
    let cols = Axis::whole(shape.hidden);
    let table = side.input(0, &rows, &cols);
    let squares = match side.is_whole {
        true => device.sum_of_squares(table.view())?,
        false => {
            let of_row = |row: usize| {
                let values = submatrix(device, 0, &[row], &cols.indices);
                let repeats = (shape.vocab - row).div_ceil(PERIOD);
                Ok(repeats as f64 * device.sum_of_squares(values.view())?)
            };
            (0..PERIOD).map(of_row).sum::<Result<f64>>()?
        }
    };
    let ids = Vec::from_iter(rows.compared.iter().rev().copied().map(Some));
    let looked_up = device.gather(table.matrix(cols.len()), &ids);
    let mut sum = device.dense(table.matrix(cols.len()));
    device.scale(&mut sum, 0.5);
    device.add(&mut sum, table.view());
    let added = random(device, 1, looked_up.len());
    device.scatter_add(added.matrix(cols.len()), &ids, &mut sum);
    let looked_up = device.read(looked_up.view())?.into_owned();
    Ok(vec![vec![squares as f32], looked_up, side.output(&sum, &rows, &cols)?])
}

fn adamw(side: Side, shape: ModelShape) -> Outputs {
    let rows = side.probed(shape.vocab);
    let cols = Axis::whole(shape.hidden);
    let mut weights = side.input(0, &rows, &cols);
    let len = weights.len();
    let mut moments = side.device.zeros(2 * len);
    let mut outputs = Vec::new();
    // The second step reads the moments that the first wrote.
    for count in 1..=2 {
        let mut gradient = side.input(count as usize, &rows, &cols);
        let step = AdamStep { lr: 0.1, epsilon: 0.01, count, ..AdamStep::USUAL };
        side.device.adamw(
            step,
            weights.slice_mut(0..len),
            gradient.slice_mut(0..len),
            &mut moments,
        );
        outputs.push(side.output(&weights, &rows, &cols)?);
        outputs.push(side.output(&gradient, &rows, &cols)?);
    }
    Ok(outputs)
}
