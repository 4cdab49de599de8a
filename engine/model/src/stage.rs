//! One pipeline stage's part of a pass: the embedding or the previous stage, then its layers.

use rollgraph_device::Buffer;
use rollgraph_error::{Error, Result};
use rollgraph_shape::{Architecture, Part, Rank, Unit};

use crate::batch::{Batch, Packed};
use crate::cache::{KvCache, heads};
use crate::gradients::Gradients;
use crate::layer::Layer;
use crate::modules::Modules;
use crate::pipe::Pipe;
use crate::tape::{Saved, Tape};
use crate::{Mesh, Weights};

/// This rank's part of a model, on its device.
#[derive(Clone, Copy)]
pub(crate) struct Stage<'a> {
    pub(crate) mesh: &'a Mesh<'a>,
    pub(crate) weights: &'a Weights,
}

/// What a forward pass keeps for the backward pass.
#[derive(Clone, Copy)]
pub(crate) struct Keep {
    /// The input of each layer from this one on.
    pub(crate) from: usize,
    /// Of those, all the activations of this many of the stage's last ones.
    pub(crate) whole: usize,
}

impl Keep {
    const NOTHING: Self = Self { from: usize::MAX, whole: 0 };
}

impl<'a> Stage<'a> {
    pub(crate) fn architecture(self) -> &'a Architecture {
        &self.weights.architecture
    }

    pub(crate) fn modules(self, unit: Unit) -> Result<Modules<'a>> {
        Ok(Modules { mesh: self.mesh, weights: self.weights.unit(self.mesh, unit)? })
    }

    fn layer(self, layer: usize, angles: &'a Buffer) -> Result<Layer<'a>> {
        let heads = heads(self.mesh, self.architecture(), layer);
        Ok(Layer { modules: self.modules(Unit::Layer(layer))?, heads, angles })
    }

    /// A forward pass that no backward pass follows. The last stage gets the hidden states of the
    /// batch's outputs.
    pub(crate) fn infer(self, batch: &Batch, cache: &mut KvCache) -> Result<Option<Buffer>> {
        Ok(self.outputs(batch, &self.forward_alone((batch, cache), Keep::NOTHING)?))
    }

    /// A pass of the sampler, which the weights record if they are asked to and it `may_be_reused`.
    /// The last stage gets the logits of the batch's outputs.
    pub(crate) fn decode(
        self,
        (batch, cache): (&Batch, &mut KvCache),
        may_be_reused: bool,
    ) -> Result<Option<Buffer>> {
        let mut recording = self.weights.recording();
        let mut recording = recording.as_mut().filter(|_| may_be_reused && !batch.ids.is_empty());
        let kept = recording.as_mut().and_then(|recording| recording.admit(batch, cache.tokens()));
        let keep = kept.map_or(Keep::NOTHING, |kept| Keep { from: 0, whole: kept.layers });
        let tape = self.forward_alone((batch, cache), keep)?;
        let own = self.outputs(batch, &tape).map(|hidden| self.own_logits(&hidden)).transpose()?;
        if let Some((recording, kept)) = recording.zip(kept) {
            let logits = own.as_ref().filter(|_| kept.logits);
            recording.add(batch, tape, logits.map(|own| self.mesh.device.dense(own.view())));
        }
        own.map(|own| self.whole_logits(own, batch.outputs.len())).transpose()
    }

    fn forward_alone(self, input: (&Batch, &mut KvCache), keep: Keep) -> Result<Tape> {
        let mut pipe = Pipe::new(self.mesh);
        let tape = self.forward(input, keep, &mut pipe)?;
        pipe.flush().map(|()| tape)
    }

    /// On the last stage, the hidden states of the batch's outputs.
    pub(crate) fn outputs(self, batch: &Batch, tape: &Tape) -> Option<Buffer> {
        let x = tape.output.as_ref()?.matrix(self.architecture().hidden);
        Some(self.mesh.device.gather(x, &all(&batch.outputs)))
    }

    /// Runs the stage. All but the last send their output on.
    pub(crate) fn forward(
        self,
        (batch, cache): (&Batch, &mut KvCache),
        keep: Keep,
        pipe: &mut Pipe,
    ) -> Result<Tape> {
        let (mesh, architecture) = (self.mesh, self.architecture());
        cache.allocate(mesh.device);
        let positions: Vec<_> = batch.positions().collect();
        let mut x = match mesh.rank.pp {
            0 => pipe.flush().and_then(|()| self.embed(&batch.ids, &positions))?,
            stage => pipe.receive(stage - 1, batch.ids.len() * architecture.hidden)?,
        };
        let angles = mesh.device.angles(&architecture.rotary, &positions);
        let mut tape = Tape { rows: batch.ids.len(), ..Tape::default() };
        let layers = architecture.layers_of(mesh.layout, mesh.rank);
        for index in layers.clone() {
            let layer = self.layer(index, &angles)?;
            let saved = layer.activations(&x, &batch.runs, cache.layer(index))?;
            let input = std::mem::replace(&mut x, layer.output(&saved)?);
            if index >= keep.from {
                let activations = (layers.end - index <= keep.whole).then_some(saved);
                tape.layers.push(Saved { input, activations });
            }
        }
        match mesh.is_last_stage() {
            true => tape.output = Some(x),
            false => pipe.send(mesh.rank.pp + 1, x),
        }
        Ok(tape)
    }

    /// The reverse of [`forward`](Self::forward), as far back as `layers` go, which start with the
    /// last. The last stage brings the gradient `d` of its output.
    pub(crate) fn backward(
        self,
        (packed, cache): (&Packed, &mut KvCache),
        layers: impl Iterator<Item = Saved>,
        d: Option<Buffer>,
        gradients: &mut Gradients,
        pipe: &mut Pipe,
    ) -> Result<()> {
        let (mesh, architecture, batch) = (self.mesh, self.architecture(), &packed.batch);
        let (Rank { pp: stage, .. }, hidden) = (mesh.rank, architecture.hidden);
        let mut d = d.map_or_else(|| pipe.receive(stage + 1, batch.ids.len() * hidden), Ok)?;
        let (positions, tree) = (Vec::from_iter(batch.positions()), packed.tree());
        let angles = mesh.device.angles(&architecture.rotary, &positions);
        for (index, Saved { input, activations }) in
            architecture.layers_of(mesh.layout, mesh.rank).rev().zip(layers)
        {
            let layer = self.layer(index, &angles)?;
            let activations = match activations {
                Some(activations) => activations,
                None => {
                    cache.allocate(mesh.device);
                    layer.activations(&input, &batch.runs, cache.layer(index))?
                }
            };
            gradients.with_unit(mesh, architecture, Unit::Layer(index), |gradients| {
                layer.backward((&input, activations), &tree, &mut d, gradients)
            })?;
        }
        if stage > 0 {
            pipe.send(stage - 1, d);
            return Ok(());
        }
        gradients.with_unit(mesh, architecture, Unit::Input, |gradients| {
            let d = d.matrix(hidden);
            if let Some(dweight) = gradients.weight(Part::Embedding) {
                mesh.device.scatter_add(d, &self.own_tokens(&batch.ids), dweight);
            }
            if let Some(dweight) = gradients.weight(Part::Positions) {
                mesh.device.scatter_add(d, &all(&positions), dweight);
            }
            Ok(())
        })
    }

    /// Each id's index in this rank's slice of the vocabulary, if it is there.
    pub(crate) fn own_tokens(self, ids: &[u32]) -> Vec<Option<usize>> {
        let Mesh { layout, rank, .. } = *self.mesh;
        let own = rollgraph_shape::even_share(self.architecture().vocab, layout.tp, rank.tp);
        ids.iter()
            .map(|id| *id as usize)
            .map(|id| own.contains(&id).then(|| id - own.start))
            .collect()
    }

    pub(crate) fn check_ids(self, ids: &[u32]) -> Result<()> {
        let vocab = self.architecture().vocab;
        match ids.iter().find(|id| **id as usize >= vocab) {
            Some(id) => Err(Error::input(format!(
                "token {id} is outside the model's {vocab} tokens"
            ))
            .hint("every model of a graph must share the vocabulary of the actor's tokenizer")),
            None => Ok(()),
        }
    }

    fn embed(self, ids: &[u32], positions: &[usize]) -> Result<Buffer> {
        let (mesh, Architecture { positions: limit, gpt2, .. }) = (self.mesh, self.architecture());
        self.check_ids(ids)?;
        let weights = self.weights.unit(mesh, Unit::Input)?;
        let mut x = mesh.device.gather(weights.weight(Part::Embedding), &self.own_tokens(ids));
        mesh.sum_slices(&mut x)?;
        if *gpt2 {
            if positions.iter().any(|position| position >= limit) {
                return Err(Error::input(format!(
                    "a sequence is longer than the model's {limit} positions"
                ))
                .hint("lower the limits on prompt and reply tokens"));
            }
            let learned = mesh.device.gather(weights.weight(Part::Positions), &all(positions));
            mesh.device.add(&mut x, learned.view());
        }
        Ok(x)
    }
}

pub(crate) fn all(rows: &[usize]) -> Vec<Option<usize>> {
    rows.iter().copied().map(Some).collect()
}
