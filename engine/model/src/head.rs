//! From hidden states to log-probabilities or values, and back. Logits exist only for response
//! positions, a chunk at a time.

use rollgraph_device::{Buffer, LogitGradient, Softmax, View};
use rollgraph_error::Result;
use rollgraph_shape::{Head, Part, Unit};

use crate::batch::Packed;
use crate::gradients::Gradients;
use crate::modules::Modules;
use crate::stage::{Stage, all};
use crate::tape::Recording;

/// A model's outputs for each response token, in order; or the gradient of a loss by them.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    /// Each token's log-probability. Empty for a scalar head.
    pub logprob: Vec<f32>,
    /// The entropy of the distribution that it came from. Empty for a scalar head.
    pub entropy: Vec<f32>,
    /// A scalar head's outputs just before each token. Empty for a language model.
    pub value: Vec<f32>,
}

impl Scores {
    /// As a gradient: whether the loss depends on each of its `tokens`.
    pub(crate) fn matter(&self, tokens: usize) -> Vec<bool> {
        let mut matter = vec![false; tokens];
        for slopes in [&self.logprob, &self.entropy, &self.value] {
            let each = slopes.chunks((slopes.len() / tokens.max(1)).max(1));
            for (matters, slopes) in matter.iter_mut().zip(each) {
                *matters |= slopes.iter().any(|slope| *slope != 0.0);
            }
        }
        matter
    }
}

/// Where logits come from when they are needed.
#[derive(Clone, Copy)]
pub(crate) enum Logits<'a> {
    /// They are computed each time.
    Computed,
    /// They are computed once, and kept for the backward pass.
    Kept,
    /// From the sampler's passes, where those have them.
    Recorded(&'a Recording),
}

pub(crate) struct HeadTape<'a> {
    hidden: Buffer,
    source: Logits<'a>,
    /// By chunk, if they are kept.
    logits: Vec<Buffer>,
    softmax: Vec<Softmax>,
}

