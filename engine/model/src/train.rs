//! Micro-batches through the pipeline: forward only, or forward and backward.

use std::collections::VecDeque;

use rollgraph_device::Buffer;
use rollgraph_error::Result;
use rollgraph_shape::{Footprint, Part, Unit};

use crate::batch::Packed;
use crate::cache::KvCache;
use crate::gradients::Gradients;
use crate::head::Logits;
use crate::pipe::Pipe;
use crate::stage::{Keep, Stage};
use crate::tape::{Place, Recording, Selection, Tape};
use crate::{Mesh, Optimizer, Scores, Sequence, Weights};

/// The scores of every response token, in order. They appear on the last stage; others get none.
pub fn score(mesh: &Mesh, weights: &Weights, micro_batches: &[Vec<Sequence>]) -> Result<Scores> {
    let mut all = Scores::default();
    infer_each(Stage { mesh, weights }, micro_batches, |stage, packed, hidden| {
        let (scores, _) = stage.head(hidden, packed, Logits::Computed)?;
        all.logprob.extend(scores.logprob);
        all.entropy.extend(scores.entropy);
        all.value.extend(scores.value);
        Ok(())
    })?;
    Ok(all)
}

/// The states that the head reads for every response token, one after another, as [`score`] does.
pub fn hidden_states(
    mesh: &Mesh,
    weights: &Weights,
    micro_batches: &[Vec<Sequence>],
) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    infer_each(Stage { mesh, weights }, micro_batches, |stage, _, hidden| {
        let normed = stage.modules(Unit::Output)?.norm(Part::FinalNorm, &hidden);
        all.extend_from_slice(&mesh.device.read(normed.view())?);
        Ok(())
    })?;
    Ok(all)
}

/// On the last stage, gives `read` the hidden states of each micro-batch's outputs.
fn infer_each(
    stage: Stage,
    micro_batches: &[Vec<Sequence>],
    mut read: impl FnMut(Stage, &Packed, Buffer) -> Result<()>,
) -> Result<()> {
    let gathers_weights = stage.mesh.layout.zero == 3;
    for sequences in in_step(stage.mesh, micro_batches, gathers_weights)? {
        let mut cache = KvCache::transient(stage.mesh, stage.architecture());
        let packed = Packed::new(sequences, &mut cache);
        if let Some(hidden) = stage.infer(&packed.batch, &mut cache)? {
            read(stage, &packed, hidden)?;
        }
    }
    Ok(())
}

/// Adds the gradient of a loss to the optimizer's. On the last stage, `loss` gets each micro-batch's
/// index and scores, and returns the gradient by those scores.
///
/// A micro-batch whose rows the weights have [recorded](Weights::record) needs no forward pass.
/// Activations that do not fit in `room_bytes`, which every rank must give alike, are computed twice.
/// Returns the rows that were reused, and all the rows.
///
/// Stages alternate one forward and one backward pass (1F1B), so a stage holds the activations of
/// no more micro-batches than there are stages from it to the end.
pub fn accumulate_gradients(
    mesh: &Mesh,
    (weights, optimizer): (&Weights, &mut Optimizer),
    micro_batches: &[Vec<Sequence>],
    room_bytes: usize,
    mut loss: impl FnMut(usize, &Scores) -> Result<Scores>,
) -> Result<(usize, usize)> {
    let (recorded_bytes, recording) = (weights.recorded_bytes(), weights.recording());
    let mut trainer = Trainer {
        stage: Stage { mesh, weights },
        recording: recording.as_ref(),
        room_bytes: room_bytes.saturating_sub(recorded_bytes),
        first_layer: optimizer.first_layer,
        gradients: &mut optimizer.gradients,
        pipe: Pipe::new(mesh),
    };
    let scatters_gradients = mesh.layout.zero >= 2;
    let mut waiting = in_step(mesh, micro_batches, scatters_gradients)?.enumerate();
    let (mut in_flight, mut reused, mut rows) = (VecDeque::new(), 0, 0);
    loop {
        for (index, sequences) in
            waiting.by_ref().take(mesh.layout.pp - mesh.rank.pp - in_flight.len())
        {
            in_flight.push_back((index, trainer.forward(sequences)?));
        }
        let Some((index, pass)) = in_flight.pop_front() else {
            return trainer.pipe.flush().map(|()| (reused, rows));
        };
        rows += pass.packed.batch.ids.len();
        reused += pass.tape.as_ref().map_or(pass.packed.batch.ids.len(), |_| 0);
        let is_own = index < micro_batches.len();
        trainer.backward(pass, |scores| if is_own { loss(index, &scores) } else { Ok(scores) })?;
    }
}

struct Trainer<'a> {
    stage: Stage<'a>,
    recording: Option<&'a Recording>,
    room_bytes: usize,
    /// No layer before this one needs a backward pass.
    first_layer: usize,
    gradients: &'a mut Gradients,
    pipe: Pipe<'a>,
}

/// A micro-batch between its forward and its backward pass.
struct Pass<'a> {
    sequences: &'a [Sequence<'a>],
    packed: Packed,
    cache: KvCache,
    /// With none, the recording has every row.
    tape: Option<Tape>,
    /// Where each row is, in the one or the other.
    places: Vec<Place>,
    logits: Logits<'a>,
}

