//! A mixture of experts: the settings of its ops, and how its experts lie in a model.
//!
//! Each projection of a layer's experts is one tensor, with the experts' matrices one under another.

use std::ops::Range;

use rollgraph_numerics::{Activation, Glu, Routing};

use crate::tensors::TensorId;

/// A round of [`Experts`] takes about this many choices, from all the replicas that share the experts.
/// That bounds its memory, however large the batch is.
const CHOICES_PER_ROUND: usize = 32_768;

/// The op that chooses each token's experts. Its outputs are their weights and their numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    /// The weight of the linear module that gives each expert's logit.
    pub weight: TensorId,
    /// How experts are chosen from the logits.
    pub routing: Routing,
    /// The number of routers before this one in the model.
    pub index: usize,
}

/// The op that adds up the weighted outputs of each token's experts. Its inputs are the tokens and
/// a [`Router`]'s outputs. The EP and the TP ranks divide the experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    /// The weight of the gate projection.
    pub gate: TensorId,
    /// The weight of the up projection.
    pub up: TensorId,
    /// The weight of the down projection.
    pub down: TensorId,
    /// A learned factor for each expert's output.
    pub scale: Option<TensorId>,
    /// What joins the gate and up projections.
    pub glu: Glu,
    /// How the experts were chosen.
    pub routing: Routing,
}

impl Experts {
    /// The most tokens that each of `ep` replicas brings to one round.
    pub fn tokens_per_round(self, ep: usize) -> usize {
        (CHOICES_PER_ROUND / (self.routing.top_k * ep)).max(1)
    }
}

/// The settings of a layer's router and experts.
#[derive(Clone, Copy)]
pub(crate) struct Moe {
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    /// Values between an expert's projections.
    pub(crate) width: usize,
    /// Whether a token's weights add up to 1.
    pub(crate) normalize: bool,
    pub(crate) glu: Glu,
    /// Whether the router and the projections have biases.
    pub(crate) bias: bool,
}

impl Moe {
    /// SwiGLU experts with no biases, whose weights add up to 1.
    pub(crate) fn new(experts: usize, top_k: usize, width: usize) -> Self {
        let glu = Glu::Plain(Activation::Silu);
        Self { experts, top_k, width, normalize: true, glu, bias: false }
    }

    pub(crate) fn routing(self) -> Routing {
        Routing { experts: self.experts, top_k: self.top_k, normalize: self.normalize }
    }
}

/// How a family's published checkpoints hold its experts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExpertNames {
    /// `gate_up_proj` and `down_proj`, as `[expert][output][input]`.
    Fused,
    /// `N.gate_proj.weight` and so on, for each expert `N`.
    PerExpert,
    /// `gate_up_proj` and `down_proj`, as `[expert][input][output]`, where the gate's outputs alternate
    /// with up's.
    Interleaved,
}

/// The experts that `rows` of a stacked tensor touch, if each has `height` rows. With each come the
/// rows of its own matrix.
pub fn experts_in(
    rows: Range<usize>,
    height: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let experts = rows.start / height..rows.end.div_ceil(height);
    let own = experts.map(move |expert| {
        let first = expert * height;
        (expert, rows.start.saturating_sub(first)..height.min(rows.end - first))
    });
    own.filter(|(_, rows)| !rows.is_empty())
}
