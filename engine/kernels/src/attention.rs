//! Causal attention over pages of keys and values. One routine serves prompts, decoding and
//! training; samples of one prompt list the same pages, so it is stored and computed once.

use std::cell::RefCell;
use std::ops::Range;

use crate::gemm::blocks;
use crate::math::softmax;
use crate::pack::{aligned, transpose};
use crate::tile::{Ahead, Tile, Tiler, prefetch};
use crate::{Cpu, Mat, Precision};

/// Tokens in a page.
pub const PAGE_TOKENS: usize = 64;
/// Queries whose scores are held at once, which keeps memory linear in length.
const TILE_TOKENS: usize = 24;

/// The attention heads on one device.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// Key and value heads.
    pub kv: usize,
    /// Query heads for each of them.
    pub group: usize,
    /// Values in a head.
    pub dim: usize,
    /// A query sees only this many tokens, its own included.
    pub window: Option<usize>,
}

/// The first `len` tokens of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The page's index.
    pub page: usize,
    /// Tokens used.
    pub len: usize,
}

/// Consecutive tokens of one sequence. A batch's runs cover its rows in order.
#[derive(Clone, Debug)]
pub struct Run {
    /// The run's rows in the batch.
    pub rows: Range<usize>,
    /// Where the whole sequence so far lives. It ends with the run's own tokens.
    pub context: Vec<Span>,
}

impl Run {
    /// The position of the run's first token in its sequence.
    pub fn first_position(&self) -> usize {
        self.context.iter().map(|span| span.len).sum::<usize>() - self.rows.len()
    }

    /// Each page of the context, with the positions that it holds.
    fn pages(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.context.iter().scan(0, |next, span| {
            let start = std::mem::replace(next, *next + span.len);
            Some((span.page, start..*next))
        })
    }
}

impl Heads {
    /// Values in one layer's page: values as `[head][token][dim]`, then keys as `[head][dim][token]`.
    /// Keys come last, so that a vector load past a short row of values stays inside the page.
    pub fn page_len(self) -> usize {
        2 * self.kv * self.dim * PAGE_TOKENS
    }

    fn values_start(self, head: usize) -> usize {
        head * self.dim * PAGE_TOKENS
    }

    fn keys_start(self, head: usize) -> usize {
        self.values_start(self.kv + head)
    }

    pub(crate) fn scale(self) -> f32 {
        (self.dim as f32).sqrt().recip()
    }

    /// The positions that the query at `position` sees.
    pub(crate) fn visible(self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// Turns the scores of consecutive tokens, `[token][group][width]`, into weights.
    #[inline(always)]
    pub(crate) fn weigh(self, scores: &mut [f32], width: usize, first_position: usize) {
        for (row, scores) in scores.chunks_exact_mut(width).enumerate() {
            let visible = self.visible(first_position + row / self.group);
            scores[..visible.start].fill(0.0);
            scores[visible.end..].fill(0.0);
            softmax(&mut scores[visible]);
        }
    }
}

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 3]> = RefCell::default());

impl Cpu {
    /// Writes the batch's keys and values, `[token][head][dim]`, to their places in `pages`.
    pub fn store_kv(
        &self,
        heads: Heads,
        runs: &[Run],
        k: &[f32],
        v: &[f32],
        pages: &mut [&mut [f32]],
    ) {
        let width = heads.kv * heads.dim;
        let (k, v) = (Mat::new(k, width), Mat::new(v, width));
        let mut pages: Vec<_> = pages.iter_mut().map(Some).collect();
        let mut writes = Vec::new();
        for run in runs {
            let first = run.first_position();
            for (page, held) in run.pages().filter(|(_, held)| held.end > first) {
                let from = held.start.max(first);
                let rows = run.rows.start + from - first..run.rows.start + held.end - first;
                let page = pages[page].take().expect("only one run writes to a page");
                writes.push((page, from - held.start, rows));
            }
        }
        self.pool.each(writes.into_iter(), |(page, slot, rows)| {
            let keys = &mut page[heads.keys_start(0) + slot..];
            transpose(self.simd, k.part(rows.clone(), 0..width), keys, PAGE_TOKENS);
            for (slot, row) in (slot..).zip(rows) {
                for (head, values) in v.row(row).chunks_exact(heads.dim).enumerate() {
                    let start = heads.values_start(head) + slot * heads.dim;
                    page[start..][..heads.dim].copy_from_slice(values);
                }
            }
        });
    }

