//! AdamW over one rank's shard, with clipping by the norm of the whole model's gradient.

use std::sync::Arc;

use rollgraph_device::{AdamStep, Buffer, MOMENT_BLOCK, MOMENT_BLOCK_WORDS, MomentPlace};
use rollgraph_error::Result;
use rollgraph_shape::{Architecture, Region, Tensor, Unit};

use crate::gradients::{Gradient, Gradients};
use crate::{Mesh, Weights};

// The planner counts the moments that the kernels pack.
const _: () = assert!(
    MOMENT_BLOCK == rollgraph_shape::MOMENT_BLOCK
        && MOMENT_BLOCK_WORDS == rollgraph_shape::MOMENT_BLOCK_WORDS
);

/// The settings of one update.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// Decay rates of the two moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled decay, applied to every tensor that is trained.
    pub weight_decay: f64,
    /// Longer gradients are scaled down to this norm; 0 turns that off.
    pub max_grad_norm: f64,
}

/// The gradients and moments of the weights that this rank updates.
pub struct Optimizer {
    pub(crate) gradients: Gradients,
    /// For each tensor that has a gradient, its first moment and then its second, or both packed.
    pub(crate) moments: Vec<Arc<Buffer>>,
    pub(crate) updates: u64,
    /// No layer before this one needs a backward pass.
    pub(crate) first_layer: usize,
}

impl Optimizer {
    /// The state before the first update of `weights`.
    pub fn new(mesh: &Mesh, weights: &Weights) -> Self {
        let architecture = &weights.architecture;
        let zeros = |tensor: &Tensor| {
            let own = updated_region(mesh, architecture, tensor)?;
            Some(mesh.device.zeros(architecture.moment_words(tensor, &own)))
        };
        Self::with_moments(
            mesh,
            weights,
            architecture.tensors().iter().filter_map(zeros).collect(),
            0,
        )
    }

    pub(crate) fn with_moments(
        mesh: &Mesh,
        weights: &Weights,
        moments: Vec<Buffer>,
        updates: u64,
    ) -> Self {
        let gradients = Gradients::zeros(mesh, &weights.architecture);
        Self {
            gradients,
            moments: moments.into_iter().map(Arc::new).collect(),
            updates,
            first_layer: 0,
        }
    }

    /// From now on, gives no gradient and no update to each tensor of `architecture` that is `frozen`.
    pub fn freeze(&mut self, architecture: &Architecture, frozen: &[bool]) {
        for (gradient, frozen) in self.gradients.0.iter_mut().zip(frozen) {
            gradient.iter_mut().for_each(|gradient| gradient.frozen = *frozen);
        }
        let trained = architecture.tensors().iter().zip(frozen).filter(|(_, frozen)| !**frozen);
        let layers = trained.filter_map(|(tensor, _)| match tensor.unit {
            Unit::Input => Some(0),
            Unit::Layer(layer) => Some(layer),
            Unit::Output => None,
        });
        self.first_layer = layers.min().unwrap_or(architecture.layers());
    }

    /// Applies and clears the accumulated gradient, and returns its norm before clipping. If that
    /// is not finite, the weights and moments stay as they were.
    pub fn step(&mut self, mesh: &Mesh, weights: &mut Weights, settings: AdamW) -> Result<f64> {
        self.step_scaled(mesh, weights, settings, 1.0)
    }

    /// As [`step`](Self::step), for a gradient that is yet to be multiplied by `scale`.
    pub fn step_scaled(
        &mut self,
        mesh: &Mesh,
        weights: &mut Weights,
        settings: AdamW,
        scale: f64,
    ) -> Result<f64> {
        weights.forget();
        let norm = scale * self.gradients.combine(mesh, &weights.architecture)?;
        if !norm.is_finite() {
            for Gradient { values, .. } in self.gradients.0.iter_mut().flatten() {
                mesh.device.clear(values, 0..values.len());
            }
            return Ok(norm);
        }
        self.updates += 1;
        let AdamW { lr, betas, epsilon, weight_decay, max_grad_norm } = settings;
        let gradient_scale = scale
            * if max_grad_norm > 0.0 { (max_grad_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let step =
            AdamStep { lr, betas, epsilon, weight_decay, count: self.updates, gradient_scale };
        let architecture = &weights.architecture;
        let all = architecture.tensors().iter().zip(&mut weights.shards).zip(&mut self.gradients.0);
        let held = all.filter_map(|((tensor, shard), gradient)| {
            Some((tensor, shard.as_mut()?, gradient.as_mut()?))
        });
        for ((tensor, shard, gradient), moments) in held.zip(&mut self.moments) {
            let Gradient { region, values: gradient, updated, frozen: false } = gradient else {
                continue;
            };
            // Copies the shard only if a checkpoint or another layout still has a view of it.
            let values = mesh.device.unshare(&mut shard.values);
            let parts = matches!(mesh.layout.zero, 1 | 2).then(|| mesh.zero_parts(region));
            let own = parts.as_ref().map_or(0..values.len(), |parts| parts[mesh.rank.dp].clone());
            let moments = mesh.device.unshare(moments);
            let (own, due) = ((&mut *values, own), (&mut *gradient, updated.clone()));
            if architecture.has_packed_moments(tensor) {
                let place = moment_place(&mesh.layout.zero_share(1, region, mesh.rank.dp));
                mesh.device.adamw_packed(step, own, due, (moments, place));
            } else {
                mesh.device.adamw(step, own, due, moments);
            }
            mesh.device.clear(gradient, 0..updated.start);
            mesh.device.clear(gradient, updated.end..gradient.len());
            if let Some(parts) = parts {
                mesh.device.all_gather(&mesh.dp, values, &parts)?;
            }
        }
        Ok(norm)
    }
}

/// The part of `tensor` that this rank updates, if it has a gradient of it.
pub(crate) fn updated_region(
    mesh: &Mesh,
    architecture: &Architecture,
    tensor: &Tensor,
) -> Option<Region> {
    let region = architecture.region(tensor, mesh.layout, mesh.rank).filter(|_| !tensor.frozen)?;
    Some(mesh.layout.zero_share(1, &region, mesh.rank.dp))
}

pub(crate) fn moment_place(Region { rows, cols }: &Region) -> MomentPlace {
    MomentPlace { row: rows.start, col: cols.start, cols: cols.len() }
}
