//! What the operators that sample share: their keys, and the loop that drives a decoder.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rollgraph_error::{Error, Result};
use rollgraph_graph::{Args, Key, Kind, Role, Signature, Spread};
use rollgraph_model::{Decoder, Mesh, Policy, Response, Sampling, mix};
use rollgraph_plan::{SamplerBudget, SamplerLimits};
use rollgraph_runtime::{Advanced, Context, Prompt, Sampled, Sequence};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{micro_batches, nan};

/// While a replica's first rank waits for an environment, it broadcasts to the others this often.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// Colder than this, dividing by the temperature could overflow, and sampling is greedy anyway.
pub(crate) const GREEDY_BELOW: f32 = 1e-6;

/// Identifies a prompt's group of rollouts: the step, and the prompt's index in that step.
pub(crate) type GroupId = (u64, usize);

/// A signature with the keys that say how tokens are sampled.
pub(crate) fn signature(name: &'static str, help: &'static str) -> Signature {
    Signature::new(name, help)
        .spread(Spread::Groups)
        .streams(|_| true)
        .key(Key::model("model", "The model that samples", &[Role::Actor, Role::Reference]))
        .key(Key::column("prompts", "The prompts to respond to", Kind::Prompts))
        .key(
            Key::integer("samples", "Responses to each prompt (the group size)")
                .default(1)
                .range(1.0, 65_536.0),
        )
        .key(
            Key::integer("max_new_tokens", "The most tokens in a response")
                .default(256)
                .range(1.0, 1e9),
        )
        .key(Key::integer("min_new_tokens", "The fewest tokens in a response").default(0))
        .key(
            Key::number("temperature", "The sampling temperature; 0 is greedy")
                .default(1.0)
                .range(0.0, 100.0),
        )
        .key(
            Key::number("top_p", "The threshold of nucleus (top-p) sampling; 1 is off")
                .default(1.0)
                .range(0.0, 1.0),
        )
        .key(Key::integer("top_k", "Sample among this many likeliest tokens; 0 is off").default(0))
        .key(
            Key::number(
                "min_p",
                "Leave out tokens below this share of the likeliest's probability; 0 is off",
            )
            .default(0.0)
            .range(0.0, 1.0),
        )
        .key(
            Key::number(
                "repetition_penalty",
                "Above 1, tokens of the prompt and the response so far are less likely; 1 is off",
            )
            .default(1.0)
            .range(0.01, 100.0),
        )
        .key(
            Key::integer(
                "max_replies",
                "The most responses decoded at once on a replica (vLLM's `max_num_seqs`); 0 is \
                 128 on CPUs and 1024 on GPUs",
            )
            .default(0)
            .range(0.0, 1e6),
        )
        .key(
            Key::integer(
                "kv_cache_bytes",
                "The KV cache's size on each device; 0 is what memory allows",
            )
            .default(0)
            .range(0.0, 1e15),
        )
        .key(micro_batches::key())
}

/// The sampling settings from the keys of [`signature`], without end tokens. [`fit_to_memory`]
/// bounds the KV cache.
pub(crate) fn settings(args: &Args) -> Result<Sampling<'static>> {
    let least = args.integer("min_new_tokens")?;
    let most = args.integer("max_new_tokens")?;
    if least > most {
        return Err(Error::input(format!(
            "`min_new_tokens` is {least}, above `max_new_tokens`, which is {most}"
        ))
        .at(args.place("min_new_tokens"))
        .hint("lower `min_new_tokens`, or raise `max_new_tokens`"));
    }
    let temperature = args.number("temperature")? as f32;
    let greedy = temperature < GREEDY_BELOW;
    Ok(Sampling {
        temperature: if greedy { 1.0 } else { temperature },
        greedy,
        top_p: args.number("top_p")? as f32,
        top_k: args.integer("top_k")?,
        min_p: args.number("min_p")? as f32,
        repetition_penalty: args.number("repetition_penalty")? as f32,
        min_new_tokens: least,
        max_new_tokens: most,
        end_ids: &[],
        max_responses: args.integer("max_replies")?,
        max_batch_tokens: args.integer(micro_batches::KEY)?,
        kv_cache_bytes: usize::MAX,
    })
}