    /// Attends from `q` to the stored context. `q` and `out` are `[token][head][dim]`.
    pub fn attend(
        &self,
        heads: Heads,
        runs: &[Run],
        q: &[f32],
        pages: &[&mut [f32]],
        out: &mut [f32],
    ) {
        let width = heads.kv * heads.group * heads.dim;
        assert!(pages.iter().all(|page| page.is_empty() || page.len() == heads.page_len()));
        let mut rest = out;
        let mut tiles = Vec::new();
        for run in runs {
            for tokens in blocks(run.rows.len(), TILE_TOKENS) {
                let out = rest.split_off_mut(..tokens.len() * width).expect("runs fit the batch");
                let q = &q[(run.rows.start + tokens.start) * width..][..out.len()];
                tiles.push((run, run.first_position() + tokens.start, q, out));
            }
        }
        let tiler = Tiler::new(self.simd, Precision::F32);
        self.pool.each(tiles.into_iter(), |(run, position, q, out)| {
            SCRATCH.with_borrow_mut(|scratch| {
                self.simd.vectorize(
                    #[inline(always)]
                    || attend_tile(&tiler, heads, run, position, q, pages, out, scratch),
                );
            });
        });
    }
}

#[inline(always)]
#[allow(clippy::too_many_arguments)]
fn attend_tile(
    tiler: &Tiler,
    heads: Heads,
    run: &Run,
    position: usize,
    q: &[f32],
    pages: &[&mut [f32]],
    out: &mut [f32],
    [queries, scores, mixed]: &mut [Vec<f32>; 3],
) {
    let (dim, group_width) = (heads.dim, heads.group * heads.dim);
    let tokens = q.len() / (heads.kv * group_width);
    let (rows, seen) = (tokens * heads.group, heads.visible(position).start..position + tokens);
    // Room for whole vectors past the last score. Each page's excess is overwritten by the next.
    let width = seen.end + tiler.lanes;
    let (queries, mixed) = (aligned(queries, rows * dim), aligned(mixed, rows * dim));
    let scores = aligned(scores, rows * width);
    let spans = || {
        let in_sight =
            |(_, held): &(usize, Range<usize>)| held.end > seen.start && held.start < seen.end;
        run.pages().filter(in_sight).map(|(page, held)| {
            assert!(held.len() <= PAGE_TOKENS);
            (&pages[page][..heads.page_len()], held.start, held.end.min(seen.end) - held.start)
        })
    };
    let scale = heads.scale();
    for head in 0..heads.kv {
        let of_head = |token: usize| (token * heads.kv + head) * group_width;
        for (token, queries) in queries.chunks_exact_mut(group_width).enumerate() {
            for (query, q) in queries.iter_mut().zip(&q[of_head(token)..]) {
                *query = q * scale;
            }
        }
        let block = Tile {
            rows,
            cols: dim,
            depth: dim,
            p: queries.as_ptr(),
            p_stride: dim,
            q: std::ptr::null(),
            q_stride: PAGE_TOKENS,
            c: mixed.as_mut_ptr(),
            c_stride: dim,
            resume: false,
            ahead: Ahead::NONE,
        };
        for (page, start, len) in spans() {
            let (keys, values) =
                (&page[heads.keys_start(head)..], &page[heads.values_start(head)..]);
            if tokens == 1 {
                // Decoding reads each line once, from memory, in an order that is hard to predict.
                for row in keys.chunks(PAGE_TOKENS).take(dim) {
                    row[..len].iter().step_by(16).for_each(|line| prefetch(line));
                }
                values[..len * dim].iter().step_by(16).for_each(|line| prefetch(line));
            }
            let (cols, c) = (len.next_multiple_of(tiler.lanes), scores[start..].as_mut_ptr());
            // SAFETY: a row of keys is a whole number of vectors, and `width` leaves room for them.
            unsafe {
                tiler.run(Tile { cols, q: keys.as_ptr(), c, c_stride: width, ..block }, tiler.cols)
            };
        }
        heads.weigh(scores, width, position);
        for (index, (page, start, len)) in spans().enumerate() {
            let (p, q) = (scores[start..].as_ptr(), page[heads.values_start(head)..].as_ptr());
            let resume = index > 0;
            let block = Tile { depth: len, p, p_stride: width, q, q_stride: dim, resume, ..block };
            // SAFETY: `len` rows of values are in the page, with keys behind them to overrun into.
            unsafe { tiler.run(block, tiler.cols) };
        }
        for (token, mixed) in mixed.chunks_exact(group_width).enumerate() {
            out[of_head(token)..][..group_width].copy_from_slice(mixed);
        }
    }
}
