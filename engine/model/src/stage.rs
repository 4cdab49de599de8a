//! One pipeline stage's part of a pass: the embedding or the previous stage, then its layers.

use rollgraph_device::Buffer;
use rollgraph_error::{Error, Result};
use rollgraph_shape::{Architecture, Part, Rank, Unit};

use crate::batch::{Batch, Packed};
use crate::cache::{KvCache, heads};
use crate::gradients::Gradients;
use crate::layer::{Activations, Layer};
use crate::modules::Modules;
use crate::pipe::Pipe;
use crate::{Mesh, Weights};

/// This rank's part of a model, on its device.
#[derive(Clone, Copy)]
pub(crate) struct Stage<'a> {
    pub(crate) mesh: &'a Mesh<'a>,
    pub(crate) weights: &'a Weights,
}

/// What a forward pass keeps for the backward pass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Nothing,
    /// The input of each layer from this one on, from which the rest is recomputed.
    Inputs(usize),
    /// All of each layer from this one on.
    Everything(usize),
}

pub(crate) struct Tape {
    angles: Buffer,
    layers: Vec<(Buffer, Option<Activations>)>,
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

    /// A forward pass that no backward pass follows.
    pub(crate) fn infer(self, batch: &Batch, cache: &mut KvCache) -> Result<Option<Buffer>> {
        let mut pipe = Pipe::new(self.mesh);
        let (hidden, _) = self.forward((batch, cache), Keep::Nothing, &mut pipe)?;
        pipe.flush()?;
        Ok(hidden)
    }

    /// Runs the stage. The last one returns the hidden states of the batch's outputs; the others
    /// send theirs on.
    pub(crate) fn forward(
        self,
        (batch, cache): (&Batch, &mut KvCache),
        keep: Keep,
        pipe: &mut Pipe,
    ) -> Result<(Option<Buffer>, Tape)> {
        let (mesh, architecture) = (self.mesh, self.architecture());
        cache.allocate(mesh.device);
        let positions: Vec<_> = batch.positions().collect();
        let mut x = match mesh.rank.pp {
            0 => pipe.flush().and_then(|()| self.embed(&batch.ids, &positions))?,
            stage => pipe.receive(stage - 1, batch.ids.len() * architecture.hidden)?,
        };
        let angles = mesh.device.angles(&architecture.rotary, &positions);
        let mut tape = Tape { angles, layers: Vec::new() };
        for index in architecture.layers_of(mesh.layout, mesh.rank) {
            let layer = self.layer(index, &tape.angles)?;
            let saved = layer.activations(&x, &batch.runs, cache.layer(index))?;
            let input = std::mem::replace(&mut x, layer.output(&saved)?);
            match keep {
                Keep::Inputs(first) if index >= first => tape.layers.push((input, None)),
                Keep::Everything(first) if index >= first => tape.layers.push((input, Some(saved))),
                _ => {}
            }
        }
        if !mesh.is_last_stage() {
            pipe.send(mesh.rank.pp + 1, x);
            return Ok((None, tape));
        }
        let outputs = mesh.device.gather(x.matrix(architecture.hidden), &all(&batch.outputs));
        Ok((Some(outputs), tape))
    }

    /// The reverse of [`forward`](Self::forward): the last stage brings the gradient of its outputs.
    /// It goes back as far as the layers were kept.
    pub(crate) fn backward(
        self,
        (packed, cache): (&Packed, &mut KvCache),
        Tape { angles, layers }: Tape,
        doutputs: Option<Buffer>,
        gradients: &mut Gradients,
        pipe: &mut Pipe,
    ) -> Result<()> {
        let (mesh, architecture, batch) = (self.mesh, self.architecture(), &packed.batch);
        let (Rank { pp: stage, .. }, hidden) = (mesh.rank, architecture.hidden);
        let mut d = match doutputs {
            None => pipe.receive(stage + 1, batch.ids.len() * hidden)?,
            Some(doutputs) => {
                let mut d = mesh.device.scratch(batch.ids.len() * hidden);
                mesh.device.clear(&mut d, 0..batch.ids.len() * hidden);
                mesh.device.scatter_add(doutputs.matrix(hidden), &all(&batch.outputs), &mut d);
                d
            }
        };
        for (index, (x, saved)) in
            architecture.layers_of(mesh.layout, mesh.rank).rev().zip(layers.into_iter().rev())
        {
            let layer = self.layer(index, &angles)?;
            let saved = match saved {
                Some(saved) => saved,
                None => layer.activations(&x, &batch.runs, cache.layer(index))?,
            };
            gradients.with_unit(mesh, architecture, Unit::Layer(index), |gradients| {
                layer.backward((&x, saved), &packed.run_rows, &mut d, gradients)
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
                let positions: Vec<_> = batch.positions().map(Some).collect();
                mesh.device.scatter_add(d, &positions, dweight);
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

fn all(rows: &[usize]) -> Vec<Option<usize>> {
    rows.iter().copied().map(Some).collect()
}