/// Gives `decoder` the node's budgets. They depend on the memory that the loaded models leave, on
/// which the ranks have agreed.
pub(crate) fn fit_to_memory(decoder: &mut Decoder, context: &Context) -> Result<()> {
    let args = context.args();
    let architecture = context.weights()?.architecture();
    let limits = SamplerLimits {
        batch_tokens: args.integer(micro_batches::KEY)?,
        max_replies: args.integer("max_replies")?.max(args.integer("samples")?),
    };
    let budget = SamplerBudget::new(
        architecture,
        context.mesh().footprint(architecture),
        limits,
        context.memory_budget_bytes(),
    );
    let kv_cache_bytes = match args.integer("kv_cache_bytes")? {
        0 => budget.kv_cache_bytes,
        given => given,
    };
    decoder.set_budget(budget.batch_tokens, kv_cache_bytes);
    Ok(())
}

/// Logs the preemptions of `decoder` that are not yet logged.
pub(crate) fn log_preemptions(decoder: &mut Decoder, context: &mut Context) {
    context.log_sum("memory/preemptions", decoder.take_preemptions() as f64);
}

/// The group id of each of this rank's prompts.
pub(crate) fn group_ids(context: &Context) -> Vec<GroupId> {
    context.prompt_indices().iter().map(|index| (context.step(), *index)).collect()
}

/// The error for delivering a prompt that has not finished.
pub(crate) fn too_early() -> Error {
    Error::run("a prompt's responses were requested before its rollout had finished")
}

/// The random key of `prompt`, and one for each of its samples.
pub(crate) fn keys(context: &Context, prompt: &Prompt) -> Result<(u64, Vec<u64>)> {
    let key = mix(mix(context.random_key(), prompt.row as u64), prompt.epoch);
    let samples = 0..context.args().integer("samples")? as u64;
    Ok((key, samples.map(|sample| mix(key, sample)).collect()))
}

/// `response` as a sample of `prompt`, from the node that has `args`.
pub(crate) fn sequence(
    args: &Args,
    prompt: &Arc<Prompt>,
    response: Response,
    text: String,
) -> Result<Sequence> {
    let Response { ids, logprobs, versions, finished, routes } = response;
    let mut sequence = Sequence::new(prompt, ids, text);
    sequence.finished = finished;
    sequence.temperature = settings(args)?.temperature;
    let model = args.model("model")?.to_owned();
    let routes = Vec::from_iter(routes);
    // An agent's sequences are in the order that they ended, so the oldest token may be in any.
    let version = versions.iter().min().copied();
    sequence.sampled =
        version.map(|version| Sampled { model, version, versions, logprobs, routes });
    Ok(sequence)
}

/// Each token's rollout log-prob, or [`nan::NOT_SAMPLED`].
pub(crate) fn logprobs(groups: &[Vec<Sequence>]) -> Vec<f64> {
    let mut all = Vec::new();
    for sequence in groups.iter().flatten() {
        let sampled = sequence.sampled.iter().flat_map(|s| &s.logprobs);
        let end = all.len() + sequence.ids.len();
        all.extend(sampled.map(|logprob| f64::from(*logprob)));
        all.resize(end, f64::from(nan::NOT_SAMPLED));
    }
    all
}

/// The rollouts in progress on a decoder. Every rank of a replica holds the same state, and only
/// the first rank talks to an environment.
pub(crate) trait RunningRollouts {
    fn decoder(&mut self) -> &mut Decoder;

    /// Whether some prompt still lacks a sample.
    fn is_unfinished(&self) -> bool;

