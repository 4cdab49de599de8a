//! Which rank holds which region of each tensor under a layout.

use std::ops::Range;

use rollgraph_numerics::Heads;

use crate::architecture::Architecture;
use crate::block::Block;
use crate::layout::{Layout, Rank, even_share};
use crate::op::{Attention, AttentionHeads};
use crate::region::Region;
use crate::tensors::{Sharding, Tensor, Unit};

impl Attention {
    /// The heads that TP rank `tp_rank` of `tp` computes.
    pub fn local_heads(self, tp: usize, tp_rank: usize) -> Heads {
        let AttentionHeads { num_heads, num_kv_heads, head_dim } = self.heads;
        Heads {
            kv: even_share(num_kv_heads, tp, tp_rank).len(),
            group: num_heads / num_kv_heads,
            dim: head_dim,
            window: self.sliding_window,
            scale: self.scale,
            soft_cap: self.soft_cap,
        }
    }
}

impl Tensor {
    /// The part that TP rank `tp_rank` of `tp` computes with, without expert parallelism.
    pub fn tp_region(&self, tp: usize, tp_rank: usize) -> Region {
        let share = |len: usize, units: usize| {
            let own = even_share(units, tp, tp_rank);
            own.start * (len / units)..own.end * (len / units)
        };
        let whole = Region { rows: 0..self.rows, cols: 0..self.cols };
        match self.sharding {
            Sharding::Replicated | Sharding::ReplicatedWithPartialGradient => whole,
            Sharding::Rows(units) | Sharding::Experts(units) => {
                Region { rows: share(self.rows, units), ..whole }
            }
            Sharding::Cols(units) => Region { cols: share(self.cols, units), ..whole },
        }
    }

    /// The part that `rank` computes with, if its stage uses the tensor.
    pub(crate) fn local_region(&self, layout: Layout, rank: Rank) -> Region {
        let Sharding::Experts(experts) = self.sharding else {
            return self.tp_region(layout.tp, rank.tp);
        };
        let own = layout.experts_of(experts, rank);
        let rows = self.rows / experts;
        Region { rows: own.start * rows..own.end * rows, cols: 0..self.cols }
    }
}

impl Architecture {
    /// The largest tensor-parallel degree. A unit of a tensor, such as a KV head, is never split or copied.
    pub fn tp_max(&self) -> usize {
        let units = self.tensors.iter().filter_map(|tensor| match tensor.sharding {
            Sharding::Rows(units) | Sharding::Cols(units) | Sharding::Experts(units) => Some(units),
            Sharding::Replicated | Sharding::ReplicatedWithPartialGradient => None,
        });
        units.min().unwrap_or(1)
    }

    /// The attention of each layer that has one.
    pub fn attentions(&self) -> impl Iterator<Item = Attention> {
        self.layer_blocks().iter().filter_map(Block::attention)
    }

    /// The KV heads of the layer that has the fewest.
    pub fn num_kv_heads(&self) -> usize {
        self.attentions().map(|attention| attention.heads.num_kv_heads).min().unwrap_or(1)
    }

    /// The layers of `rank`'s stage.
    pub fn layers_of(&self, layout: Layout, rank: Rank) -> Range<usize> {
        even_share(self.layers(), layout.pp, rank.pp)
    }

    /// The experts that the routers of `rank`'s stage choose for one token, in all.
    pub fn choices_per_token(&self, layout: Layout, rank: Rank) -> usize {
        let layers = self.layers_of(layout, rank);
        let own = self.routers().filter(|(layer, _)| layers.contains(layer));
        own.map(|(_, router)| router.routing.top_k).sum()
    }

    /// The part of `tensor` that `rank` computes with, if its stage uses it.
    pub fn region(&self, tensor: &Tensor, layout: Layout, rank: Rank) -> Option<Region> {
        let is_last_stage = rank.pp + 1 == layout.pp;
        let is_used = match tensor.unit {
            Unit::Input => rank.pp == 0 || is_last_stage && self.is_tied(tensor),
            Unit::Layer(layer) => self.layers_of(layout, rank).contains(&layer),
            Unit::Output => is_last_stage,
        };
        is_used.then(|| tensor.local_region(layout, rank))
    }

    /// The part of `tensor` that `rank` keeps between uses, if any. Under ZeRO 3 it is less than
    /// [`region`](Self::region).
    pub fn held_region(&self, tensor: &Tensor, layout: Layout, rank: Rank) -> Option<Region> {
        self.region(tensor, layout, rank)
            .map(|region| layout.zero_share(3, tensor, &region, rank.dp))
    }

    /// Whether `rank` is the one, among the stages and TP ranks that hold the same part of `tensor`,
    /// that counts it in a norm or an export.
    pub fn is_first_holder(&self, tensor: &Tensor, layout: Layout, rank: Rank) -> bool {
        let region = |rank| self.region(tensor, layout, rank);
        let is_tp_copy = rank.tp > 0 && region(rank) == region(Rank { tp: 0, ..rank });
        let is_stage_copy = rank.pp > 0 && tensor.unit == Unit::Input;
        region(rank).is_some() && !is_tp_copy && !is_stage_copy
    }
}