impl<'a> Trainer<'a> {
    fn pack(&self, sequences: &[Sequence]) -> (Packed, KvCache) {
        let mut cache = KvCache::transient(self.stage.mesh, self.stage.architecture());
        (Packed::new(sequences, &mut cache), cache)
    }

    fn forward(&mut self, sequences: &'a [Sequence<'a>]) -> Result<Pass<'a>> {
        let (layout, (packed, mut cache)) = (self.stage.mesh.layout, self.pack(sequences));
        if let Some(recording) = self.recording
            && let Some(places) = recording.find(&packed.batch.paths)
        {
            self.pipe.flush()?;
            let logits = Logits::Recorded(recording);
            return Ok(Pass { sequences, packed, cache, tape: None, places, logits });
        }
        let (footprint, tokens) =
            (Footprint::new(self.stage.architecture(), layout), packed.batch.tokens());
        let kept =
            footprint.kept_in_training(tokens, layout.pp, self.room_bytes).unwrap_or_default();
        let keep = Keep { from: self.first_layer, whole: kept.layers };
        let tape = Some(self.stage.forward((&packed.batch, &mut cache), keep, &mut self.pipe)?);
        let places = (0..tokens.rows).map(|row| (0, row)).collect();
        let logits = if kept.logits { Logits::Kept } else { Logits::Computed };
        Ok(Pass { sequences, packed, cache, tape, places, logits })
    }

    fn backward(&mut self, pass: Pass, loss: impl FnOnce(Scores) -> Result<Scores>) -> Result<()> {
        let Pass { sequences, mut packed, mut cache, mut tape, mut places, logits } = pass;
        let (stage, device) = (self.stage, self.stage.mesh.device);
        let recorded = self.recording.map_or(&[][..], |recording| &recording.tapes);
        let hidden = match &tape {
            Some(tape) => stage.outputs(&packed.batch, tape),
            None => {
                let places = Vec::from_iter(packed.batch.outputs.iter().map(|row| places[*row]));
                Selection { device, tapes: recorded, places: &places }.output()
            }
        };
        let mut d = None;
        if let Some(hidden) = hidden {
            let (scores, head) = stage.head(hidden, &packed, logits)?;
            let slopes = loss(scores)?;
            let dhidden = stage.head_backward(head, &packed, &slopes, self.gradients)?;
            let outputs =
                Vec::from_iter(packed.batch.outputs.iter().map(|row| packed.batch.paths[*row]));
            // Earlier stages would have to wait for the loss to learn what to leave out.
            if stage.mesh.layout.pp == 1 {
                let (fewer, its_cache) = self.pack(&that_matter(sequences, &slopes));
                if fewer.batch.ids.len() < places.len() {
                    places =
                        fewer.batch.paths.iter().map(|path| places[packed.rows[path]]).collect();
                    (packed, cache) = (fewer, its_cache);
                }
            }
            let rows = Vec::from_iter(outputs.iter().map(|path| packed.rows.get(path).copied()));
            d = Some(self.spread(&dhidden, &rows, places.len()));
        }
        let (input, Self { gradients, pipe, first_layer, .. }) = ((&packed, &mut cache), self);
        if let Some(whole) = tape.take_if(|tape| tape.rows == places.len()) {
            return stage.backward(input, whole.layers.into_iter().rev(), d, gradients, pipe);
        }
        let tapes = if tape.is_some() { tape.as_slice() } else { recorded };
        let own = stage.architecture().layers_of(stage.mesh.layout, stage.mesh.rank);
        let trained = own.end.saturating_sub(*first_layer);
        let layers = Selection { device, tapes, places: &places }.layers().take(trained);
        stage.backward(input, layers, d, gradients, pipe)
    }

    /// The gradient of all `len` rows, given that of the outputs, which are at `rows`.
    fn spread(&self, doutputs: &Buffer, rows: &[Option<usize>], len: usize) -> Buffer {
        let (device, hidden) = (self.stage.mesh.device, self.stage.architecture().hidden);
        let mut d = device.cleared(len * hidden);
        device.scatter_add(doutputs.matrix(hidden), rows, &mut d);
        d
    }
}

/// `sequences`, each up to the last token that the loss depends on.
fn that_matter<'a>(sequences: &[Sequence<'a>], slopes: &Scores) -> Vec<Sequence<'a>> {
    let matter = slopes.matter(sequences.iter().map(|sequence| sequence.response.len()).sum());
    let mut rest = &matter[..];
    let shorten = |sequence: &Sequence<'a>| {
        let own = rest.split_off(..sequence.response.len()).unwrap_or_default();
        let len = own.iter().rposition(|matters| *matters).map_or(0, |last| last + 1);
        Sequence { response: &sequence.response[..len], ..*sequence }
    };
    sequences.iter().map(shorten).collect()
}

/// Where replicas `exchange` tensors within each pass, those with fewer micro-batches run empty ones.
fn in_step<'a>(
    mesh: &Mesh,
    micro_batches: &'a [Vec<Sequence<'a>>],
    exchange: bool,
) -> Result<impl Iterator<Item = &'a [Sequence<'a>]>> {
    let own = micro_batches.len();
    let count = if exchange { mesh.dp.max(own as f64)? as usize } else { own };
    Ok((0..count).map(|index| micro_batches.get(index).map_or(&[][..], Vec::as_slice)))
}
