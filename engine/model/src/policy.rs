//! A model as the sampler has it, and one of the sampler's forward passes.

use rollgraph_device::{Buffer, BurstInputs};
use rollgraph_error::Result;
use rollgraph_shape::Unit;

use crate::activation_cache::ActivationCache;
use crate::batch::Batch;
use crate::block::Save;
use crate::kv_cache::KvCache;
use crate::mesh::Mesh;
use crate::ops::TokenInfo;
use crate::routing_pass::RecordedRouting;
use crate::stage::{SavedLayers, Stage};
use crate::weights::Weights;

/// The model that a rollout samples from, on one rank.
pub struct Policy<'a> {
    /// The rank's device and process groups.
    pub mesh: &'a Mesh<'a>,
    /// The rank's shard of the model.
    pub weights: &'a Weights,
    /// The weight version, with which each sampled token is marked.
    pub version: u64,
    /// The activation cache to fill for an update to reuse, if there is one.
    pub activations: Option<&'a mut ActivationCache>,
}

impl<'a> Policy<'a> {
    /// `weights` at `version`, whose activations are not saved.
    pub fn new(mesh: &'a Mesh<'a>, weights: &'a Weights, version: u64) -> Self {
        Self { mesh, weights, version, activations: None }
    }

    /// The logits of a pass of a burst, whose tokens are on the device.
    pub(crate) fn decode(
        &self,
        inputs: &dyn BurstInputs,
        kv_cache: &mut KvCache,
    ) -> Result<Buffer> {
        let stage = Stage { mesh: self.mesh, weights: self.weights };
        let mut tokens = TokenInfo::in_burst(self.mesh.device, stage.architecture(), inputs);
        tokens.scan = kv_cache.states.burst_scan(inputs.rows());
        let (mut x, _) = stage.runner(Unit::Input, &tokens)?.forward(None, None, Save::Nothing)?;
        for layer in 0..stage.architecture().layers() {
            let runner = stage.runner(Unit::Layer(layer), &tokens)?;
            (x, _) = runner.forward(Some(x), Some(kv_cache.layer(layer)), Save::Nothing)?;
        }
        let choices = tokens.routing.take_recorded(self.mesh.device).choices;
        if let Some(choices) = choices.filter(|_| self.mesh.is_leader()) {
            inputs.report(&choices);
        }
        stage.all_gather_logits(stage.local_logits(x)?, inputs.rows())
    }

    /// A forward pass that prefills or decodes `batch`. The last stage gets the logits of its outputs.
    /// The activations are saved only if the pass `is_reusable`.
    pub(crate) fn forward(
        &mut self,
        batch: &Batch,
        kv_cache: &mut KvCache,
        is_reusable: bool,
    ) -> Result<(Option<Buffer>, RecordedRouting)> {
        let stage = Stage { mesh: self.mesh, weights: self.weights };
        let is_saved = is_reusable && !batch.ids.is_empty();
        let mut cache =
            self.activations.as_deref_mut().filter(|own| is_saved && own.is_for(stage.weights));
        let kept = cache.as_mut().and_then(|cache| cache.admit(batch, kv_cache));
        let saved =
            kept.map_or(SavedLayers::NONE, |kept| SavedLayers { first: 0, whole: kept.layers });
        let tape = stage.forward_alone(batch, kv_cache, saved)?;
        let routing = tape.routing.clone();
        let local =
            stage.outputs(batch, &tape).map(|hidden| stage.local_logits(hidden)).transpose()?;
        if let Some((cache, kept)) = cache.zip(kept) {
            let logits = local.as_ref().filter(|_| kept.logits);
            cache.add(batch, tape, logits.map(|logits| stage.mesh.device.dense(logits.view())));
        }
        let logits = local.map(|local| stage.all_gather_logits(local, batch.outputs.len()));
        Ok((logits.transpose()?, routing))
    }
}
