//! The passes that one replica makes to sample, score or train.

use std::ops::Range;

use crate::cost::Cost;
use crate::pass_cost::{Batch, Direction, Sharded};
use crate::workload::Load;
use crate::{Lengths, Pick, micro_batches};

/// Tokens in a page of the KV cache.
const PAGE_TOKENS: usize = 64;

/// Adds up the passes of one replica, on its busiest slice.
pub(crate) struct Replica<'a> {
    pub(crate) model: &'a Sharded<'a>,
    pub(crate) rows: &'a [Lengths],
    pub(crate) load: &'a Load,
    pub(crate) cost: Cost,
}

impl Replica<'_> {
    fn stages(&self) -> Range<usize> {
        0..self.model.layout.pp
    }

    fn need(&mut self, stage: usize, values: f64) {
        let bytes = &mut self.cost.working_bytes[stage];
        *bytes = bytes.max(values * self.model.hardware.widths().activation);
    }

    /// Sends `batches` down the pipeline, where each takes `seconds` on each stage.
    fn pipeline(&mut self, batches: &[Batch], passes: f64, seconds: impl Fn(usize, Batch) -> f64) {
        let mut free = vec![0.0f64; self.stages().len()];
        for batch in batches {
            let mut ready: f64 = 0.0;
            for stage in self.stages() {
                let own = seconds(stage, *batch);
                ready = ready.max(free[stage]) + own;
                free[stage] = ready;
                self.cost.busy_seconds += own;
                self.cost.traffic_bytes +=
                    passes * self.model.weights(stage) * self.model.hardware.widths().weight;
            }
        }
        self.cost.seconds += free.last().copied().unwrap_or(0.0);
    }

    fn batches(&self, rows: &[Lengths], prompts: &[usize]) -> Vec<Batch> {
        let batch = |picks: Vec<Pick>| {
            let mut batch = Batch::default();
            for (prompt, samples) in picks {
                let (row, prompt) = (&rows[prompt], rows[prompt].prompt as f64);
                let shared = if batch.rows > 0.0 { row.shared as f64 } else { 0.0 };
                batch.rows += prompt - shared;
                batch.pairs += (prompt * prompt - shared * shared) / 2.0;
                for reply in row.replies[samples].iter().map(|reply| *reply as f64) {
                    batch.rows += (reply - 1.0).max(0.0);
                    batch.outputs += reply;
                    batch.pairs += (reply - 1.0).max(0.0) * (prompt + reply / 2.0);
                }
            }
            batch
        };
        let cut = micro_batches(
            rows,
            prompts,
            (self.load.micro_batch_tokens, false),
            self.stages().len(),
        );
        cut.into_iter().map(batch).collect()
    }

    pub(crate) fn forward(&mut self, rows: &[Lengths], prompts: &[usize]) {
        let (model, batches) = (self.model, self.batches(rows, prompts));
        self.pipeline(&batches, 1.0, |stage, batch| {
            model.layers_seconds(stage, batch, Direction::Forward)
                + model.head_seconds(stage, batch.outputs, Direction::Forward)
        });
        for (stage, batch) in
            self.stages().flat_map(|stage| batches.iter().map(move |batch| (stage, batch)))
        {
            self.need(
                stage,
                1.5 * batch.rows * model.saved_width()
                    + model.logits_held(stage, batch.outputs, false),
            );
        }
    }

    /// A reward model reads each reply with its prompt as one text.
    pub(crate) fn classify(&mut self, prompts: &[usize]) {
        let text = |row: &Lengths| {
            row.replies
                .iter()
                .map(|reply| Lengths { prompt: row.prompt + reply, replies: vec![1], ..*row })
                .collect::<Vec<_>>()
        };
        let texts: Vec<Lengths> =
            prompts.iter().flat_map(|prompt| text(&self.rows[*prompt])).collect();
        self.forward(&texts, &(0..texts.len()).collect::<Vec<_>>());
    }

    pub(crate) fn train(
        &mut self,
        prompts: &[usize],
        (epochs, mini_batches): (usize, usize),
        recompute: bool,
        reuses: bool,
    ) {
        let (model, layout, widths) = (self.model, self.model.layout, self.model.hardware.widths());
        let mini_batches = mini_batches.min(self.rows.len()).max(1);
        // A mini-batch is drawn from all prompts, so the busiest replica has more than an even share.
        let even = prompts.len() as f64 / mini_batches as f64;
        let spread =
            (even * (1.0 - 1.0 / mini_batches as f64) * (layout.dp as f64).ln() * 0.9).sqrt();
        let share = &prompts[..((even + spread).round().max(1.0) as usize).min(prompts.len())];
        let batches = self.batches(self.rows, share);
        // Only the first update finds the weights as the sampler had them.
        let updates = (epochs * mini_batches) as f64;
        let computed = if reuses { 1.0 - 1.0 / updates } else { 1.0 };
        self.pipeline(&batches, 3.0 + computed, |stage, batch| {
            let forward = model.layers_seconds(stage, batch, Direction::Forward);
            let logits = model.head_seconds(stage, batch.outputs, Direction::Forward);
            let again = if recompute { 0.8 * forward + logits } else { 0.0 };
            computed * (forward + logits)
                + (1.0 - computed) * model.gather_seconds(stage, batch)
                + again
                + model.layers_seconds(stage, batch, Direction::Backward)
                + model.head_seconds(stage, batch.outputs, Direction::Backward)
        });
        self.cost.busy_seconds *= even / share.len().max(1) as f64;

        let mut longest: f64 = 0.0;
        for stage in self.stages() {
            let (parameters, hidden) = (model.trained(stage), model.architecture.hidden as f64);
            let exchange = |width: f64| model.dp_link.spread(parameters * width, layout.dp);
            let (exchanges, updated) = match layout.zero {
                0 => (2.0 * exchange(widths.gradient), parameters),
                1 => (
                    exchange(widths.gradient) + exchange(widths.weight),
                    parameters / layout.dp as f64,
                ),
                2 => (exchange(widths.weight), parameters / layout.dp as f64),
                _ => (0.0, parameters / layout.dp as f64),
            };
            let seconds = exchanges + updated * model.hardware.rates.optimizer;
            longest = longest.max(seconds);
            self.cost.busy_seconds += seconds;
            self.cost.traffic_bytes += 36.0 * updated;
            let mut kept =
                model.layers(stage) * if recompute { hidden } else { model.saved_width() };
            if reuses {
                let all = self.batches(self.rows, prompts);
                let values = |batch: &Batch| {
                    batch.rows * kept + model.logits_held(stage, batch.outputs, true)
                };
                self.cost
                    .recorded_bytes
                    .push(all.iter().map(values).sum::<f64>() * widths.activation);
            }
            let keeps = computed > 0.0;
            kept *= f64::from(keeps);
            for window in batches.windows((layout.pp - stage).min(batches.len()).max(1)) {
                let tape = window.iter().map(|batch| batch.rows).sum::<f64>() * kept;
                let layer = window[0].rows
                    * model.saved_width()
                    * if recompute || !keeps { 2.0 } else { 1.0 };
                self.need(
                    stage,
                    tape + layer + model.logits_held(stage, window[0].outputs, keeps && !recompute),
                );
            }
        }
        self.cost.seconds = (self.cost.seconds + longest) * updates;
        (self.cost.busy_seconds, self.cost.traffic_bytes) =
            (self.cost.busy_seconds * updates, self.cost.traffic_bytes * updates);
    }

    /// Follows continuous batching token by token, so that the tail of long replies costs what it does.
    pub(crate) fn sample(&mut self, prompts: &[usize], max_replies: usize) {
        let (model, rows, stages) = (self.model, self.rows, self.stages().len());
        let pages = |tokens: usize| tokens.next_multiple_of(PAGE_TOKENS) as f64;
        let mut waiting = prompts.iter().map(|prompt| &rows[*prompt]).peekable();
        // Each prompt in progress, with the tokens that its replies have so far.
        let mut active: Vec<(&Lengths, usize)> = Vec::new();
        while waiting.peek().is_some() || !active.is_empty() {
            let mut batch = Batch::default();
            let mut cache = active.first().map_or(0.0, |(row, _)| pages(row.shared));
            for (row, done) in &active {
                let replies = row.replies.iter().filter(|reply| *reply > done).count() as f64;
                (batch.rows, batch.outputs) = (batch.rows + replies, batch.outputs + replies);
                // Replies read their shared prompt one after another, so it comes from memory once.
                batch.cached += row.prompt as f64 + replies * *done as f64;
                batch.pairs += (replies - 1.0) * row.prompt as f64;
                cache += pages(row.prompt - row.shared) + replies * pages(*done);
            }
            let decoding = active.len();
            let lanes = |active: usize| active.clamp(1, stages) as f64;
            while let Some(row) = waiting.next_if(|row| {
                let fits = batch.outputs + row.replies.len() as f64 <= max_replies as f64
                    && batch.rows + row.prompt as f64
                        <= (stages * self.load.micro_batch_tokens)
                            .max(row.prompt + batch.outputs as usize)
                            as f64;
                fits || active.len() < stages
            }) {
                let shared = if active.is_empty() { 0 } else { row.shared };
                batch.rows += (row.prompt - shared) as f64;
                batch.outputs += row.replies.len() as f64;
                batch.pairs += (row.prompt * row.prompt - shared * shared) as f64 / 2.0;
                cache += pages(row.prompt - shared);
                active.push((row, 0));
            }
            // Until a reply ends, the next few passes are much like this one.
            let ends = active.iter().flat_map(|(row, done)| {
                row.replies.iter().filter_map(move |reply| reply.checked_sub(*done))
            });
            let soonest = ends.filter(|left| *left > 0).min().unwrap_or(1);
            let newest = active.last().map_or(0, |(_, done)| *done);
            let stride = if decoding == active.len() { soonest.min(1 + newest / 32) } else { 1 };
            let (lanes, repeats) = (lanes(active.len()), stride as f64);
            let lane = Batch {
                rows: batch.rows / lanes,
                outputs: batch.outputs / lanes,
                pairs: batch.pairs / lanes,
                cached: batch.cached / lanes,
            };
            let (mut all_stages, mut slowest) = (0.0, 0.0f64);
            for stage in self.stages() {
                let draw = if stage + 1 == stages { model.draw_seconds(lane.outputs) } else { 0.0 };
                let seconds = model.layers_seconds(stage, lane, Direction::Forward)
                    + model.head_seconds(stage, lane.outputs, Direction::Forward)
                    + draw;
                (all_stages, slowest) = (all_stages + seconds, slowest.max(seconds));
                self.cost.traffic_bytes +=
                    repeats * lanes * model.weights(stage) * model.hardware.widths().weight;
                let logits = if stage + 1 == stages {
                    lane.outputs * model.architecture.vocab as f64
                } else {
                    0.0
                };
                self.need(
                    stage,
                    cache * model.attention_widths().1 * model.layers(stage)
                        + 1.5 * lane.rows * model.saved_width()
                        + logits,
                );
            }
            self.cost.seconds += repeats * all_stages.max(lanes * slowest);
            self.cost.busy_seconds += repeats * lanes * all_stages;
            active.iter_mut().for_each(|(_, done)| *done += stride);
            active.retain(|(row, done)| row.replies.iter().any(|reply| reply > done));
        }
    }
}
