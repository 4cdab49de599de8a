//! The axes along which a group of ranks divides a model.

use std::fmt::{self, Display};
use std::ops::Range;

use crate::region::Region;
use crate::tensors::Tensor;

/// Degrees of parallelism. The product of `dp`, `tp` and `pp` is the number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Data parallelism: replicas that take different prompts.
    pub dp: usize,
    /// Tensor parallelism: ranks that split each layer's heads and widths.
    pub tp: usize,
    /// Pipeline parallelism: stages that split the layers.
    pub pp: usize,
    /// Expert parallelism: neighbouring replicas that split each layer's experts. It divides `dp`.
    pub ep: usize,
    /// Replicas split the optimizer state (1), the gradients too (2), and the weights too (3).
    pub zero: u8,
}

/// A rank's index along each axis of a [`Layout`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rank {
    /// The data-parallel replica.
    pub dp: usize,
    /// The tensor-parallel rank.
    pub tp: usize,
    /// The pipeline stage.
    pub pp: usize,
}

/// Part `index` of `len` things cut into `parts` that differ by at most one.
pub fn even_share(len: usize, parts: usize, index: usize) -> Range<usize> {
    (len * index).div_ceil(parts)..(len * (index + 1)).div_ceil(parts)
}

impl Layout {
    /// One rank that holds everything.
    pub const SINGLE: Self = Self { dp: 1, tp: 1, pp: 1, ep: 1, zero: 0 };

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

    /// The rank that holds replica `dp`'s results: the first TP rank of its last stage.
    pub fn leader(self, dp: usize) -> Rank {
        Rank { dp, tp: 0, pp: self.pp - 1 }
    }

    /// Whether replicas meet within every pass, so that each must make as many passes as the others.
    pub fn is_lockstep(self) -> bool {
        self.zero == 3 || self.ep > 1
    }

    /// Which of a layer's `experts` are on `rank`.
    pub fn experts_of(self, experts: usize, rank: Rank) -> Range<usize> {
        let of_replica = even_share(experts, self.ep, rank.dp % self.ep);
        let own = even_share(of_replica.len(), self.tp, rank.tp);
        of_replica.start + own.start..of_replica.start + own.end
    }

    /// The distance between replicas that hold the same part of `tensor`.
    pub fn replica_stride(self, tensor: &Tensor) -> usize {
        if tensor.is_expert() { self.ep } else { 1 }
    }

    /// Whether replica `dp` is the first that holds its part of `tensor`.
    pub fn is_first_replica(self, tensor: &Tensor, dp: usize) -> bool {
        dp < self.replica_stride(tensor)
    }

    /// Replica `dp`'s rows of its `region` of `tensor` if ZeRO has reached `stage`, else all of it.
    pub fn zero_share(self, stage: u8, tensor: &Tensor, region: &Region, dp: usize) -> Region {
        if self.zero < stage {
            return region.clone();
        }
        let stride = self.replica_stride(tensor);
        let share = even_share(region.rows.len(), self.dp / stride, dp / stride);
        let start = region.rows.start;
        Region { rows: start + share.start..start + share.end, cols: region.cols.clone() }
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dp{}", self.dp)?;
        let more = [
            ("tp", self.tp, 1),
            ("pp", self.pp, 1),
            ("ep", self.ep, 1),
            ("zero", self.zero.into(), 0),
        ];
        more.iter()
            .filter(|(_, n, off)| n != off)
            .try_for_each(|(axis, n, _)| write!(f, ",{axis}{n}"))
    }
}