impl Stage<'_> {
    /// The outputs of each chunk.
    fn chunks(self, packed: &Packed) -> impl Iterator<Item = Vec<usize>> {
        let (mesh, outputs) = (self.mesh, packed.targets.len());
        let size =
            (mesh.device.logits_at_once() * mesh.layout.tp / self.architecture().vocab).max(1);
        (0..outputs).step_by(size).map(move |first| (first..outputs.min(first + size)).collect())
    }

    /// The logits of some `outputs`, whose normed hidden states are `x`.
    fn chunk_logits(
        self,
        modules: &Modules,
        (packed, outputs): (&Packed, &[usize]),
        x: &Buffer,
        source: Logits,
    ) -> Buffer {
        let paths = outputs.iter().map(|output| packed.batch.paths[packed.batch.outputs[*output]]);
        if let Logits::Recorded(recording) = source
            && let Some(logits) = recording.logits(self.mesh.device, paths)
        {
            return logits;
        }
        let [logits] = modules.products([Part::Head], x.view());
        logits
    }

    pub(crate) fn head<'r>(
        self,
        hidden: Buffer,
        packed: &Packed,
        source: Logits<'r>,
    ) -> Result<(Scores, HeadTape<'r>)> {
        let (device, modules) = (self.mesh.device, self.modules(Unit::Output)?);
        let normed = modules.norm(Part::FinalNorm, &hidden);
        let mut tape = HeadTape { hidden, source, logits: Vec::new(), softmax: Vec::new() };
        let mut scores = Scores::default();
        if let Head::Scalars { .. } = self.architecture().head {
            let [values] = modules.products([Part::Head], normed.view());
            scores.value = device.read(values.view())?.into_owned();
            return Ok((scores, tape));
        }
        self.check_ids(&packed.targets)?;
        let (targets, mut own) = (self.own_tokens(&packed.targets), Vec::new());
        for outputs in self.chunks(packed) {
            let x = device.gather(normed.matrix(self.architecture().hidden), &all(&outputs));
            let logits = self.chunk_logits(&modules, (packed, &outputs), &x, source);
            let rows = outputs[0]..outputs[0] + outputs.len();
            let (temperatures, targets) = (&packed.temperatures[rows.clone()], &targets[rows]);
            for (softmax, logit) in device.softmax(&logits, temperatures, targets)? {
                own.extend([softmax.max, softmax.sum, softmax.weighted, logit]);
            }
            tape.logits.extend(matches!(source, Logits::Kept).then_some(logits));
        }
        let slices = self.mesh.tp.gather(&own)?;
        for (row, temperature) in packed.temperatures.iter().enumerate() {
            let of_slices = slices.iter().map(|slice| {
                let [max, sum, weighted, logit] = slice.as_chunks().0[row];
                (Softmax { max, sum, weighted }, logit)
            });
            let (softmax, logit) =
                of_slices.reduce(|a, b| (a.0.merge(b.0), a.1 + b.1)).unwrap_or_default();
            scores.logprob.push(softmax.logprob(logit, *temperature));
            scores.entropy.push(softmax.entropy());
            tape.softmax.push(softmax);
        }
        Ok((scores, tape))
    }

    /// The gradient of the hidden states that [`head`](Self::head) took.
    pub(crate) fn head_backward(
        self,
        HeadTape { hidden, source, logits, softmax }: HeadTape,
        packed: &Packed,
        dscores: &Scores,
        gradients: &mut Gradients,
    ) -> Result<Buffer> {
        let (mesh, architecture) = (self.mesh, self.architecture());
        let modules = self.modules(Unit::Output)?;
        let normed = modules.norm(Part::FinalNorm, &hidden);
        let (targets, matter) = (self.own_tokens(&packed.targets), dscores.matter(softmax.len()));
        let slope = |output: &usize| LogitGradient {
            softmax: softmax[*output],
            temperature: packed.temperatures[*output],
            target: targets[*output],
            logprob: dscores.logprob[*output],
            entropy: dscores.entropy[*output],
        };
        gradients.with_unit(mesh, architecture, Unit::Output, |gradients| {
            let mut project_back = |x: View, dy: &Buffer| {
                modules.weight_gradient(&[(Part::Head, dy)], x, gradients);
                modules.input_gradient(&[(Part::Head, dy)])
            };
            let mut d;
            if let Head::Scalars { .. } = architecture.head {
                d = project_back(normed.view(), &mesh.device.upload(&dscores.value));
            } else {
                d = mesh.device.cleared(normed.len());
                let mut kept = logits.into_iter();
                for chunk in self.chunks(packed) {
                    let live = Vec::from_iter(chunk.iter().copied().filter(|at| matter[*at]));
                    let kept = kept.next();
                    if live.is_empty() {
                        continue;
                    }
                    let x = mesh.device.gather(normed.matrix(architecture.hidden), &all(&live));
                    let mut logits = match kept {
                        Some(kept) if live == chunk => kept,
                        Some(kept) => {
                            let rows = Vec::from_iter(live.iter().map(|at| Some(at - chunk[0])));
                            mesh.device.gather(kept.matrix(kept.len() / chunk.len()), &rows)
                        }
                        None => self.chunk_logits(&modules, (packed, &live), &x, source),
                    };
                    mesh.device
                        .softmax_backward(&mut logits, &Vec::from_iter(live.iter().map(slope)));
                    let dx = project_back(x.view(), &logits);
                    mesh.device.scatter_add(dx.matrix(architecture.hidden), &all(&live), &mut d);
                }
                mesh.sum_slices(&mut d)?;
            }
            modules.norm_backward(Part::FinalNorm, &hidden, &mut d, gradients);
            Ok(d)
        })
    }

    /// This slice's logits for `hidden` states, for sampling.
    pub(crate) fn own_logits(self, hidden: &Buffer) -> Result<Buffer> {
        let modules = self.modules(Unit::Output)?;
        let [own] = modules.products([Part::Head], modules.norm(Part::FinalNorm, hidden).view());
        Ok(own)
    }

    /// `rows` of logits over the whole vocabulary, from each slice's `own`.
    pub(crate) fn whole_logits(self, own: Buffer, rows: usize) -> Result<Buffer> {
        let (mesh, vocab) = (self.mesh, self.architecture().vocab);
        if mesh.layout.tp == 1 {
            return Ok(own);
        }
        let slices =
            (0..mesh.layout.tp).map(|tp| rollgraph_shape::even_share(vocab, mesh.layout.tp, tp));
        let parts: Vec<_> =
            slices.clone().map(|slice| slice.start * rows..slice.end * rows).collect();
        let [mut by_slice, mut logits] = [(); 2].map(|()| mesh.device.scratch(rows * vocab));
        mesh.device.copy(own.view(), &mut by_slice, parts[mesh.rank.tp].start, own.len());
        mesh.device.all_gather(&mesh.tp, &mut by_slice, &parts)?;
        for (slice, part) in slices.zip(parts) {
            let values = by_slice.slice(part).with_cols(slice.len());
            mesh.device.copy(values, &mut logits, slice.start, vocab);
        }
        Ok(logits)
    }
}
