//! The cost of a whole task: a node on its site, or a reshard between two.

use std::ops::Range;

use rollgraph_shape::{Architecture, Layout, even_share};

use crate::hardware::Hardware;
use crate::pass_cost::{Batch, Direction, Sharded};
use crate::workload::{Activity, Load};
use crate::{Lengths, Node, Pick, Site, deal, micro_batches};

/// Tokens in a page of the KV cache.
const PAGE_TOKENS: usize = 64;
/// Gaps between buffers cost about this much.
const BUFFER_SLACK: f64 = 1.06;

/// What a task takes when it has the machine to itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) seconds: f64,
    /// Seconds of computing, summed over its devices: less than all of them, for bubbles and waits.
    pub(crate) busy_seconds: f64,
    /// Bytes that it streams from memory, on all its devices.
    pub(crate) traffic: f64,
    /// For each stage, what a rank needs while the task runs, beyond what stays.
    pub(crate) working_bytes: Vec<f64>,
    /// For each stage, what a rank holds between uses, and how much of that offloading moves away.
    pub(crate) resident_bytes: Vec<(f64, f64)>,
    /// For an update that reuses the sampler's activations: what those take on each stage.
    pub(crate) recorded_bytes: Vec<f64>,
}

impl Cost {
    /// The cost of an update that has room for a `share` of the activations, given its cost with none
    /// and with all of them `reused`.
    pub(crate) fn reusing(&self, reused: &Self, share: f64) -> Self {
        let between = |none: f64, all: f64| none + share * (all - none);
        let working = self.working_bytes.iter().zip(&reused.working_bytes);
        Self {
            seconds: between(self.seconds, reused.seconds),
            busy_seconds: between(self.busy_seconds, reused.busy_seconds),
            working_bytes: working.map(|(none, all)| between(*none, *all)).collect(),
            recorded_bytes: reused.recorded_bytes.iter().map(|bytes| share * bytes).collect(),
            ..self.clone()
        }
    }
}

/// The cost of `node` in `step`. `architecture` is that of its model in the graph.
pub(crate) fn node_cost(
    hardware: &Hardware,
    (node, architecture): (&Node, Option<&Architecture>),
    (load, step): (&Load, usize),
    reuses: bool,
) -> Cost {
    let (rows, layout) = (load.steps.get(step).map_or(&[][..], Vec::as_slice), node.site.layout);
    let architecture = match &load.activity {
        Activity::Encoder { weights, layer_weights } => {
            return encoder(hardware, layout, rows, (*weights, *layer_weights));
        }
        Activity::Decoder(own) => own,
        _ => match architecture {
            Some(architecture) => architecture,
            None => return Cost::default(),
        },
    };
    let model = Sharded::new(architecture, hardware, &node.site);
    let known = |row: &Lengths| {
        if matches!(load.activity, Activity::Sample { .. }) {
            row.prompt + 256
        } else {
            row.total()
        }
    };
    let mut hands = deal(&rows.iter().map(known).collect::<Vec<_>>(), layout.dp, |_, _| false);
    // The busiest replicas set the time. A few are enough to find it, and the rest are scaled.
    let tokens = |hand: &[usize]| hand.iter().map(|prompt| rows[*prompt].total()).sum::<usize>();
    hands.sort_by_cached_key(|hand| std::cmp::Reverse(tokens(hand)));
    hands.truncate(4);
    let replicas = hands.iter().map(|hand| {
        let mut replica = Replica {
            model: &model,
            rows,
            load,
            cost: Cost { working_bytes: vec![0.0; layout.pp], ..Cost::default() },
        };
        match load.activity {
            Activity::Sample { max_replies } => replica.sample(hand, max_replies),
            Activity::Train { epochs, mini_batches } => {
                replica.train(hand, (epochs, mini_batches), node.recompute, reuses)
            }
            Activity::Decoder(_) => replica.classify(hand),
            _ => replica.forward(rows, hand),
        }
        replica.cost
    });
    let mut cost = replicas.reduce(slowest).unwrap_or_default();
    let scale = layout.dp as f64 / hands.len() as f64 / model.share;
    (cost.busy_seconds, cost.traffic) = (cost.busy_seconds * scale, cost.traffic * scale);
    add_residence(&mut cost, &model, node);
    cost
}

fn slowest(a: Cost, b: Cost) -> Cost {
    let most = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a.max(*b)).collect();
    Cost {
        seconds: a.seconds.max(b.seconds),
        busy_seconds: a.busy_seconds + b.busy_seconds,
        traffic: a.traffic + b.traffic,
        working_bytes: most(&a.working_bytes, &b.working_bytes),
        recorded_bytes: most(&a.recorded_bytes, &b.recorded_bytes),
        ..a
    }
}

/// Adds what stays on the devices, what ZeRO gathers for a moment, and the time of offloading.
fn add_residence(cost: &mut Cost, model: &Sharded, node: &Node) {
    let (widths, layout, trains) = (model.hardware.widths(), model.layout, node.checked.optimizes);
    let split = |stage: u8| if layout.zero >= stage { layout.dp as f64 } else { 1.0 };
    let mut moved: f64 = 0.0;
    for stage in 0..layout.pp {
        let (weights, trained) =
            (model.weights(stage) * widths.weight / split(3), model.trained(stage));
        let moments = trained * model.moment_share * widths.optimizer / split(1);
        let training = moments + trained * widths.gradient / split(2);
        cost.resident_bytes.push(if trains {
            (weights + training, training)
        } else {
            (weights, weights)
        });
        moved = moved.max(if trains { 2.0 * moments } else { weights });
        let gathered = if layout.zero == 3 { widths.weight } else { 0.0 }
            + if layout.zero >= 2 && trains { widths.gradient } else { 0.0 };
        cost.working_bytes[stage] =
            (cost.working_bytes[stage] + gathered * model.largest_unit(stage)) * BUFFER_SLACK;
    }
    if node.offload {
        cost.seconds += moved * model.hardware.rates.offload;
        cost.busy_seconds += moved * model.hardware.rates.offload * layout.ranks() as f64;
    }
}

