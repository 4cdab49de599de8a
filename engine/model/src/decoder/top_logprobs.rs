//! The likeliest tokens at each position, for the requests that ask for them. They are found on the
//! host, so only those requests' logits are copied there.

use std::collections::BTreeMap;

use rollgraph_device::Buffer;
use rollgraph_error::Result;

use super::RunningSequence;
use crate::mesh::Mesh;

/// The top log-probs of one pass.
#[derive(Default)]
pub(super) struct TopLogprobs {
    rows: Vec<WantedRow>,
    /// The number of rows of logits in the pass.
    outputs: usize,
    /// For each of `rows`, its tokens' ids as bits, each followed by its log-prob.
    words: Vec<f32>,
}

struct WantedRow {
    output: usize,
    seq_id: usize,
    count: usize,
    temperature: f32,
}

impl TopLogprobs {
    /// Notes which outputs of a pass are wanted, given the response that each is `sampled_for`.
    pub(super) fn new(
        sequences: &BTreeMap<usize, RunningSequence>,
        sampled_for: &[Option<usize>],
    ) -> Self {
        let wanted = |(output, seq_id): (usize, &Option<usize>)| {
            let seq_id = (*seq_id)?;
            let settings = &sequences[&seq_id].settings;
            let count = settings.top_logprobs;
            let temperature = settings.sampling.temperature;
            (count > 0).then_some(WantedRow { output, seq_id, count, temperature })
        };
        let rows = sampled_for.iter().enumerate().filter_map(wanted).collect();
        Self { rows, outputs: sampled_for.len(), words: Vec::new() }
    }

    /// On the last stage: finds the tokens in the pass's `logits`, and sends them to the other stages.
    pub(super) fn compute(&mut self, mesh: &Mesh, logits: &Buffer) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let vocab = logits.len() / self.outputs;
        let outputs = Vec::from_iter(self.rows.iter().map(|row| Some(row.output)));
        let wanted = mesh.device.gather(logits.matrix(vocab), &outputs);
        let temperatures = Vec::from_iter(self.rows.iter().map(|row| row.temperature));
        let statistics = mesh.device.softmax(&wanted, &temperatures, &vec![None; outputs.len()])?;
        let values = mesh.device.read(wanted.view())?;
        for ((row, logits), (softmax, _)) in
            self.rows.iter().zip(values.chunks(vocab)).zip(statistics)
        {
            for (id, logit) in largest(logits, row.count) {
                self.words.extend([f32::from_bits(id), softmax.logprob(logit, row.temperature)]);
            }
        }
        (0..mesh.layout.pp - 1).try_for_each(|to| mesh.pp.send(to, &self.words))
    }

    /// Adds the tokens to the responses that are still in `sequences`.
    pub(super) fn record(
        mut self,
        mesh: &Mesh,
        sequences: &mut BTreeMap<usize, RunningSequence>,
    ) -> Result<()> {
        if !self.rows.is_empty() && !mesh.is_last_stage() {
            let tokens: usize = self.rows.iter().map(|row| row.count).sum();
            self.words = mesh.pp.receive(mesh.layout.pp - 1, 2 * tokens)?;
        }
        let mut tokens = self.words.as_chunks().0.iter().map(|[id, value]| (id.to_bits(), *value));
        for row in &self.rows {
            let top = tokens.by_ref().take(row.count).collect();
            if let Some(sequence) = sequences.get_mut(&row.seq_id) {
                sequence.top_logprobs.push(top);
            }
        }
        Ok(())
    }
}

/// The `count` largest `logits` with their ids, largest first. Of equal ones, the lower id comes first.
fn largest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top = Vec::<(u32, f32)>::with_capacity(count + 1);
    for (id, logit) in (0..).zip(logits) {
        if top.len() < count || *logit > top[count - 1].1 {
            let place = top.partition_point(|(_, other)| other >= logit);
            top.insert(place, (id, *logit));
            top.truncate(count);
        }
    }
    top
}
