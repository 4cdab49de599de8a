//! Trees of sequences, and attention over them on any device.

use rollgraph_device::{
    AttentionOutput, Buffer, Device, Heads, PAGE_TOKENS, PagePool, PageSpan, Pages, Precision, Qkv,
    Segment, SegmentNode, Sinks, mix,
};

/// Each segment's parent and length.
pub(crate) type Tree<'a> = &'a [(Option<usize>, usize)];

pub(crate) fn open(precision: Precision, is_batch_invariant: bool) -> Box<dyn Device> {
    let gpus = rollgraph_cuda_host::gpus("cuda:0").unwrap();
    gpus.with_batch_invariance(is_batch_invariant).open(0, precision, None).unwrap()
}

pub(crate) fn windowed(window: usize, heads: Heads) -> Heads {
    Heads { window: Some(window), ..heads }
}

/// `len` values between `-spread` and `spread` that bf16 holds exactly.
pub(crate) fn noise(seed: u64, len: usize, spread: f32) -> Vec<f32> {
    (0..len as u64).map(|at| f32::from(mix(seed, at) as i8) / 128.0 * spread).collect()
}

pub(crate) fn read(device: &dyn Device, buffer: &Buffer) -> Vec<f32> {
    device.synchronize().unwrap();
    device.read(buffer.view()).unwrap().into_owned()
}

/// A KV cache of two layers, of which the second is used.
pub(crate) struct Cache<'a> {
    pub(crate) device: &'a dyn Device,
    pub(crate) heads: Heads,
    pub(crate) pool: PagePool,
    pub(crate) sinks: Option<Buffer>,
    pages: usize,
}

impl<'a> Cache<'a> {
    pub(crate) fn new(device: &'a dyn Device, heads: Heads, has_sinks: bool) -> Self {
        let sinks = has_sinks.then(|| device.upload(&noise(9, heads.kv * heads.group, 4.0)));
        Self { device, heads, pool: PagePool::new(2 * heads.page_len()), sinks, pages: 0 }
    }

    /// `context`, followed by `tokens` in new pages.
    pub(crate) fn extended(&mut self, context: &[PageSpan], tokens: usize) -> Vec<PageSpan> {
        let mut context = context.to_vec();
        for first in (0..tokens).step_by(PAGE_TOKENS) {
            context.push(PageSpan { page: self.pages, len: PAGE_TOKENS.min(tokens - first) });
            self.pool.allocate(self.device, [self.pages]);
            self.pages += 1;
        }
        context
    }

    /// Adds a token to `context`, whose last page is its own.
    pub(crate) fn grow(&mut self, context: &mut Vec<PageSpan>) {
        match context.last_mut().filter(|last| last.len < PAGE_TOKENS) {
            Some(last) => last.len += 1,
            None => *context = self.extended(context, 1),
        }
    }

    pub(crate) fn segments(&mut self, tree: Tree) -> Vec<Segment> {
        let mut segments = Vec::<Segment>::new();
        for &(parent, len) in tree {
            let start = segments.last().map_or(0, |last| last.rows.end);
            let context = self.extended(parent.map_or(&[], |at| &segments[at].context), len);
            segments.push(Segment { rows: start..start + len, context });
        }
        segments
    }

    /// The queries, keys and values of these tokens of an endless random sequence.
    pub(crate) fn inputs(&self, tokens: &[usize]) -> Qkv<Buffer> {
        let width = self.heads.kv * self.heads.dim;
        let [q, k, v] = [(0, self.heads.group, 4.0), (1, 1, 1.0), (2, 1, 1.0)].map(|kind| {
            let (seed, heads, spread) = kind;
            let row = |token: &usize| noise(mix(seed, *token as u64), heads * width, spread);
            self.device.upload(&Vec::from_iter(tokens.iter().flat_map(row)))
        });
        Qkv { q, k, v }
    }

    pub(crate) fn attend(&mut self, segments: &[Segment], x: &Qkv<Buffer>) -> AttentionOutput {
        let pages = Pages { pool: &mut self.pool, start: self.heads.page_len() };
        let sinks = self.sinks.as_ref().map(Buffer::view);
        self.device.attend(self.heads, segments, x.as_ref(), pages, sinks)
    }

    /// The gradients of the queries, the keys, the values and any sinks.
    pub(crate) fn backward(&self, tree: Tree, x: &Qkv<Buffer>, y: &AttentionOutput) -> Vec<Buffer> {
        let device = self.device;
        let mut nodes = Vec::<SegmentNode>::new();
        for &(parent, len) in tree {
            let start = nodes.last().map_or(0, |last| last.rows.end);
            nodes.push(SegmentNode { parent, rows: start..start + len });
        }
        let dy = device.upload(&noise(3, x.q.len(), 1.0));
        let mut gradient = self.sinks.as_ref().map(|own| device.upload(&noise(4, own.len(), 1.0)));
        let sinks = self.sinks.as_ref().zip(gradient.as_mut());
        let sinks = sinks.map(|(values, gradient)| Sinks { values: values.view(), gradient });
        let dx = device.attend_backward(self.heads, &nodes, x.as_ref(), y.as_ref(), &dy, sinks);
        [dx.q, dx.k, dx.v].into_iter().chain(gradient).collect()
    }

    /// Frees the pages that the window of no segment reaches.
    pub(crate) fn free_old_pages(&mut self, segments: &[Segment]) {
        let is_seen = |page: usize| {
            segments.iter().any(|segment| {
                let first = self.heads.visible(segment.first_position()).start;
                segment.pages().any(|(own, positions)| own == page && positions.end > first)
            })
        };
        let old = Vec::from_iter((0..self.pages).filter(|page| !is_seen(*page)));
        old.into_iter().for_each(|page| self.pool.release(page));
    }
}

/// The outputs and gradients of `tree`, and then the outputs of a pass that decodes a token after
/// each segment that has a parent, and prefills three after the first of those.
pub(crate) fn all_passes(mut cache: Cache, tree: Tree) -> Vec<Vec<f32>> {
    let segments = cache.segments(tree);
    let tokens = segments[segments.len() - 1].rows.end;
    let x = cache.inputs(&Vec::from_iter(0..tokens));
    let y = cache.attend(&segments, &x);
    let mut results = cache.backward(tree, &x, &y);
    results.push(y.values);

    let responses = segments.iter().zip(tree).filter(|(_, (parent, _))| parent.is_some());
    let lens = responses.clone().map(|(segment, _)| (segment, 1));
    let mut next = Vec::<Segment>::new();
    for (segment, len) in lens.chain(responses.take(1).map(|(segment, _)| (segment, 3))) {
        let start = next.last().map_or(0, |last| last.rows.end);
        let context = cache.extended(&segment.context, len);
        next.push(Segment { rows: start..start + len, context });
    }
    cache.free_old_pages(&next);
    let x = cache.inputs(&Vec::from_iter(tokens..tokens + next[next.len() - 1].rows.end));
    results.push(cache.attend(&next, &x).values);
    results.iter().map(|result| read(cache.device, result)).collect()
}
