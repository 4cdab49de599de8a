//! Each kernel's time at real models' shapes, with the sizes from which another library can repeat it.

use std::time::Instant;

use rollgraph_device::{
    Activation, AdamStep, Buffer, Columns, DType, Device, Heads, LogitGradient, NormKind,
    NormParams, Pages, SamplingParams, mix,
};
use rollgraph_error::{Error, Result};

use crate::shapes::{ModelShape, PagedSequences, Scale, matrix, qkv};
use crate::values::random;

const ROUNDS: usize = 5;
/// A round repeats its kernel for about this long, so that the wait at its end counts for little.
const ROUND_SECONDS: f64 = 0.02;
const REPEATS_MAX: f64 = 200.0;
const SAMPLES_PER_PROMPT: usize = 8;
const VALUE_BYTES: usize = size_of::<f32>();

/// The time of one kernel at one shape.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The model whose shapes are timed and the kernel's use there, as in `7B/linear-decode`.
    pub name: String,
    /// What is computed, such as `linear`.
    pub operation: &'static str,
    /// The operation's sizes, by name.
    pub sizes: Vec<(&'static str, usize)>,
    /// The median of five rounds after a warm-up, for one call.
    pub seconds: f64,
    /// The least work that a call needs, in `unit`.
    pub amount: usize,
    /// The unit of work: `FLOP` or `B`.
    pub unit: &'static str,
}

type Case = fn(&dyn Device, ModelShape) -> Result<Timing>;

const CASES: [(&str, Case); 19] = [
    ("linear", |device, s| linear(device, "linear", s.tokens, s.hidden, s.intermediate)),
    ("linear-decode", |device, s| {
        linear(device, "linear", s.decode_batch, s.hidden, s.intermediate)
    }),
    ("linear-head", |device, s| linear(device, "linear", s.tokens / 4, s.hidden, s.vocab)),
    ("linear-input-gradient", |device, s| {
        linear(device, "linear-input-gradient", s.tokens, s.hidden, s.intermediate)
    }),
    ("linear-weight-gradient", |device, s| {
        linear(device, "linear-weight-gradient", s.tokens, s.hidden, s.intermediate)
    }),
    ("attention-long", |device, s| {
        attention(device, s.heads, AttentionBatch::long(s), "attention")
    }),
    ("attention-long-backward", |device, s| {
        attention(device, s.heads, AttentionBatch::long(s), "attention-backward")
    }),
    ("attention-group", |device, s| {
        attention(device, s.heads, AttentionBatch::groups(s, 1), "attention")
    }),
    ("attention-group-backward", |device, s| {
        attention(device, s.heads, AttentionBatch::groups(s, 1), "attention-backward")
    }),
    ("attention-decode", |device, s| {
        let batch = AttentionBatch::groups(s, s.decode_batch / SAMPLES_PER_PROMPT);
        attention(device, s.heads, batch, "attention-decode")
    }),
    ("rms-norm", |device, s| norm(device, s, "rms-norm")),
    ("rms-norm-backward", |device, s| norm(device, s, "rms-norm-backward")),
    ("swiglu", |device, s| swiglu(device, s, "swiglu")),
    ("swiglu-backward", |device, s| swiglu(device, s, "swiglu-backward")),
    ("rotary", rotary),
    ("log-softmax", |device, s| log_softmax(device, s, "log-softmax")),
    ("log-softmax-backward", |device, s| log_softmax(device, s, "log-softmax-backward")),
    ("sample", sample),
    ("adamw", adamw),
];

/// Times the kernels called `names`, or with none all of them, and reports each as it ends.
pub(crate) fn measure(
    device: &dyn Device,
    scale: Scale,
    names: &[String],
    report: &mut dyn FnMut(Timing) -> Result<()>,
) -> Result<()> {
    let mut all = Vec::new();
    for shape in scale.timed() {
        all.extend(CASES.map(|(name, case)| (format!("{}/{name}", shape.name), case, *shape)));
    }
    let known = || all.iter().map(|(name, ..)| name);
    if let Some(unknown) = names.iter().find(|name| !known().any(|known| known == *name)) {
        return Err(Error::unknown("kernel", unknown, known()));
    }
    for (name, case, shape) in all {
        if names.is_empty() || names.contains(&name) {
            let timing = case(device, shape).map_err(|error| error.context(&name))?;
            report(Timing { name, ..timing })?;
        }
    }
    Ok(())
}

