//! The paged KV cache of one rank.

use std::collections::BTreeSet;

use rollgraph_device::{Device, PAGE_TOKENS, PagePool, PageSpan, Pages};
use rollgraph_shape::{Architecture, Unit};

use crate::mesh::Mesh;

/// The keys and values of this rank's heads. Dropping it returns every page to the device.
pub(crate) struct KvCache {
    pool: PagePool,
    /// Where each of the model's layers starts within a page, if it is one of this stage's.
    layer_starts: Vec<usize>,
    /// The reference count of each page. A page gets its memory when a pass first needs it.
    ref_counts: Vec<usize>,
    /// The pages whose reference count is 0.
    free: BTreeSet<usize>,
}

/// Each layer of this rank's stage, with the values that it needs of a page.
fn layer_lens(mesh: &Mesh, architecture: &Architecture) -> impl Iterator<Item = (usize, usize)> {
    architecture.layers_of(mesh.layout, mesh.rank).map(|layer| {
        let attention = architecture.block(Unit::Layer(layer)).attention();
        let heads = attention.map(|attention| attention.local_heads(mesh.layout.tp, mesh.rank.tp));
        (layer, heads.map_or(0, |heads| heads.page_len()))
    })
}

/// The part of `context` that holds its first `tokens`.
pub(crate) fn first_tokens(context: &[PageSpan], mut tokens: usize) -> Vec<PageSpan> {
    let shorten = |span: &PageSpan| {
        let len = span.len.min(tokens);
        tokens -= len;
        (len > 0).then_some(PageSpan { len, ..*span })
    };
    context.iter().map_while(shorten).collect()
}

/// The number of new pages that [`KvCache::extend`] would take.
pub(crate) fn pages_to_extend(spans: &[PageSpan], tokens: usize) -> usize {
    let spare = spans.last().map_or(0, |last| PAGE_TOKENS - last.len);
    tokens.saturating_sub(spare).div_ceil(PAGE_TOKENS)
}

impl KvCache {
    /// A cache that keeps every layer of the stage, for decoding.
    pub(crate) fn persistent(mesh: &Mesh, architecture: &Architecture) -> Self {
        let mut cache = Self::transient(mesh, architecture);
        let mut page_len = 0;
        for (layer, len) in layer_lens(mesh, architecture) {
            cache.layer_starts[layer] = page_len;
            page_len += len;
        }
        cache.pool = PagePool::new(page_len);
        cache
    }

    /// A cache that each layer overwrites, for a batch that holds its whole context.
    pub(crate) fn transient(mesh: &Mesh, architecture: &Architecture) -> Self {
        let page_len = layer_lens(mesh, architecture).map(|(_, len)| len).max().unwrap_or(0);
        Self {
            pool: PagePool::new(page_len),
            layer_starts: vec![0; architecture.layers()],
            ref_counts: Vec::new(),
            free: BTreeSet::new(),
        }
    }

    /// Extends the block table `spans` by `tokens`. Its last page must not be shared.
    pub(crate) fn extend(&mut self, spans: &mut Vec<PageSpan>, mut tokens: usize) {
        while tokens > 0 {
            match spans.last_mut().filter(|span| span.len < PAGE_TOKENS) {
                Some(span) => {
                    let taken = tokens.min(PAGE_TOKENS - span.len);
                    span.len += taken;
                    tokens -= taken;
                }
                None => spans.push(PageSpan { page: self.new_page(), len: 0 }),
            }
        }
    }

    /// The block table of `tokens` in new pages.
    pub(crate) fn pages_for(&mut self, tokens: usize) -> Vec<PageSpan> {
        let mut spans = Vec::new();
        self.extend(&mut spans, tokens);
        spans
    }

    fn new_page(&mut self) -> usize {
        let page = self.free.pop_first().unwrap_or_else(|| {
            self.ref_counts.push(0);
            self.ref_counts.len() - 1
        });
        self.ref_counts[page] = 1;
        page
    }

    /// Adds a reference to each page of `spans`, which the caller must release too.
    pub(crate) fn retain(&mut self, spans: &[PageSpan]) {
        spans.iter().for_each(|span| self.ref_counts[span.page] += 1);
    }

    pub(crate) fn release(&mut self, spans: &[PageSpan]) {
        for span in spans {
            self.ref_counts[span.page] -= 1;
            if self.ref_counts[span.page] == 0 {
                self.pool.release(span.page);
                self.free.insert(span.page);
            }
        }
    }

    pub(crate) fn used_pages(&self) -> usize {
        self.ref_counts.len() - self.free.len()
    }

    /// The capacity of the pages in use, in tokens.
    pub(crate) fn tokens(&self) -> usize {
        self.used_pages() * PAGE_TOKENS
    }

    /// Gives memory to the pages that are new since the last pass.
    pub(crate) fn allocate(&mut self, device: &dyn Device) {
        let used = (0..self.ref_counts.len()).filter(|page| self.ref_counts[*page] > 0);
        self.pool.allocate(device, used);
    }

    /// Every page's part for `layer`.
    pub(crate) fn layer(&mut self, layer: usize) -> Pages<'_> {
        Pages { start: self.layer_starts[layer], pool: &mut self.pool }
    }
}
