//! Cuts a batch into the tiles and token ranges of `attention.cu`. Each tile is one thread block's
//! work, and the longest come first, so that none is left running alone at the end.

use std::cmp::Reverse;

use rollgraph_device::{Heads, PAGE_TOKENS, Segment, SegmentNode};

use crate::Address;
use crate::stream::words;
use crate::tile_sizes::TileSizes;

/// The backward pass for keys is cut into about this many blocks, some four for each multiprocessor.
const KEY_BLOCKS: usize = 512;
/// The fewest iterations that a block of the keys' backward pass is cut to, since each block also
/// loads and stores its tile.
const KEY_ITERATIONS_MIN: usize = 16;

/// Consecutive tokens of one sequence, from `row` of the batch and `position` in the sequence on.
#[derive(Clone, Copy)]
struct TokenRange {
    row: usize,
    position: usize,
    tokens: usize,
}

impl TokenRange {
    /// The range without its first `tokens`.
    fn after(self, tokens: usize) -> Self {
        Self {
            row: self.row + tokens,
            position: self.position + tokens,
            tokens: self.tokens - tokens,
        }
    }

    fn words(self) -> [u64; 3] {
        words![self.row, self.position, self.tokens]
    }
}

/// Tiles of queries, and the keys that are streamed past each.
#[derive(Default)]
pub(super) struct QueryWork {
    /// Each tile, as the kernels' `struct Tile`.
    pub(super) tiles: Vec<[u64; 6]>,
    /// The keys to stream, as the kernels' `struct TokenRange` or `struct Page`.
    pub(super) ranges: Vec<[u64; 3]>,
}

impl QueryWork {
    fn push(
        &mut self,
        own: TokenRange,
        group: usize,
        sizes: TileSizes,
        seen: impl Iterator<Item = [u64; 3]>,
    ) {
        let first_range = self.ranges.len();
        let rows = own.tokens * group;
        self.ranges.extend(seen);
        for first in (0..rows).step_by(sizes.kept) {
            let count = sizes.kept.min(rows - first);
            let end_range = self.ranges.len();
            self.tiles.push(words![own.row, own.position, first, count, first_range, end_range]);
        }
    }

    /// Sorts the tiles by their last position, since later queries attend to more keys.
    fn longest_first(mut self, group: usize) -> Self {
        let last_position =
            |[_, position, first, count, ..]: &[u64; 6]| position + (first + count) / group as u64;
        self.tiles.sort_by_key(|tile| Reverse(last_position(tile)));
        self
    }
}

/// The work of a forward pass.
pub(super) struct ForwardWork {
    pub(super) queries: QueryWork,
    /// Where each token's key and value go (vLLM's slot mapping), as the kernels' `struct Slot`.
    pub(super) slots: Vec<[u64; 2]>,
}

impl ForwardWork {
    /// `pages` has the address of each page that may be used.
    pub(super) fn new(
        segments: &[Segment],
        pages: &[Option<Address>],
        group: usize,
        sizes: TileSizes,
    ) -> Self {
        let mut queries = QueryWork::default();
        let mut slots = Vec::new();
        for segment in segments {
            assert_eq!(segment.rows.start, slots.len(), "segments cover the batch in order");
            let own = TokenRange {
                row: segment.rows.start,
                position: segment.first_position(),
                tokens: segment.rows.len(),
            };
            let mut end = 0;
            let context = segment.context.iter().map(|span| {
                let page = pages[span.page].expect("a segment's pages have memory for the layer");
                assert!(span.len <= PAGE_TOKENS, "a span lies within its page");
                let start = end;
                end += span.len;
                let fresh = own.position.saturating_sub(start)..span.len;
                slots.extend(fresh.map(|token| words![page, token]));
                words![page, start, span.len]
            });
            queries.push(own, group, sizes, context);
        }
        Self { queries: queries.longest_first(group), slots }
    }
}

/// Tiles of keys, each with a part of the queries that see it. One block for all the queries that
/// see a shared prompt would take several times as long as the rest of the pass.
#[derive(Default)]
pub(super) struct KeyWork {
    /// Each tile, as the kernels' `struct KeyTile`.
    pub(super) tiles: Vec<[u64; 7]>,
    /// The queries to stream, as the kernels' `struct TokenRange`.
    pub(super) ranges: Vec<[u64; 3]>,
    /// The tiles that have several parts, as the kernels' `struct Split`.
    pub(super) splits: Vec<[u64; 4]>,
    /// The number of rows that hold the partial sums of the split tiles.
    pub(super) part_rows: usize,
}

/// Counts a kernel's loop iterations: in each, a thread block streams one batch of rows past its
/// tile.
#[derive(Clone, Copy)]
struct Iterations {
    group: usize,
    streamed: usize,
}

impl Iterations {
    fn of(self, queries: &[TokenRange]) -> usize {
        queries.iter().map(|segment| (segment.tokens * self.group).div_ceil(self.streamed)).sum()
    }

    /// `queries`, in order, in parts of at most `limit` iterations, or of one token.
    fn cut(self, queries: &[TokenRange], limit: usize) -> Vec<Vec<TokenRange>> {
        let mut parts = Vec::new();
        let mut part = Vec::new();
        let mut left = limit;
        for mut rest in queries.iter().copied() {
            while rest.tokens > 0 {
                if left * self.streamed < self.group && !part.is_empty() {
                    parts.push(std::mem::take(&mut part));
                    left = limit;
                }
                let tokens = (left * self.streamed / self.group).clamp(1, rest.tokens);
                let taken = TokenRange { tokens, ..rest };
                left = left.saturating_sub(self.of(&[taken]));
                part.push(taken);
                rest = rest.after(tokens);
            }
        }
        parts.push(part);
        parts
    }
}

