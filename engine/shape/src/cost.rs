//! The work that a model's blocks stand for, counted from their ops for the planner.

use crate::architecture::Architecture;
use crate::block::Block;
use crate::tensors::Unit;

/// What one token costs in a layer, on the TP rank that has the most. Where a model's layers differ,
/// it is their mean.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerCost {
    /// Parameters, each of which is one multiply-add of a forward pass.
    pub weights: f64,
    /// Query values, each of which meets every key that the token sees.
    pub query_width: f64,
    /// Key and value values, which the KV cache holds.
    pub kv_width: f64,
    /// Values of a sequence's recurrent state, each of which every token decays, reads and changes.
    pub state_values: f64,
    /// All-reduces of the residual stream among the TP ranks, in a forward or a backward pass.
    pub all_reduces: f64,
}

impl Architecture {
    /// The cost of a layer on the first of `tp` ranks.
    pub fn layer_cost(&self, tp: usize) -> LayerCost {
        let mean = |count: &dyn Fn(&Block) -> usize| {
            self.layer_blocks().iter().map(count).sum::<usize>() as f64 / self.layers() as f64
        };
        let heads = |block: &Block| block.attention().map(|attention| attention.local_heads(tp, 0));
        LayerCost {
            weights: mean(&|block| self.block_weights(block, tp)),
            query_width: mean(&|block| heads(block).map_or(0, |h| h.kv * h.group * h.dim)),
            kv_width: mean(&|block| heads(block).map_or(0, |h| 2 * h.kv * h.dim)),
            state_values: mean(&|block| self.state_len(block, tp)),
            all_reduces: mean(&|block| {
                block.nodes().iter().map(|node| node.op.all_reduces()).sum()
            }),
        }
    }

    /// The parameters of `unit` on the first of `tp` ranks.
    pub fn unit_weights(&self, unit: Unit, tp: usize) -> usize {
        self.block_weights(self.block(unit), tp)
    }

    /// The parameters of the largest unit on the first of `tp` ranks: the most that ZeRO gathers at once.
    pub fn largest_unit_weights(&self, tp: usize) -> usize {
        self.blocks.iter().map(|block| self.block_weights(block, tp)).max().unwrap_or(0)
    }

    fn block_weights(&self, block: &Block, tp: usize) -> usize {
        block.tensors().iter().map(|id| self.tensors[*id].tp_region(tp, 0).len()).sum()
    }
}
