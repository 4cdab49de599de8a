//! What the check runs of the attention kernels.

use rollgraph_device::{
    AttentionOutput, Buffer, DType, Device, Heads, KernelShape, PAGE_TOKENS, PagePool, PageSpan,
    Pages, Qkv, Segment, SegmentNode, Sinks,
};

use super::cases::{Outputs, random, read};
use crate::attention::suits_flash;

/// More than the largest tile of keys.
const PROMPT_TOKENS: usize = 2 * PAGE_TOKENS + 3;
const RESPONSE_TOKENS: [usize; 3] = [12, 1, 5];

/// A prompt and its responses, in a KV cache.
struct Group<'a> {
    device: &'a dyn Device,
    heads: Heads,
    pool: PagePool,
    sinks: Buffer,
    segments: Vec<Segment>,
}

impl<'a> Group<'a> {
    /// The group for `shape`, if the fast kernels would take that.
    fn new(device: &'a dyn Device, shape: &KernelShape) -> Option<Self> {
        let KernelShape::Attention(heads) = *shape else { return None };
        if device.storage_dtype() != DType::Bf16 || !suits_flash(heads.dim) {
            return None;
        }
        // Further KV heads would repeat the same work, and a long window would hide nothing.
        let window = heads.window.map(|window| window.min(PAGE_TOKENS / 2));
        let heads = Heads { kv: heads.kv.min(2), window, ..heads };
        let prompt = [
            PageSpan { page: 0, len: PAGE_TOKENS },
            PageSpan { page: 1, len: PAGE_TOKENS },
            PageSpan { page: 2, len: PROMPT_TOKENS - 2 * PAGE_TOKENS },
        ];
        let mut segments = vec![Segment { rows: 0..PROMPT_TOKENS, context: prompt.to_vec() }];
        for (page, len) in (prompt.len()..).zip(RESPONSE_TOKENS) {
            let start = segments[segments.len() - 1].rows.end;
            let context = [&prompt[..], &[PageSpan { page, len }]].concat();
            segments.push(Segment { rows: start..start + len, context });
        }
        let pages = prompt.len() + RESPONSE_TOKENS.len();
        let pool = PagePool::with_pages(device, heads.page_len(), pages);
        let sinks = random(device, 0, heads.kv * heads.group, DType::F32);
        Some(Self { device, heads, pool, sinks, segments })
    }

    /// A forward pass of the segments on random inputs.
    fn attend(&mut self) -> (Qkv<Buffer>, AttentionOutput) {
        let Self { device, heads, ref segments, .. } = *self;
        let len = segments[segments.len() - 1].rows.end * heads.kv * heads.dim;
        let mut q = random(device, 1, heads.group * len, DType::F32);
        // With scores this far apart, a key that is missed or misplaced changes the result.
        device.scale(&mut q, 4.0 / (heads.scale() * (heads.dim as f32).sqrt()));
        let [k, v] = [2, 3].map(|seed| random(device, seed, len, DType::Bf16));
        let x = Qkv { q, k, v };
        let pages = Pages { pool: &mut self.pool, start: 0 };
        let y = device.attend(heads, segments, x.as_ref(), pages, Some(self.sinks.view()));
        (x, y)
    }
}

/// The forward and the backward pass of a group.
pub(super) fn training(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let Some(mut group) = Group::new(device, shape) else { return Ok(Vec::new()) };
    // A segment of one token would go to the decode kernel, which has a check of its own.
    group.segments.truncate(2);
    let (x, y) = group.attend();
    let parents = [None, Some(0)].into_iter().zip(&group.segments);
    let tree =
        Vec::from_iter(parents.map(|(parent, own)| SegmentNode { parent, rows: own.rows.clone() }));
    let dy = random(device, 4, x.q.len(), DType::Bf16);
    let mut gradient = device.cleared(group.sinks.len());
    let sinks = Some(Sinks { values: group.sinks.view(), gradient: &mut gradient });
    let dx = device.attend_backward(group.heads, &tree, x.as_ref(), y.as_ref(), &dy, sinks);
    read(device, [&y.values, &dx.q, &dx.k, &dx.v])
}

/// A decode pass that computes each response's last token anew.
pub(super) fn decode(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let Some(mut group) = Group::new(device, shape) else { return Ok(Vec::new()) };
    // One query head fills the same cache as a whole group, for a fraction of the work.
    let heads = group.heads;
    group.heads.group = 1;
    let sinks = std::mem::replace(&mut group.sinks, device.cleared(heads.kv));
    group.attend();
    group.heads = heads;
    group.sinks = sinks;
    group.segments.remove(0);
    for (row, segment) in group.segments.iter_mut().enumerate() {
        segment.rows = row..row + 1;
    }
    let (_, y) = group.attend();
    read(device, [&y.values].into_iter().chain(&y.logsumexp))
}
