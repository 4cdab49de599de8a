//! Attention over a paged KV cache. One routine serves prefill, decode and training. The
//! samples of one prompt list the same pages, so the prompt is stored and computed once.

use std::cell::RefCell;
use std::ops::Range;

use rollgraph_numerics::{Heads, PAGE_TOKENS, Precision, Segment};

use crate::attention_decode::{ROWS_MAX, SUMS, multiply_in_order};
use crate::blocks::blocks;
use crate::math::{softmax, tanh};
use crate::pack::{aligned, transpose};
use crate::tile::{Microkernel, Prefetch, Tile};
use crate::{Cpu, Mat};

/// The number of tokens whose scores are held at once, which keeps memory linear in length.
const TILE_TOKENS: usize = 24;
/// The same for bidirectional heads, whose longer tiles waste no work on masked scores.
const BIDIRECTIONAL_TILE_TOKENS: usize = 72;
/// The most decode tokens that share one read of their common prompt.
const TILE_RESPONSES: usize = 8;

/// Where a head's values start in a layer's page, which holds values as `[head][token][dim]` and
/// then keys as `[head][dim][token]`. Keys come last, so that a vector load past a short row of
/// values stays inside the page.
fn values_start(heads: Heads, head: usize) -> usize {
    head * heads.dim * PAGE_TOKENS
}

fn keys_start(heads: Heads, head: usize) -> usize {
    values_start(heads, heads.kv + head)
}

/// Turns the scores of consecutive tokens, `[token][group][width]`, into attention weights. `sinks`
/// are those of the group.
#[inline(always)]
fn masked_softmax(
    heads: Heads,
    scores: &mut [f32],
    width: usize,
    first_position: usize,
    sinks: Option<&[f32]>,
) {
    let last_row = scores.len() / width - 1;
    for (row, scores) in scores.chunks_exact_mut(width).enumerate() {
        let seen_from = if heads.is_bidirectional { last_row } else { row };
        let visible = heads.visible(first_position + seen_from / heads.group);
        scores[..visible.start].fill(0.0);
        scores[visible.end..].fill(0.0);
        let scores = &mut scores[visible];
        if let Some(cap) = heads.soft_cap {
            scores.iter_mut().for_each(|score| *score = cap * tanh(*score / cap));
        }
        softmax(scores, sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[row % heads.group]));
    }
}

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 3]> = RefCell::default());

impl Cpu {
    /// Writes the batch's keys and values, `[token][head][dim]`, to their places in `pages`.
    pub fn store_kv(
        &self,
        heads: Heads,
        segments: &[Segment],
        k: &[f32],
        v: &[f32],
        pages: &mut [&mut [f32]],
    ) {
        let width = heads.kv * heads.dim;
        let k = Mat::new(k, width);
        let v = Mat::new(v, width);
        let mut pages: Vec<_> = pages.iter_mut().map(Some).collect();
        let mut writes = Vec::new();
        for segment in segments {
            let first = segment.first_position();
            for (page, positions) in segment.pages().filter(|(_, positions)| positions.end > first)
            {
                let from = positions.start.max(first);
                let rows =
                    segment.rows.start + from - first..segment.rows.start + positions.end - first;
                let page = pages[page].take().expect("only one segment writes to a page");
                writes.push((page, from - positions.start, rows));
            }
        }
        self.pool.each(writes.into_iter(), |(page, slot, rows)| {
            let keys = &mut page[keys_start(heads, 0) + slot..];
            transpose(self.simd, k.part(rows.clone(), 0..width), keys, PAGE_TOKENS);
            for (slot, row) in (slot..).zip(rows) {
                for (head, values) in v.row(row).chunks_exact(heads.dim).enumerate() {
                    let start = values_start(heads, head) + slot * heads.dim;
                    page[start..][..heads.dim].copy_from_slice(values);
                }
            }
        });
    }