fn seconds(device: &dyn Device, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = |repeats: usize| -> Result<f64> {
        device.synchronize()?;
        let started = Instant::now();
        (0..repeats).try_for_each(|_| call())?;
        device.synchronize()?;
        Ok(started.elapsed().as_secs_f64() / repeats as f64)
    };
    // The first call compiles the kernel and allocates.
    round(1)?;
    let repeats = (ROUND_SECONDS / round(1)?).ceil().min(REPEATS_MAX) as usize;
    let mut rounds = (0..ROUNDS).map(|_| round(repeats)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

/// A matrix in the dtype in which a run has its activations and working weights.
fn stored(device: &dyn Device, seed: usize, rows: usize, cols: usize) -> Buffer {
    let values = matrix(device, seed, rows, cols);
    match device.storage_dtype() {
        DType::F32 => values,
        dtype => device.cast(values.view(), dtype),
    }
}

/// The timing of a kernel that must move `passes` matrices of `rows × cols` values of `dtype`.
fn traffic(
    dtype: DType,
    operation: &'static str,
    rows: usize,
    cols: usize,
    passes: usize,
    seconds: f64,
) -> Timing {
    let sizes = vec![("rows", rows), ("cols", cols)];
    let amount = passes * dtype.bytes(rows * cols);
    Timing { name: String::new(), operation, sizes, seconds, amount, unit: "B" }
}

fn linear(
    device: &dyn Device,
    operation: &'static str,
    rows: usize,
    inputs: usize,
    outputs: usize,
) -> Result<Timing> {
    let mut x = stored(device, 0, rows, inputs);
    let w = stored(device, 1, outputs, inputs);
    let mut y = stored(device, 2, rows, outputs);
    let mut dw = device.zeros(if operation == "linear-weight-gradient" { w.len() } else { 0 });
    let seconds = seconds(device, || {
        match (operation, device.fused()) {
            ("linear", Some(fused)) => {
                let y = Columns { matrix: &mut y, width: outputs, cols: 0..outputs };
                fused.packed_linear(x.matrix(inputs), &[w.matrix(inputs)], y, false);
            }
            ("linear", None) => drop(device.linear(x.matrix(inputs), &[w.matrix(inputs)])),
            ("linear-input-gradient", _) => {
                device.linear_input_gradient(y.matrix(outputs), w.matrix(inputs), &mut x, false);
            }
            _ => device.linear_weight_gradient(y.matrix(outputs), x.matrix(inputs), &mut dw),
        }
        Ok(())
    })?;
    let sizes = vec![("rows", rows), ("inputs", inputs), ("outputs", outputs)];
    let amount = 2 * rows * inputs * outputs;
    Ok(Timing { name: String::new(), operation, sizes, seconds, amount, unit: "FLOP" })
}

/// Prompts of one length, each with responses of one length.
struct AttentionBatch {
    prompts: usize,
    prompt_tokens: usize,
    responses: usize,
    response_tokens: usize,
}

impl AttentionBatch {
    fn long(shape: ModelShape) -> Self {
        Self { prompts: 1, prompt_tokens: shape.tokens, responses: 0, response_tokens: 0 }
    }

    fn groups(
        ModelShape { prompt_tokens, response_tokens, .. }: ModelShape,
        prompts: usize,
    ) -> Self {
        Self { prompts, prompt_tokens, responses: SAMPLES_PER_PROMPT, response_tokens }
    }
}

fn attention(
    device: &dyn Device,
    heads: Heads,
    batch: AttentionBatch,
    operation: &'static str,
) -> Result<Timing> {
    let mut sequences = PagedSequences::default();
    for _ in 0..batch.prompts {
        sequences.push(batch.prompt_tokens, &vec![batch.response_tokens; batch.responses]);
    }
    let mut pages = sequences.cache(device, heads);
    let x = qkv(device, 0, heads, sequences.tokens());
    let mut attend =
        |segments, x| device.attend(heads, segments, x, Pages { pool: &mut pages, start: 0 }, None);
    let y = attend(&sequences.segments, x.as_ref());
    let step = sequences.decode_step();
    let next = qkv(device, 3, heads, step.len().max(1));
    let seconds = seconds(device, || {
        match operation {
            "attention" => drop(attend(&sequences.segments, x.as_ref())),
            "attention-decode" => drop(attend(&step, next.as_ref())),
            _ => drop(device.attend_backward(
                heads,
                &sequences.rows,
                x.as_ref(),
                y.as_ref(),
                &x.q,
                None,
            )),
        }
        Ok(())
    })?;
    let gemm_flops = 2 * sequences.scores() * heads.kv * heads.group * heads.dim;
    let (amount, unit) = match operation {
        "attention" => (2 * gemm_flops, "FLOP"),
        "attention-decode" => (2 * x.k.len() * VALUE_BYTES, "B"),
        _ => (5 * gemm_flops, "FLOP"),
    };
    let sizes = vec![
        ("sequences", batch.prompts * batch.responses.max(1)),
        ("tokens", batch.prompt_tokens + batch.response_tokens),
        ("heads", heads.kv * heads.group),
        ("kv_heads", heads.kv),
        ("head_dim", heads.dim),
    ];
    Ok(Timing { name: String::new(), operation, sizes, seconds, amount, unit })
}

fn norm(device: &dyn Device, shape: ModelShape, operation: &'static str) -> Result<Timing> {
    let [x, mut d] = [0, 1].map(|seed| stored(device, seed, shape.tokens, shape.hidden));
    let [weight, mut dweight] = [2, 3].map(|seed| random(device, seed, shape.hidden));
    let norm = NormParams { weight: weight.view(), epsilon: 1e-6, kind: NormKind::Rms };
    let is_forward = operation == "rms-norm";
    let seconds = seconds(device, || {
        match is_forward {
            true => drop(device.norm(norm, &x)),
            false => device.norm_backward(norm, &x, &mut d, &mut dweight),
        }
        Ok(())
    })?;
    Ok(traffic(
        x.dtype(),
        operation,
        shape.tokens,
        shape.hidden,
        if is_forward { 2 } else { 3 },
        seconds,
    ))
}

fn swiglu(device: &dyn Device, shape: ModelShape, operation: &'static str) -> Result<Timing> {
    let rows = shape.tokens;
    let cols = shape.intermediate;
    let [mut gate, mut up, mut dy] = [0, 1, 2].map(|seed| stored(device, seed, rows, cols));
    let is_forward = operation == "swiglu";
    let seconds = seconds(device, || {
        match is_forward {
            true => drop(device.activate(Activation::Silu, Some(&gate), &up)),
            false => device.activate_backward(Activation::Silu, Some(&mut gate), &mut up, &mut dy),
        }
        Ok(())
    })?;
    Ok(traffic(up.dtype(), operation, rows, cols, if is_forward { 3 } else { 6 }, seconds))
}

fn rotary(device: &dyn Device, ModelShape { tokens, heads, .. }: ModelShape) -> Result<Timing> {
    let cols = heads.kv * heads.group * heads.dim;
    let mut x = stored(device, 0, tokens, cols);
    let angles = device.angles(&vec![0.01; heads.dim / 2], &Vec::from_iter(0..tokens));
    let seconds = seconds(device, || {
        device.rotate(&mut x, angles.matrix(heads.dim), heads.dim, 1.0);
        Ok(())
    })?;
    let mut timing = traffic(x.dtype(), "rotary", tokens, cols, 2, seconds);
    timing.sizes.push(("head_dim", heads.dim));
    Ok(timing)
}

fn log_softmax(device: &dyn Device, shape: ModelShape, operation: &'static str) -> Result<Timing> {
    let rows = shape.tokens / 4;
    let mut logits = stored(device, 0, rows, shape.vocab);
    let temperatures = vec![1.0; rows];
    let targets = vec![Some(1); rows];
    let gradient = |(softmax, _)| LogitGradient {
        softmax,
        temperature: 1.0,
        target: Some(1),
        logprob: 1.0,
        entropy: 0.0,
    };
    let statistics = device.softmax(&logits, &temperatures, &targets)?;
    let gradients = Vec::from_iter(statistics.into_iter().map(gradient));
    let is_forward = operation == "log-softmax";
    let seconds = seconds(device, || {
        match is_forward {
            true => drop(device.softmax(&logits, &temperatures, &targets)?),
            false => device.softmax_backward(&mut logits, &gradients),
        }
        Ok(())
    })?;
    Ok(traffic(
        logits.dtype(),
        operation,
        rows,
        shape.vocab,
        if is_forward { 1 } else { 2 },
        seconds,
    ))
}

/// Sampling uses up its logits, so the time includes a copy of them.
fn sample(
    device: &dyn Device,
    ModelShape { decode_batch, vocab, .. }: ModelShape,
) -> Result<Timing> {
    let logits = stored(device, 0, decode_batch, vocab);
    let params_of = |row| SamplingParams { key: mix(7, row), ..SamplingParams::PLAIN };
    let params = Vec::from_iter((0..decode_batch as u64).map(params_of));
    let seconds =
        seconds(device, || device.sample(device.dense(logits.matrix(vocab)), &params).map(drop))?;
    Ok(traffic(logits.dtype(), "sample", decode_batch, vocab, 3, seconds))
}

fn adamw(
    device: &dyn Device,
    ModelShape { hidden, intermediate, .. }: ModelShape,
) -> Result<Timing> {
    let len = hidden * intermediate;
    let [mut weights, mut gradient] = [0, 1].map(|seed| matrix(device, seed, intermediate, hidden));
    let mut moments = device.zeros(2 * len);
    let seconds = seconds(device, || {
        let weights = weights.slice_mut(0..len);
        let gradient = gradient.slice_mut(0..len);
        device.adamw(AdamStep::USUAL, weights, gradient, &mut moments);
        Ok(())
    })?;
    Ok(traffic(DType::F32, "adamw", intermediate, hidden, 8, seconds))
}
