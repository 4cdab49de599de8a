//! How fast a device does the work that bounds a step.

use std::time::Instant;

use rollgraph_comm::Group;
use rollgraph_device::{
    AdamStep, Device, Heads, PAGE_TOKENS, PagePool, PageSpan, Pages, Qkv, Segment, SegmentNode,
};
use rollgraph_error::Result;

use crate::Scale;
use crate::values::{noise, random};

const ROUNDS: usize = 3;

/// A measured speed.
#[derive(Clone, Debug)]
pub struct Rate {
    /// What was timed, with its size.
    pub name: String,
    /// Billions of `unit` a second, in the best of three rounds after a warm-up.
    pub giga: f64,
    /// The unit of work: `FLOP` or `B`.
    pub unit: &'static str,
}

pub(crate) fn measure(device: &dyn Device, group: &Group, scale: Scale) -> Result<Vec<Rate>> {
    // The side of the GEMM's square matrices, and attention's tokens and KV heads.
    let [side, tokens, kv] = match scale {
        Scale::Tiny => [64, PAGE_TOKENS, 1],
        Scale::Real if device.is_host() => [1024, 512, 2],
        Scale::Real => [4096, 2048, 8],
    };
    let mut rates = Vec::new();
    let mut time = |name, amount: usize, unit, work: &mut dyn FnMut() -> Result<()>| {
        let mut seconds = f64::INFINITY;
        for _ in 0..=ROUNDS {
            device.synchronize()?;
            group.max(0.0)?;
            let started = Instant::now();
            work()?;
            device.synchronize()?;
            seconds = seconds.min(started.elapsed().as_secs_f64());
        }
        rates.push(Rate { name, giga: amount as f64 / seconds / 1e9, unit });
        Result::<()>::Ok(())
    };

    let [x, w] = [0, 1].map(|seed| {
        let mut matrix = device.scratch_of(side * side, device.storage_dtype());
        device.write(&mut matrix, &noise(seed, side * side));
        matrix
    });
    time(format!("GEMM, {side}³"), 2 * side.pow(3), "FLOP", &mut || {
        device.linear(x.matrix(side), &[w.matrix(side)]);
        Ok(())
    })?;

    let dim = if scale == Scale::Tiny { 8 } else { 64 };
    let heads = Heads::new(kv, 4, dim);
    let page_count = tokens / PAGE_TOKENS;
    let mut pages = PagePool::with_pages(device, heads.page_len(), page_count);
    let context = (0..page_count).map(|page| PageSpan { page, len: PAGE_TOKENS }).collect();
    let segments = [Segment { rows: 0..tokens, context }];
    let rows = [SegmentNode { parent: None, rows: 0..tokens }];
    let [q, k, v] = [heads.group, 1, 1]
        .map(|group| random(device, group, tokens * heads.kv * group * heads.dim));
    // Six GEMMs over the half of the scores that is not masked.
    let flops = 6 * tokens * q.len();
    let x = Qkv { q, k, v };
    time(format!("attention, both ways, {tokens} tokens"), flops, "FLOP", &mut || {
        let y =
            device.attend(heads, &segments, x.as_ref(), Pages { pool: &mut pages, start: 0 }, None);
        device.attend_backward(heads, &rows, x.as_ref(), y.as_ref(), &x.q, None);
        Ok(())
    })?;

    let len = 4 * side * side;
    let mut weights = device.zeros(len);
    let mut gradient = device.zeros(len);
    let mut moments = device.zeros(2 * len);
    let step = AdamStep::USUAL;
    let bytes = len * size_of::<f32>();
    // Four tensors, each read and written.
    time(format!("AdamW, {} MiB of weights", bytes >> 20), 8 * bytes, "B", &mut || {
        device.adamw(step, weights.slice_mut(0..len), gradient.slice_mut(0..len), &mut moments);
        Ok(())
    })?;
    if group.size() > 1 {
        let name = format!("all-reduce, {} MiB", bytes >> 20);
        time(name, bytes, "B", &mut || device.all_reduce(group, &mut gradient, 0..len))?;
    }
    Ok(rates)
}
