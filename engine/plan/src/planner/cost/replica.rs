//! The cost of the passes that one replica makes to score or train.

use std::ops::Range;

use rollgraph_shape::{ACTIVATION_CACHE_SHARE, Kept, Tokens};

use super::pass::{Direction, PassSize, ShardedModel};
use super::{Cost, NodeResources};
use crate::planner::workload::NodeLoad;
use crate::{Lengths, Pick, fitting_budget, forward_budget, forward_bytes, micro_batches};

/// A pass with no backward holds about this many times what one layer would save.
pub(crate) const PASS_LAYERS: f64 = 1.5;

/// Adds up the cost of one replica's passes, on its busiest rank.
pub(crate) struct ReplicaCost<'a> {
    pub(crate) model: &'a ShardedModel<'a>,
    pub(crate) rows: &'a [Lengths],
    /// For each of `rows`, if it is known, the share of its response tokens that no gradient reaches.
    pub(crate) skipped: &'a [f64],
    pub(crate) load: &'a NodeLoad,
    pub(crate) resources: NodeResources,
    pub(crate) cost: Cost,
}

impl ReplicaCost<'_> {
    pub(crate) fn stages(&self) -> Range<usize> {
        0..self.model.layout.pp
    }

    pub(crate) fn need(&mut self, stage: usize, values: f64) {
        let bytes = &mut self.cost.working_bytes[stage];
        *bytes = bytes.max(values * self.model.hardware.value_bytes().activation);
    }

    /// Notes that `stage` could make do with `values` activations if memory were short.
    pub(crate) fn need_at_least(&mut self, stage: usize, values: f64) {
        self.cost.least_bytes[stage] = values * self.model.hardware.value_bytes().activation;
    }

    /// Sends `batches` down the pipeline, where each takes `seconds` on each stage, and goes
    /// over its weights in so many `passes`.
    fn pipeline(
        &mut self,
        batches: &[PassSize],
        passes: impl Fn(PassSize) -> f64,
        seconds: impl Fn(usize, PassSize) -> f64,
    ) {
        let mut free = vec![0.0f64; self.stages().len()];
        for batch in batches {
            let mut ready: f64 = 0.0;
            for stage in self.stages() {
                let own = seconds(stage, *batch);
                ready = ready.max(free[stage]) + own;
                free[stage] = ready;
                self.cost.busy_seconds += own;
                self.cost.traffic_bytes += passes(*batch)
                    * self.model.weights(stage)
                    * self.model.hardware.value_bytes().weight;
            }
        }
        self.cost.seconds += free.last().copied().unwrap_or(0.0);
    }

    fn batches(&self, rows: &[Lengths], prompts: &[usize], budget: usize) -> Vec<PassSize> {
        let batch = |picks: Vec<Pick>| {
            let mut batch = PassSize::default();
            let mut skipped_rows = 0.0;
            for (prompt, samples) in picks {
                let row = &rows[prompt];
                let skipped = self.skipped.get(prompt).copied().unwrap_or(0.0);
                let prompt = rows[prompt].prompt as f64;
                let shared = if batch.rows > 0.0 { row.shared as f64 } else { 0.0 };
                batch.rows += prompt - shared;
                // A prompt's rows are needed if any of its responses' are.
                skipped_rows += skipped.floor() * (prompt - shared);
                batch.pairs += (prompt * prompt - shared * shared) / 2.0;
                for response in row.responses[samples].iter().map(|response| *response as f64) {
                    batch.rows += (response - 1.0).max(0.0);
                    skipped_rows += skipped * (response - 1.0).max(0.0);
                    batch.outputs += response;
                    batch.pairs += (response - 1.0).max(0.0) * (prompt + response / 2.0);
                }
            }
            batch.skipped = (skipped_rows / batch.rows.max(1.0)).min(1.0);
            self.model.on_cp_rank(batch)
        };
        let cut = micro_batches(rows, prompts, budget, false, self.stages().len());
        cut.into_iter().map(batch).collect()
    }

    pub(crate) fn forward(&mut self, rows: &[Lengths], prompts: &[usize]) {
        let model = self.model;
        let limit = self.load.micro_batch_tokens;
        let budget =
            forward_budget(limit, model.sizes.footprint, self.resources.memory_budget_bytes);
        let batches = self.batches(rows, prompts, budget);
        self.pipeline(
            &batches,
            |_| 1.0,
            |stage, batch| {
                model.layers_seconds(stage, batch, Direction::Forward)
                    + model.head_seconds(stage, batch.outputs, Direction::Forward)
            },
        );
        let values = |stage: usize, batch: PassSize| {
            PASS_LAYERS * batch.rows * model.saved_width()
                + model.logits_held(stage, batch.outputs, false)
        };
        let smallest = forward_budget(limit, model.sizes.footprint, 0) as f64;
        let smallest = smallest.max(longest_sample(rows, prompts).rows);
        let smallest = PassSize { rows: smallest, outputs: smallest, ..PassSize::default() };
        for stage in self.stages() {
            batches.iter().for_each(|batch| self.need(stage, values(stage, *batch)));
            self.need_at_least(stage, values(stage, model.on_cp_rank(smallest)));
        }
        self.cost.unconstrained_bytes = forward_bytes(model.sizes.footprint, limit) as f64;
    }

    /// A reward model reads each response with its prompt as one text.
    pub(crate) fn classify(&mut self, prompts: &[usize]) {
        let text = |row: &Lengths| {
            row.responses
                .iter()
                .map(|response| Lengths {
                    prompt: row.prompt + response,
                    responses: vec![1],
                    ..*row
                })
                .collect::<Vec<_>>()
        };
        let texts: Vec<Lengths> =
            prompts.iter().flat_map(|prompt| text(&self.rows[*prompt])).collect();
        self.forward(&texts, &(0..texts.len()).collect::<Vec<_>>());
    }

    pub(crate) fn train(
        &mut self,
        prompts: &[usize],
        epochs: usize,
        mini_batches: usize,
        recompute: bool,
    ) {
        let model = self.model;
        let layout = self.model.layout;
        let value_bytes = self.model.hardware.value_bytes();
        let mini_batches = mini_batches.min(self.rows.len()).max(1);
        // A mini-batch is picked from all prompts, so the busiest replica has more than an even
        // share.
        let even = prompts.len() as f64 / mini_batches as f64;
        let spread =
            (even * (1.0 - 1.0 / mini_batches as f64) * (layout.dp as f64).ln() * 0.9).sqrt();
        let share = &prompts[..((even + spread).round().max(1.0) as usize).min(prompts.len())];
        let footprint = model.sizes.footprint;
        let NodeResources { mut memory_budget_bytes, reuses_activations, .. } = self.resources;
        let limit = self.load.micro_batch_tokens;
        if reuses_activations {
            self.note_activation_cache(prompts);
            let cached = self.cost.activation_cache_bytes.iter().copied().fold(0.0, f64::max);
            memory_budget_bytes -=
                cached.min(ACTIVATION_CACHE_SHARE * memory_budget_bytes as f64) as usize;
        }
        let groups = Vec::from_iter(share.iter().map(|prompt| self.rows[*prompt].clone()));
        let budget = fitting_budget(&groups, limit, footprint, layout.pp, memory_budget_bytes);
        let batches = self.batches(self.rows, share, budget);
        let kept = |batch: PassSize| match recompute {
            true => Kept::default(),
            false => footprint
                .kept_in_training(batch.tokens(), layout.pp, memory_budget_bytes)
                .unwrap_or_default(),
        };
        let sample = longest_sample(self.rows, share);
        let rows = limit.min(groups.iter().map(Lengths::total).sum()).max(sample.rows as usize);
        let sample = model.on_cp_rank(sample);
        let tokens = footprint.on_cp_rank(Tokens { rows, outputs: rows });
        let tape = footprint.in_training().bytes(tokens, footprint.all());
        self.cost.unconstrained_bytes = (layout.pp * tape + forward_bytes(footprint, rows)) as f64;
        // Only the first update finds the weights as the sampler had them.
        let updates = (epochs * mini_batches) as f64;
        let computed = if reuses_activations { 1.0 - 1.0 / updates } else { 1.0 };
        // A backward pass reads the weights, and reads and writes their gradients.
        let layers_skip = layout.pp == 1 && layout.cp == 1;
        let passes = |batch: PassSize| {
            computed + if layers_skip && batch.skipped == 1.0 { 0.0 } else { 3.0 }
        };
        self.pipeline(&batches, passes, |stage, batch| {
            let forward = model.layers_seconds(stage, batch, Direction::Forward);
            let logits = model.head_seconds(stage, batch.outputs, Direction::Forward);
            let Kept { layers, logits: keeps_logits } = kept(batch);
            let whole_share = layers as f64 / footprint.all().layers as f64;
            // The head always skips what has no gradient, and the layers only without `pp` and `cp`.
            let of_head = batch.with_gradient();
            let of_layers = if layers_skip { of_head } else { batch };
            let layers_again = forward * of_layers.rows / batch.rows.max(1.0);
            let logits_again = if keeps_logits { 0.0 } else { logits * (1.0 - batch.skipped) };
            let again = 0.8 * layers_again * (1.0 - whole_share) + logits_again;
            let regather = model.regather_seconds(stage, batch.rows, whole_share);
            computed * (forward + logits + again + regather)
                + (1.0 - computed)
                    * model.gather_seconds(stage, PassSize { rows: of_layers.rows, ..batch })
                + model.layers_seconds(stage, of_layers, Direction::Backward)
                + model.head_seconds(stage, of_head.outputs, Direction::Backward)
        });
        self.cost.busy_seconds *= even / share.len().max(1) as f64;

        let mut longest: f64 = 0.0;
        for stage in self.stages() {
            let parameters = model.trained(stage);
            // The TP ranks divide the rows of a layer's input.
            let input = model.architecture.hidden as f64 / layout.tp as f64;
            let exchange = |width: f64| model.replicas_seconds(stage, parameters * width);
            let (exchanges, updated) = match layout.zero {
                0 => (2.0 * exchange(value_bytes.gradient), parameters),
                1 => (
                    exchange(value_bytes.gradient) + exchange(value_bytes.weight),
                    parameters / model.zero_ranks(stage),
                ),
                2 => (exchange(value_bytes.weight), parameters / model.zero_ranks(stage)),
                _ => (0.0, parameters / model.zero_ranks(stage)),
            };
            let (muon_seconds, muon_bytes) = muon_cost(model);
            let seconds = exchanges + updated * model.hardware.rates.optimizer + muon_seconds;
            longest = longest.max(seconds);
            self.cost.busy_seconds += seconds;
            // The machine's bandwidth is that of reading, beside which the optimizer's writes go on.
            self.cost.traffic_bytes += 20.0 * updated;
            let layers = model.layers(stage);
            let saved = model.saved_width();
            let regathered = saved - model.taped_width();
            // The values held for the backward pass of the first of some batches in flight.
            let values = |window: &[PassSize], kept: &dyn Fn(PassSize) -> Kept| {
                let whole = |batch: PassSize| layers.min(kept(batch).layers as f64);
                let tape = |batch: &PassSize| {
                    batch.rows * (layers * input + whole(*batch) * (model.taped_width() - input))
                };
                let first = window[0];
                let computes = computed > 0.0;
                let recomputes = !computes || whole(first) < layers;
                let logits =
                    model.logits_held(stage, first.outputs, computes && kept(first).logits);
                f64::from(computes) * window.iter().map(tape).sum::<f64>()
                    + first.rows * if recomputes { 2.0 * saved } else { saved + regathered }
                    + logits
            };
            let in_flight = layout.pp - stage;
            for window in batches.windows(in_flight.min(batches.len()).max(1)) {
                self.need(stage, values(window, &kept));
            }
            self.need_at_least(stage, values(&vec![sample; in_flight], &|_| Kept::default()));
            // The activations are freed before the optimizer's step.
            for bytes in [&mut self.cost.working_bytes[stage], &mut self.cost.least_bytes[stage]] {
                *bytes = bytes.max(muon_bytes);
            }
        }
        self.cost.seconds = (self.cost.seconds + longest) * updates;
        self.cost.busy_seconds *= updates;
        self.cost.traffic_bytes *= updates;
    }

    /// Takes gradients of `prompts` so many times, with `bytes_per_weight` for each trained weight.
    pub(crate) fn take_gradients(
        &mut self,
        prompts: &[usize],
        passes: usize,
        bytes_per_weight: f64,
    ) {
        self.train(prompts, passes, 1, false);
        for stage in self.stages() {
            let ranks =
                if self.model.layout.zero == 3 { self.model.zero_ranks(stage) } else { 1.0 };
            let bytes = self.model.trained(stage) * bytes_per_weight / ranks;
            self.cost.working_bytes[stage] += bytes;
            self.cost.least_bytes[stage] += bytes;
        }
    }

    /// Notes the size of an activation cache that holds all of `prompts`.
    fn note_activation_cache(&mut self, prompts: &[usize]) {
        let model = self.model;
        let own = prompts.iter().map(|prompt| &self.rows[*prompt]);
        let batches = self.batches(self.rows, prompts, own.map(Lengths::total).sum());
        let sum = |part: fn(&PassSize) -> f64| batches.iter().map(part).sum();
        let all =
            PassSize { rows: sum(|b| b.rows), outputs: sum(|b| b.outputs), ..PassSize::default() };
        let bytes = |stage: usize| {
            let values = all.rows * model.layers(stage) * model.saved_width()
                + model.logits_held(stage, all.outputs, true);
            values * model.hardware.value_bytes().activation
        };
        self.cost.activation_cache_bytes = self.stages().map(bytes).collect();
    }
}