    /// The prompts that have finished since this was last emptied.
    fn finished(&mut self) -> &mut Vec<GroupId>;

    /// Handles a response that has stopped decoding.
    fn stopped(&mut self, response: usize) -> Result<()>;

    /// Called on the first rank: the encoded events to broadcast to the replica. May wait up to
    /// `timeout` for one.
    fn poll_events(&mut self, _timeout: Duration) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Called on every rank: applies the events that [`poll_events`](Self::poll_events) gave.
    fn apply_events(&mut self, _events: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// `events` as [`RunningRollouts::poll_events`] gives them.
pub(crate) fn encode_events(events: &[impl Serialize]) -> Result<Vec<u8>> {
    bincode::serde::encode_to_vec(events, bincode::config::standard()).map_err(Error::run)
}

/// The reverse of [`encode_events`].
pub(crate) fn decode_events<T: DeserializeOwned>(bytes: &[u8]) -> Result<Vec<T>> {
    let decoded = bincode::serde::decode_from_slice(bytes, bincode::config::standard());
    decoded.map(|(events, _)| events).map_err(Error::run)
}

/// What a replica's first rank broadcasts to the others before each decode step.
#[derive(Serialize, Deserialize)]
struct StepBroadcast {
    /// The result of [`RunningRollouts::poll_events`].
    events: Vec<u8>,
    /// Whether the time slice has run out. Clocks differ, so one rank decides for all: they must
    /// leave the loop after the same step.
    is_time_up: bool,
}

impl StepBroadcast {
    /// Gives every rank of the replica the first rank's `message`. The other ranks pass `None`.
    fn exchange(mesh: &Mesh, message: Option<Self>) -> Result<Self> {
        let format = bincode::config::standard();
        let encoded = message.map(|message| bincode::serde::encode_to_vec(message, format));
        let bytes = encoded.transpose().map_err(Error::run)?.unwrap_or_default();
        let bytes = mesh.broadcast_in_replica(bytes)?;
        let (message, _) = bincode::serde::decode_from_slice(&bytes, format).map_err(Error::run)?;
        Ok(message)
    }
}

/// Decodes until the `time_slice` runs out or a prompt finishes. Without a time slice, decodes
/// until every prompt has finished.
pub(crate) fn advance(
    work: &mut impl RunningRollouts,
    mut policy: Policy,
    time_slice: Option<Duration>,
) -> Result<Advanced> {
    let mesh = policy.mesh;
    // Replicas that meet within each pass must all stop together.
    let time_slice = time_slice.filter(|_| !mesh.layout.is_lockstep());
    let started = Instant::now();
    let mut idle = true;
    while mesh.any_in_lockstep(work.is_unfinished())? {
        let is_busy = mesh.any_in_lockstep(work.decoder().is_busy())?;
        let mut message = None;
        if mesh.is_first() {
            let left = || {
                time_slice
                    .map_or(HEARTBEAT, |time_slice| time_slice.saturating_sub(started.elapsed()))
            };
            let events =
                work.poll_events(if is_busy { Duration::ZERO } else { left().min(HEARTBEAT) })?;
            message = Some(StepBroadcast { events, is_time_up: left().is_zero() });
        }
        let StepBroadcast { events, is_time_up } = StepBroadcast::exchange(mesh, message)?;
        work.apply_events(&events)?;
        if mesh.any_in_lockstep(work.decoder().is_busy())? {
            idle = false;
            let stopped = work.decoder().step(&mut policy)?;
            stopped.into_iter().try_for_each(|response| work.stopped(response))?;
        }
        if is_time_up || time_slice.is_some() && !work.finished().is_empty() {
            break;
        }
    }
    work.decoder().drain(mesh)?.into_iter().try_for_each(|response| work.stopped(response))?;
    Ok(Advanced {
        finished: std::mem::take(work.finished()),
        waiting: !work.decoder().is_busy(),
        idle,
    })
}
