//! The shapes of real models, and inputs of those shapes that cost the host little to make.

use std::ops::Range;

use rollgraph_device::{
    Buffer, Device, Heads, PAGE_TOKENS, PagePool, PageSpan, Qkv, Segment, SegmentNode,
};

use crate::values::noise;

/// The number of distinct rows in a matrix. It is prime, so no wrapped offset finds the same
/// values.
pub(crate) const PERIOD: usize = 61;

/// How large the shapes of the large checks and of all that is timed are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// The shapes of real models.
    Real,
    /// Tiny shapes that take the same code paths on the host, for a rehearsal.
    Tiny,
}

/// The widths of a model, and the sizes of the batches that go through it.
#[derive(Clone, Copy)]
pub(crate) struct ModelShape {
    pub(crate) name: &'static str,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) vocab: usize,
    pub(crate) heads: Heads,
    /// The number of tokens in a micro-batch.
    pub(crate) tokens: usize,
    /// The number of responses that are decoded together.
    pub(crate) decode_batch: usize,
    pub(crate) prompt_tokens: usize,
    pub(crate) response_tokens: usize,
}

/// Qwen2.5-1.5B.
const MEDIUM: ModelShape = ModelShape {
    name: "1.5B",
    hidden: 1536,
    intermediate: 8960,
    vocab: 151_936,
    heads: Heads::new(2, 6, 128),
    tokens: 4096,
    decode_batch: 256,
    prompt_tokens: 128,
    response_tokens: 512,
};

/// Qwen2.5-7B, with the vocabulary of its smaller siblings. Its embedding exceeds 2³¹ bytes.
const LARGE: ModelShape = ModelShape {
    name: "7B",
    hidden: 3584,
    intermediate: 18_944,
    heads: Heads::new(4, 7, 128),
    ..MEDIUM
};
const _: () = assert!(LARGE.vocab * LARGE.hidden * size_of::<f32>() > 1 << 31);

const TINY: ModelShape = ModelShape {
    name: "tiny",
    hidden: 24,
    intermediate: 72,
    vocab: 130,
    heads: Heads::new(1, 7, 8),
    tokens: 16,
    decode_batch: 8,
    prompt_tokens: 3,
    response_tokens: 2,
};

impl Scale {
    pub(crate) fn checked(self) -> ModelShape {
        if self == Self::Real { LARGE } else { TINY }
    }

    pub(crate) fn timed(self) -> &'static [ModelShape] {
        if self == Self::Real { &[MEDIUM, LARGE] } else { &[TINY] }
    }
}

/// The given rows and columns of an endless matrix of values in `-1..1`. The host makes only its
/// distinct rows, and the device repeats them.
pub(crate) fn submatrix(
    device: &dyn Device,
    seed: usize,
    rows: &[usize],
    cols: &[usize],
) -> Buffer {
    let width = cols.iter().max().map_or(0, |last| last + 1);
    let mut distinct = Vec::with_capacity(PERIOD * cols.len());
    for row in 0..PERIOD {
        let values = noise(seed * PERIOD + row, width);
        distinct.extend(cols.iter().map(|col| values[*col]));
    }
    let sources = Vec::from_iter(rows.iter().map(|row| Some(row % PERIOD)));
    device.gather(device.upload(&distinct).matrix(cols.len()), &sources)
}

/// The first `rows` and `cols` of the endless matrix of [`submatrix`].
pub(crate) fn matrix(device: &dyn Device, seed: usize, rows: usize, cols: usize) -> Buffer {
    submatrix(device, seed, &Vec::from_iter(0..rows), &Vec::from_iter(0..cols))
}

pub(crate) fn qkv(device: &dyn Device, seed: usize, heads: Heads, tokens: usize) -> Qkv<Buffer> {
    let width = heads.kv * heads.dim;
    let mut q = matrix(device, seed, tokens, heads.group * width);
    // With scores this far apart, a key that is missed or misplaced changes the result.
    device.scale(&mut q, 4.0);
    let [k, v] = [1, 2].map(|offset| matrix(device, seed + offset, tokens, width));
    Qkv { q, k, v }
}

/// Sequences in a paged KV cache, each of which may continue another, as a response does its prompt.
#[derive(Default)]
pub(crate) struct PagedSequences {
    pub(crate) segments: Vec<Segment>,
    pub(crate) rows: Vec<SegmentNode>,
    pages: usize,
}

impl PagedSequences {
    /// Adds a prompt, and a response to it of each of these lengths.
    pub(crate) fn push(&mut self, prompt_tokens: usize, responses: &[usize]) {
        let prompt = self.segments.len();
        self.push_segment(None, prompt_tokens);
        responses.iter().for_each(|tokens| self.push_segment(Some(prompt), *tokens));
    }

    fn push_segment(&mut self, parent: Option<usize>, tokens: usize) {
        let mut context = parent.map_or(Vec::new(), |parent| self.segments[parent].context.clone());
        for first in (0..tokens).step_by(PAGE_TOKENS) {
            context.push(PageSpan { page: self.pages, len: PAGE_TOKENS.min(tokens - first) });
            self.pages += 1;
        }
        let rows: Range<usize> = self.tokens()..self.tokens() + tokens;
        self.rows.push(SegmentNode { parent, rows: rows.clone() });
        self.segments.push(Segment { rows, context });
    }

    pub(crate) fn tokens(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.rows.end)
    }

    /// The number of pairs of a query and a key that it attends to, for one head.
    pub(crate) fn scores(&self) -> usize {
        let of_segment = |segment: &Segment| {
            let own = segment.rows.len();
            own * segment.first_position() + own * (own + 1) / 2
        };
        self.segments.iter().map(of_segment).sum()
    }

    /// An empty KV cache with a page for every span of the sequences.
    pub(crate) fn cache(&self, device: &dyn Device, heads: Heads) -> PagePool {
        PagePool::with_pages(device, heads.page_len(), self.pages)
    }

    /// A decode step that computes each response's last token again.
    pub(crate) fn decode_step(&self) -> Vec<Segment> {
        let segments = self.segments.iter().zip(&self.rows);
        let responses = segments.filter(|(_, rows)| rows.parent.is_some()).enumerate();
        responses
            .map(|(at, (segment, _))| Segment {
                rows: at..at + 1,
                context: segment.context.clone(),
            })
            .collect()
    }
}