impl KeyWork {
    /// `descendants` has, for each of `segments`, the later ones that see it.
    fn new(
        segments: &[TokenRange],
        descendants: &[Vec<TokenRange>],
        heads: Heads,
        sizes: TileSizes,
    ) -> Self {
        // For each tile, its segment from the tile's first token on, and then the descendants.
        let mut readers = Vec::new();
        for (segment, descendants) in segments.iter().zip(descendants) {
            for first in (0..segment.tokens).step_by(sizes.kept) {
                readers.push([&[segment.after(first)], &descendants[..]].concat());
            }
        }
        let iterations = Iterations { group: heads.group, streamed: sizes.streamed };
        let total: usize = readers.iter().map(|queries| iterations.of(queries)).sum();
        let limit = (total * heads.kv).div_ceil(KEY_BLOCKS).max(KEY_ITERATIONS_MIN);

        let mut work = Self::default();
        let mut tiles = Vec::new();
        for queries in readers {
            let TokenRange { row, position, tokens } = queries[0];
            let count = tokens.min(sizes.kept);
            let parts = iterations.cut(&queries, limit);
            let is_split = parts.len() > 1;
            if is_split {
                work.splits.push(words![row, count, work.part_rows, parts.len()]);
            }
            for part in parts {
                let first = work.ranges.len();
                let end = work.ranges.len() + part.len();
                let part_row = is_split.then_some(work.part_rows);
                tiles.push((
                    iterations.of(&part),
                    words![row, position, 0usize, count, first, end, part_row],
                ));
                work.ranges.extend(part.into_iter().map(TokenRange::words));
                work.part_rows += if is_split { count } else { 0 };
            }
        }
        tiles.sort_by_key(|(iterations, _)| Reverse(*iterations));
        work.tiles = tiles.into_iter().map(|(_, tile)| tile).collect();
        work
    }
}

/// The work of a backward pass.
pub(super) struct BackwardWork {
    pub(super) queries: QueryWork,
    pub(super) keys: KeyWork,
}

impl BackwardWork {
    pub(super) fn new(segments: &[SegmentNode], heads: Heads, sizes: TileSizes) -> Self {
        let mut queries = QueryWork::default();
        let mut ranges = Vec::<TokenRange>::new();
        let mut descendants = vec![Vec::new(); segments.len()];
        for (index, SegmentNode { parent, rows }) in segments.iter().enumerate() {
            let covered = ranges.last().map_or(0, |last| last.row + last.tokens);
            assert_eq!(rows.start, covered, "segments cover the batch in order");
            let position =
                parent.map_or(0, |segment| ranges[segment].position + ranges[segment].tokens);
            let own = TokenRange { row: rows.start, position, tokens: rows.len() };
            ranges.push(own);
            let path_from_root = SegmentNode::path_from_root(segments, index);
            queries.push(
                own,
                heads.group,
                sizes,
                path_from_root.iter().map(|segment| ranges[*segment].words()),
            );
            for ancestor in &path_from_root[..path_from_root.len() - 1] {
                descendants[*ancestor].push(own);
            }
        }
        let keys = KeyWork::new(&ranges, &descendants, heads, sizes);
        Self { queries: queries.longest_first(heads.group), keys }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QWEN_HALF_B: Heads = Heads::new(2, 7, 64);

    /// Each prompt with its responses.
    fn tree(prompts: usize, prompt_tokens: usize, responses: &[usize]) -> Vec<SegmentNode> {
        let mut segments = Vec::<SegmentNode>::new();
        for _ in 0..prompts {
            let prompt = segments.len();
            for (at, tokens) in [prompt_tokens].iter().chain(responses).enumerate() {
                let start = segments.last().map_or(0, |last| last.rows.end);
                segments.push(SegmentNode {
                    parent: (at > 0).then_some(prompt),
                    rows: start..start + tokens,
                });
            }
        }
        segments
    }

    /// The iterations of each block, in the order in which they start.
    fn iterations_of_blocks(work: &KeyWork) -> Vec<u64> {
        let iterations = |[.., tokens]: &[u64; 3]| (tokens * 7).div_ceil(32);
        let of = |[.., first, end, _]: &[u64; 7]| {
            work.ranges[*first as usize..*end as usize].iter().map(iterations).sum()
        };
        work.tiles.iter().map(of).collect()
    }

    #[test]
    fn no_block_streams_all_the_readers_of_a_shared_prompt() {
        // Uncut, the prompt's first tile would take 364 iterations with three responses, and 924
        // with eight.
        for (prompts, responses, longest) in [(1, 3, 16), (4, 8, 92)] {
            let segments = tree(prompts, 128, &vec![511; responses]);
            let work = BackwardWork::new(&segments, QWEN_HALF_B, TileSizes::default()).keys;
            let iterations = iterations_of_blocks(&work);
            assert_eq!(iterations[0], longest);
            assert!(iterations.is_sorted_by(|a, b| a >= b));
            assert!(
                iterations.len() * QWEN_HALF_B.kv >= 2 * 132,
                "an H100 has 132 multiprocessors"
            );
        }
    }

    #[test]
    fn the_partial_sums_take_little_memory_however_many_share_a_prompt() {
        for segments in
            [tree(1, 8192, &[3; 512]), tree(1, 128, &[4096; 8]), tree(64, 100, &[150; 2])]
        {
            let work = BackwardWork::new(&segments, QWEN_HALF_B, TileSizes::default()).keys;
            assert!(work.part_rows * QWEN_HALF_B.kv <= 2 * KEY_BLOCKS * 64, "{}", work.part_rows);
        }
    }
}
