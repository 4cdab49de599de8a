//! How a group of ranks divides a model.

use std::fmt::{self, Display};
use std::ops::Range;

use crate::{Architecture, Form, Head, Part, Region, Tensor, Unit};

/// Degrees of parallelism. Their product is the number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Data parallelism: replicas that take different prompts.
    pub dp: usize,
    /// Tensor parallelism: ranks that split each layer's heads and widths.
    pub tp: usize,
    /// Pipeline parallelism: stages that split the layers.
    pub pp: usize,
    /// Replicas split the optimizer state (1), the gradients too (2), and the weights too (3).
    pub zero: u8,
}

/// A rank's index along each axis of a [`Layout`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rank {
    /// Its replica.
    pub dp: usize,
    /// Its slice of each layer.
    pub tp: usize,
    /// Its stage.
    pub pp: usize,
}

/// Part `index` of `len` things cut into `parts` that differ by at most one.
pub fn even_share(len: usize, parts: usize, index: usize) -> Range<usize> {
    (len * index).div_ceil(parts)..(len * (index + 1)).div_ceil(parts)
}

impl Layout {
    /// One rank that holds everything.
    pub const SINGLE: Self = Self { dp: 1, tp: 1, pp: 1, zero: 0 };

    /// The number of ranks.
    pub fn ranks(self) -> usize {
        self.dp * self.tp * self.pp
    }

    /// The rank of a group's `index`th device. Tensor-parallel ranks talk most, so they are neighbours.
    pub fn rank(self, index: usize) -> Rank {
        Rank { tp: index % self.tp, dp: index / self.tp % self.dp, pp: index / (self.tp * self.dp) }
    }

    /// The inverse of [`rank`](Self::rank).
    pub fn index(self, rank: Rank) -> usize {
        (rank.pp * self.dp + rank.dp) * self.tp + rank.tp
    }

    /// The rank of replica `dp` that speaks for it: one on the last stage, where results appear.
    pub fn leader(self, dp: usize) -> Rank {
        Rank { dp, tp: 0, pp: self.pp - 1 }
    }

    /// Replica `dp`'s rows of `region` if ZeRO has reached `stage`, else all of it.
    pub fn zero_share(self, stage: u8, region: &Region, dp: usize) -> Region {
        if self.zero < stage {
            return region.clone();
        }
        let (share, start) = (even_share(region.rows.len(), self.dp, dp), region.rows.start);
        Region { rows: start + share.start..start + share.end, cols: region.cols.clone() }
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dp{}", self.dp)?;
        let more = [("tp", self.tp, 1), ("pp", self.pp, 1), ("zero", self.zero.into(), 0)];
        more.iter()
            .filter(|(_, n, off)| n != off)
            .try_for_each(|(axis, n, _)| write!(f, ",{axis}{n}"))
    }
}

impl Tensor {
    /// Whether every tensor-parallel slice has all of it, but sees only a part of its gradient.
    pub fn is_summed_over_slices(&self) -> bool {
        let closes_block = matches!(self.part, Part::AttentionOut | Part::Down);
        match self.form {
            Form::AdapterA => !closes_block,
            Form::AdapterB => closes_block,
            Form::Weight | Form::Bias => matches!(self.part, Part::QueryNorm | Part::KeyNorm),
        }
    }
}

impl Architecture {
    /// The largest tensor-parallel degree: a key and value head is never split or copied.
    pub fn tp_max(&self) -> usize {
        self.kv_heads.min(self.ffn).min(self.vocab)
    }

    /// The layers of `rank`'s stage.
    pub fn layers_of(&self, layout: Layout, rank: Rank) -> Range<usize> {
        even_share(self.layers(), layout.pp, rank.pp)
    }

    /// The key and value heads of `rank`. Their query heads go with them.
    pub fn kv_heads_of(&self, layout: Layout, rank: Rank) -> Range<usize> {
        even_share(self.kv_heads, layout.tp, rank.tp)
    }

    /// The part of `tensor` that `rank` computes with, if its stage uses it.
    pub fn region(&self, tensor: &Tensor, layout: Layout, rank: Rank) -> Option<Region> {
        let last = rank.pp + 1 == layout.pp;
        let used = match tensor.unit {
            Unit::Input => rank.pp == 0 || last && self.is_tied(tensor),
            Unit::Layer(layer) => self.layers_of(layout, rank).contains(&layer),
            Unit::Output => last,
        };
        let even = |len: usize| even_share(len, layout.tp, rank.tp);
        let by_heads = |len: usize| {
            let (heads, width) = (self.kv_heads_of(layout, rank), len / self.kv_heads);
            heads.start * width..heads.end * width
        };
        let (mut rows, mut cols) = (0..tensor.rows, 0..tensor.cols);
        let has_outputs = tensor.form != Form::AdapterA;
        let has_inputs = matches!(tensor.form, Form::Weight | Form::AdapterA);
        match tensor.part {
            Part::Query | Part::Key | Part::Value if has_outputs => rows = by_heads(tensor.rows),
            Part::AttentionOut if has_inputs => cols = by_heads(tensor.cols),
            Part::Embedding | Part::Gate | Part::Up if has_outputs => rows = even(tensor.rows),
            Part::Head if matches!(self.head, Head::Vocabulary { .. }) => rows = even(tensor.rows),
            Part::Down if has_inputs => cols = even(tensor.cols),
            _ => {}
        }
        used.then_some(Region { rows, cols })
    }

    /// The part of `tensor` that `rank` keeps between uses, if any.
    pub fn held_region(&self, tensor: &Tensor, layout: Layout, rank: Rank) -> Option<Region> {
        self.region(tensor, layout, rank).map(|region| layout.zero_share(3, &region, rank.dp))
    }

    /// Whether `rank` is the one, among the stages and slices that hold the same part of `tensor`,
    /// that counts it in a norm or an export.
    pub fn is_first_holder(&self, tensor: &Tensor, layout: Layout, rank: Rank) -> bool {
        let region = |rank| self.region(tensor, layout, rank);
        let copied_slice = rank.tp > 0 && region(rank) == region(Rank { tp: 0, ..rank });
        let copied_stage = rank.pp > 0 && tensor.unit == Unit::Input;
        region(rank).is_some() && !copied_slice && !copied_stage
    }
}
