//! Cuts the keys of decoded tokens into parts, as in Flash-Decoding. Neighbouring tokens that share a
//! prompt attend to it together, so it is read once.

use std::cmp::Reverse;
use std::ops::Range;

use rollgraph_device::DType;

use super::query_work::{Queries, Span, Tile};
use super::tiling::{BlockWork, Tiling};
use crate::Cost;
use crate::stream::words;

/// The number of thread blocks that fills a GPU, some four for each multiprocessor.
const BLOCKS: usize = 512;
/// The fewest turns that a part is cut to, since each also stores and merges its results.
const TURNS_MIN: usize = 2;

/// The work of `flash_decode` and `flash_merge`.
#[derive(Default)]
pub(super) struct DecodeWork {
    pub(super) tiles: Vec<Tile>,
    /// For each token, `struct Merge` in the kernels.
    pub(super) merges: Vec<[u64; 3]>,
    /// The rows of the partial results, token by token.
    pub(super) part_rows: Vec<[u64; 1]>,
}

/// The thread blocks for each KV head. They depend on nothing but the number of `tokens`, so a CUDA
/// graph can replay the launch. Some are for the shared prompts.
pub(super) fn blocks(tiling: Tiling, tokens: usize) -> usize {
    if tokens == 0 { 0 } else { (tokens + tokens / 4).max(BLOCKS.div_ceil(tiling.kv)) }
}

/// Neighbouring tokens, by their indices, with keys that they have in common.
struct SharedKeys {
    tokens: Range<usize>,
    keys: Range<usize>,
}

/// Where the prefix ends that `tokens[at]` shares with the next row's token, or 0.
fn shared_end(tokens: &[Queries], spans: &[Span], at: usize) -> usize {
    let own = &tokens[at];
    let next = tokens.get(at + 1).filter(|next| next.rows.start == own.rows.end);
    let theirs = next.map_or(&[][..], |next| &spans[next.spans.clone()]);
    let common = spans[own.spans.clone()].iter().zip(theirs).take_while(|(a, b)| a == b);
    common.last().map_or(0, |(span, _)| span.end())
}

/// Divides each token's keys into those that it shares with its neighbours, and its own.
fn shared_keys(tiling: Tiling, tokens: &[Queries], spans: &[Span]) -> Vec<SharedKeys> {
    let together_max = tiling.decode.kept / tiling.group;
    let mut all = Vec::new();
    let mut start = 0;
    while start < tokens.len() {
        let shared = if together_max > 1 { shared_end(tokens, spans, start) } else { 0 };
        let is_alike = |at: &usize| shared > 0 && shared_end(tokens, spans, *at) == shared;
        let others = (start..start + together_max - 1).take_while(is_alike).count();
        let run = start..start + 1 + others;
        let first = tokens[run.clone()].iter().fold(shared, |first, own| first.min(own.keys.start));
        all.push(SharedKeys { tokens: run.clone(), keys: first..shared });
        for at in run.clone() {
            let keys = shared.max(tokens[at].keys.start)..tokens[at].keys.end;
            all.push(SharedKeys { tokens: at..at + 1, keys });
        }
        start = run.end;
    }
    all.retain(|shared| !shared.keys.is_empty());
    all
}

impl DecodeWork {
    pub(super) fn new(tiling: Tiling, tokens: &[Queries], spans: &[Span]) -> Self {
        let streamed = tiling.decode.streamed;
        let all = shared_keys(tiling, tokens, spans);
        let total: usize = all.iter().map(|shared| shared.keys.len().div_ceil(streamed)).sum();
        // Enough parts to fill the GPU, and none much longer than the others.
        let limit = (total * tiling.kv).div_ceil(BLOCKS).min(2 * total / all.len().max(1));
        let limit = limit.max(TURNS_MIN);

        let mut work = Self::default();
        let mut part_rows = vec![Vec::new(); tokens.len()];
        let mut next_part_row = 0;
        for SharedKeys { tokens: run, keys } in all {
            let own = &tokens[run.start];
            let turns = keys.len().div_ceil(streamed);
            let part_keys = turns.div_ceil(turns.div_ceil(limit)) * streamed;
            for first in keys.clone().step_by(part_keys) {
                work.tiles.push(Tile {
                    row: own.rows.start,
                    queries: 0..run.len() * tiling.group,
                    keys: first..keys.end.min(first + part_keys),
                    usual_end: own.usual_end(),
                    first_span: own.span_of(spans, first),
                    part_row: Some(next_part_row),
                });
                for rows in &mut part_rows[run.clone()] {
                    rows.push(words![next_part_row]);
                    next_part_row += 1;
                }
            }
        }
        work.tiles.sort_by_key(|tile| Reverse(tile.keys.len()));
        for (own, rows) in tokens.iter().zip(part_rows) {
            let first = work.part_rows.len();
            work.part_rows.extend(rows);
            work.merges.push(words![own.rows.start, first, work.part_rows.len()]);
        }
        work
    }

    /// The cost of `flash_decode`.
    pub(super) fn cost(&self, tiling: Tiling) -> Cost {
        let streamed = tiling.decode.streamed;
        let mut all = vec![BlockWork::default(); blocks(tiling, self.merges.len())];
        for (block, tile) in (0..all.len()).cycle().zip(&self.tiles) {
            let turns = tile.usual_keys().div_ceil(streamed);
            let query_bytes = tiling.row_bytes() + DType::F32.bytes(tiling.dim);
            let block = &mut all[block];
            block.turns += turns;
            block.bytes += tile.queries.len() * query_bytes;
            block.bytes += 2 * tile.usual_keys() * tiling.row_bytes();
            block.flops += 2 * tiling.product_flops(tile.queries.len(), turns * streamed);
        }
        tiling.cost(&all)
    }

    /// The cost of `flash_merge`, whose blocks take eight queries each.
    pub(super) fn merge_cost(&self, tiling: Tiling) -> Cost {
        let heads = tiling.kv * tiling.group;
        let head_bytes = self.part_rows.len() * DType::F32.bytes(tiling.dim + 1)
            + self.merges.len() * tiling.row_bytes();
        let rows_moved = self.merges.iter().map(|[_, first, end]| (end - first) as usize + 1);
        Cost::bytes(heads * head_bytes).blocks(rows_moved)
    }
}