/// On a CPU an encoder's own threads spread over the whole machine, whichever devices call it.
fn encoder(
    hardware: &Hardware,
    layout: Layout,
    rows: &[Lengths],
    (weights, layer_weights): (usize, usize),
) -> Cost {
    let tokens: usize = rows
        .iter()
        .flat_map(|row| row.replies.iter().map(|reply| (row.prompt + reply + 2).min(512)))
        .sum();
    let alone = (tokens * layer_weights) as f64 * hardware.rates.encoder;
    let (seconds, devices) = hardware
        .shared
        .map_or((alone / layout.dp as f64, 1.0), |shared| (alone, shared.full_speed_devices));
    let mut resident_bytes = vec![(0.0, 0.0); layout.pp];
    resident_bytes[layout.pp - 1].0 = weights as f64 * hardware.widths().weight;
    Cost { seconds, busy_seconds: alone * devices, resident_bytes, ..Cost::default() }
}

/// Adds up the passes of one replica, on its busiest slice.
struct Replica<'a> {
    model: &'a Sharded<'a>,
    rows: &'a [Lengths],
    load: &'a Load,
    cost: Cost,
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
                self.cost.traffic +=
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

    fn forward(&mut self, rows: &[Lengths], prompts: &[usize]) {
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
    fn classify(&mut self, prompts: &[usize]) {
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

    fn train(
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
            self.cost.traffic += 36.0 * updated;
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
        (self.cost.busy_seconds, self.cost.traffic) =
            (self.cost.busy_seconds * updates, self.cost.traffic * updates);
    }

    /// Follows continuous batching token by token, so that the tail of long replies costs what it does.
    fn sample(&mut self, prompts: &[usize], max_replies: usize) {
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
                self.cost.traffic +=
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

/// The cost of filling `to` from `from`, and for each device of `to` the bytes that it must hold
/// because it cannot use its own in place. Overlaps are reckoned as fractions of layers and of
/// slices, which is exact for even shards and quick at any size.
pub(crate) fn reshard_cost(
    hardware: &Hardware,
    architecture: &Architecture,
    from: &Site,
    to: &Site,
) -> (Cost, Vec<f64>) {
    let (model, rates) = (Sharded::new(architecture, hardware, to), &hardware.rates);
    let mut rank_at_source = vec![None; hardware.devices];
    from.devices
        .iter()
        .enumerate()
        .for_each(|(index, device)| rank_at_source[*device] = Some(from.layout.rank(index)));
    let covered = |len: usize,
                   (parts, index): (usize, usize),
                   (there_parts, there): (usize, usize)| {
        let (own, theirs) = (even_share(len, parts, index), even_share(len, there_parts, there));
        own.end.min(theirs.end).saturating_sub(own.start.max(theirs.start)) as f64
            / own.len().max(1) as f64
    };
    let zero_part =
        |layout: Layout, dp: usize| if layout.zero == 3 { (layout.dp, dp) } else { (1, 0) };
    let weight_bytes = hardware.widths().weight / zero_part(to.layout, 0).0 as f64;
    let (mut owned, mut most, mut total) = (Vec::new(), 0.0f64, 0.0);
    for (index, device) in to.devices.iter().enumerate() {
        let rank = to.layout.rank(index);
        let needed = model.trained(rank.pp) * weight_bytes;
        let held = rank_at_source[*device].map_or(0.0, |there| {
            covered(architecture.layers(), (to.layout.pp, rank.pp), (from.layout.pp, there.pp))
                * covered(
                    architecture.kv_heads,
                    (to.layout.tp, rank.tp),
                    (from.layout.tp, there.tp),
                )
                * covered(1 << 20, zero_part(to.layout, rank.dp), zero_part(from.layout, there.dp))
        });
        let missing = needed * (1.0 - held);
        // Whole tensors are used in place; a tensor that is only partly here is copied.
        let by_layers = from.layout.tp <= to.layout.tp && from.layout.zero < 3;
        owned.push(if by_layers || held == 1.0 { missing } else { needed });
        (most, total) = (most.max(missing), total + missing);
    }
    let link = hardware.link(from.devices.iter().chain(&to.devices).copied());
    let per_byte = link.byte + rates.checksum;
    let waits = if total > 0.0 { architecture.tensors().len() as f64 * link.latency } else { 0.0 };
    let seconds = most.max(total / from.devices.len() as f64) * per_byte + waits;
    // Frozen tensors are loaded once, and stay.
    let frozen = |stage| ((model.weights(stage) - model.trained(stage)) * weight_bytes, 0.0);
    let resident_bytes = (0..to.layout.pp).map(frozen).collect();
    let (busy_seconds, traffic) = (total * per_byte, 4.0 * total);
    (Cost { seconds, busy_seconds, traffic, resident_bytes, ..Cost::default() }, owned)
}