/// The seconds and the working bytes of Muon's usual five Newton-Schulz iterations on a rank, which
/// takes each of its matrices whole.
fn muon_cost(model: &ShardedModel) -> (f64, f64) {
    let layout = model.layout;
    let (tokens, seconds) = model.hardware.rates.forward.last().copied().unwrap_or((1.0, 0.0));
    let mut products = 0.0;
    let mut values: f64 = 0.0;
    for (rows, cols, count) in model.architecture.muon_matrices() {
        let len = (rows * cols) as f64;
        let side = rows.min(cols) as f64;
        let own = count.div_ceil(layout.ep * layout.tp) as f64;
        products += own * 5.0 * side * (2.0 * len + side * side);
        values = values.max((2.0 * own + 2.0) * len + 2.0 * side * side);
    }
    (products / layout.pp as f64 * seconds / tokens, values * size_of::<f32>() as f64)
}

/// The longest sample of `prompts`, as a batch of its own.
pub(crate) fn longest_sample(rows: &[Lengths], prompts: &[usize]) -> PassSize {
    let sample = |row: &Lengths| (row.prompt, row.responses.iter().copied().max().unwrap_or(0));
    let samples = prompts.iter().map(|prompt| sample(&rows[*prompt]));
    let (prompt, response) =
        samples.max_by_key(|(prompt, response)| prompt + response).unwrap_or_default();
    PassSize { rows: (prompt + response) as f64, outputs: response as f64, ..PassSize::default() }
}