    /// Attends from `q` to the stored context. `q` and `out` are `[token][head][dim]`, and
    /// `sinks` is `[head]`.
    pub fn attend(
        &self,
        heads: Heads,
        segments: &[Segment],
        q: &[f32],
        pages: &[&mut [f32]],
        out: &mut [f32],
        sinks: Option<&[f32]>,
    ) {
        let width = heads.kv * heads.group * heads.dim;
        assert!(pages.iter().all(|page| page.is_empty() || page.len() == heads.page_len()));
        let mut rest = out;
        let mut tiles = Vec::new();
        for queries in self.tiles(heads, segments) {
            let tokens: usize = queries.iter().map(|own| own.tokens.len()).sum();
            let out = rest.split_off_mut(..tokens * width).expect("segments fit the batch");
            let first = queries[0].segment.rows.start + queries[0].tokens.start;
            tiles.push((queries, &q[first * width..][..out.len()], out));
        }
        let kernel = Microkernel::new(self.simd, Precision::F32);
        self.pool.each(tiles.into_iter(), |(queries, q, out)| {
            SCRATCH.with_borrow_mut(|scratch| {
                self.simd.vectorize(
                    #[inline(always)]
                    || {
                        attend_tile(
                            &kernel,
                            heads,
                            &queries,
                            Queries { q, sinks },
                            pages,
                            out,
                            scratch,
                        )
                    },
                );
            });
        });
    }

    /// Cuts the rows into tiles: part of one segment, or the decode tokens of several segments that
    /// share a prefix.
    fn tiles<'a>(&self, heads: Heads, segments: &'a [Segment]) -> Vec<Vec<QueryRange<'a>>> {
        let together = (segments.len() / (2 * self.pool.threads())).clamp(1, TILE_RESPONSES);
        let are_alike = |a: &Segment, b: &Segment| {
            a.rows.len() == 1 && b.rows.len() == 1 && a.context[0] == b.context[0]
        };
        let tile_tokens =
            if heads.is_bidirectional { BIDIRECTIONAL_TILE_TOKENS } else { TILE_TOKENS };
        let mut tiles = Vec::new();
        for segments in segments.chunk_by(are_alike).flat_map(|alike| alike.chunks(together)) {
            for tokens in blocks(segments[0].rows.len(), tile_tokens) {
                let of = |segment: &'a Segment| {
                    let position = match heads.is_bidirectional {
                        true => segment.rows.len() - tokens.len(),
                        false => segment.first_position() + tokens.start,
                    };
                    QueryRange { segment, tokens: tokens.clone(), position }
                };
                tiles.push(segments.iter().map(of).collect());
            }
        }
        tiles
    }
}

/// The queries of consecutive tokens of a segment.
struct QueryRange<'a> {
    segment: &'a Segment,
    /// The tokens' indices within the segment.
    tokens: Range<usize>,
    /// The position of the first token in its sequence. Bidirectional tokens count as its last ones.
    position: usize,
}

/// Some rows of a tile attending to the first `len` tokens of a page, which start at `position`.
struct PageVisit {
    rows: Range<usize>,
    page: usize,
    position: usize,
    len: usize,
}

/// The pages that the rows of a tile attend to, in order. A page that all the tile's segments share
/// is visited once.
fn page_visits(heads: Heads, tile: &[QueryRange]) -> Vec<PageVisit> {
    let first = tile[0].segment;
    let rows_each = tile[0].tokens.len() * heads.group;
    let common = |own: &QueryRange| {
        own.segment.context.iter().zip(&first.context).take_while(|(a, b)| a == b).count()
    };
    let shared = tile.iter().map(common).min().unwrap_or(0);
    let mut visits = Vec::new();
    let mut visit = |queries: &[QueryRange], rows: Range<usize>, pages: Range<usize>| {
        let start = queries.iter().map(|own| heads.visible(own.position).start).min().unwrap_or(0);
        let end = queries.iter().map(|own| own.position + own.tokens.len()).max().unwrap_or(0);
        for (page, positions) in queries[0].segment.pages().take(pages.end).skip(pages.start) {
            assert!(positions.len() <= PAGE_TOKENS);
            if positions.end > start && positions.start < end {
                let position = positions.start;
                let len = positions.end.min(end) - positions.start;
                visits.push(PageVisit { rows: rows.clone(), page, position, len });
            }
        }
    };
    visit(tile, 0..tile.len() * rows_each, 0..shared);
    for at in 0..tile.len() {
        visit(&tile[at..=at], at * rows_each..(at + 1) * rows_each, shared..usize::MAX);
    }
    visits
}

/// A tile's queries, and the sinks of all heads.
#[derive(Clone, Copy)]
struct Queries<'a> {
    q: &'a [f32],
    sinks: Option<&'a [f32]>,
}

#[inline(always)]
fn attend_tile(
    kernel: &Microkernel,
    heads: Heads,
    tile: &[QueryRange],
    Queries { q, sinks }: Queries,
    pages: &[&mut [f32]],
    out: &mut [f32],
    [queries, scores, outputs]: &mut [Vec<f32>; 3],
) {
    let dim = heads.dim;
    let group_width = heads.group * heads.dim;
    let tokens = tile[0].tokens.len();
    let rows_each = tokens * heads.group;
    let visits = page_visits(heads, tile);
    // Padding for a whole page past the last score. Each page's excess is overwritten by the next.
    let width = tile.iter().map(|own| own.position).max().unwrap_or(0) + tokens + PAGE_TOKENS;
    let rows = tile.len() * rows_each;
    let queries = aligned(queries, rows * dim);
    let outputs = aligned(outputs, rows * dim);
    let scores = aligned(scores, rows * width);
    let scale = heads.scale();
    let is_decoding = |block: &Tile| tokens == 1 && block.rows <= ROWS_MAX;
    // What is read after `visit`: the next page from `start` on, or else the first from `then` on.
    let after = |visit: usize, start: usize, then: usize| match visits.get(visit + 1) {
        Some(next) => pages[next.page][start..].as_ptr(),
        None => pages[visits[0].page][then..].as_ptr(),
    };
    for head in 0..heads.kv {
        let of_head = |token: usize| (token * heads.kv + head) * group_width;
        for (token, queries) in queries.chunks_exact_mut(group_width).enumerate() {
            for (query, q) in queries.iter_mut().zip(&q[of_head(token)..]) {
                *query = q * scale;
            }
        }
        for (visit, PageVisit { rows, page, position, len }) in visits.iter().enumerate() {
            let keys = &pages[*page][keys_start(heads, head)..heads.page_len()];
            let block = Tile {
                rows: rows.len(),
                cols: len.next_multiple_of(kernel.lanes),
                depth: dim,
                p: queries[rows.start * dim..].as_ptr(),
                p_stride: dim,
                q: keys.as_ptr(),
                q_stride: PAGE_TOKENS,
                c: scores[rows.start * width + position..].as_mut_ptr(),
                c_stride: width,
                resume: false,
                ahead: Prefetch::NONE,
            };
            let next = after(visit, keys_start(heads, head), values_start(heads, head));
            // SAFETY: a row of keys is a page long, and `width` is padded for that.
            unsafe {
                match is_decoding(&block) {
                    true => multiply_in_order(Tile { cols: PAGE_TOKENS, ..block }, next),
                    false => kernel.run(block, kernel.cols),
                }
            }
        }
        let sinks = sinks.map(|sinks| &sinks[head * heads.group..]);
        for (own, scores) in tile.iter().zip(scores.chunks_exact_mut(rows_each * width)) {
            masked_softmax(heads, scores, width, own.position, sinks);
        }
        outputs.fill(0.0);
        for (visit, PageVisit { rows, page, position, len }) in visits.iter().enumerate() {
            let block = Tile {
                rows: rows.len(),
                cols: dim,
                depth: *len,
                p: scores[rows.start * width + position..].as_ptr(),
                p_stride: width,
                q: pages[*page][values_start(heads, head)..].as_ptr(),
                q_stride: dim,
                c: outputs[rows.start * dim..].as_mut_ptr(),
                c_stride: dim,
                resume: true,
                ahead: Prefetch::NONE,
            };
            let next = after(visit, values_start(heads, head), keys_start(heads, head + 1));
            // SAFETY: `len` rows of values are in the page, with keys behind them to overrun into.
            unsafe {
                match is_decoding(&block) && dim.is_multiple_of(SUMS) {
                    true => multiply_in_order(block, next),
                    false => kernel.run(block, kernel.cols),
                }
            }
        }
        for (token, outputs) in outputs.chunks_exact(group_width).enumerate() {
            out[of_head(token)..][..group_width].copy_from_slice(outputs);
        }
    }
}
