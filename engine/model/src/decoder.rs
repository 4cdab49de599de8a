//! Continuous batching, a pass at a time: waiting prompts join the batch as replies are taken.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rollgraph_device::{Draw, Span, mix};
use rollgraph_error::{Error, Result};
use rollgraph_shape::Architecture;

use crate::batch::{Batch, Path};
use crate::cache::{KvCache, first_tokens};
use crate::stage::Stage;
use crate::{Mesh, Reply, Request, Sampling, Weights};

/// The replies in flight on one replica, with their keys and values.
///
/// Replies are numbered from 0 as they are added. One that stops keeps its cache until the caller
/// takes it or resumes it. Every rank of the replica makes the same calls and gets the same answers.
pub struct Decoder {
    sampling: Sampling<'static>,
    end_ids: Vec<u32>,
    ends_turn: Option<Box<EndsTurn>>,
    positions: usize,
    cache: KvCache,
    flights: BTreeMap<usize, Flight>,
    /// As many independent lanes as stages keep the whole pipeline busy.
    lanes: Vec<Lane>,
    next_lane: usize,
    requests_added: usize,
    replies_added: usize,
}

type EndsTurn = dyn Fn(&[u32]) -> bool + Send;

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Waiting>,
    resumed: VecDeque<usize>,
    active: Vec<usize>,
    /// Replies that hold pages, the stopped ones included.
    held: usize,
    /// The version of a pass that is still in the pipeline, and on the last stage what it drew.
    launched: Option<(u64, Vec<(u32, f32)>)>,
}

struct Waiting {
    prompt: Vec<u32>,
    keys: Vec<u64>,
    first_reply: usize,
    begun: usize,
}

/// A prompt in the cache.
struct Prompt {
    ids: Vec<u32>,
    spans: Vec<Span>,
    /// Of the weights that computed it.
    version: u64,
}

struct Flight {
    reply: Reply,
    key: u64,
    lane: usize,
    /// Its prompt's replies share it.
    prompt: Arc<Prompt>,
    /// The pages of the reply's own tokens.
    spans: Vec<Span>,
    /// The reply's tokens that are in those pages.
    cached: usize,
    /// The last token in the cache.
    path: Path,
    /// Where the tokens now being drawn began, and where they are cut off.
    turn: Range<usize>,
    /// The last tokens of the prompt that count towards the reply's limits.
    begun: usize,
}

impl Decoder {
    /// A decoder with nothing in flight.
    pub fn new(mesh: &Mesh, architecture: &Architecture, sampling: Sampling) -> Self {
        Self {
            sampling: Sampling { end_ids: &[], ..sampling },
            end_ids: sampling.end_ids.to_vec(),
            ends_turn: None,
            positions: architecture.positions,
            cache: KvCache::lasting(mesh, architecture),
            flights: BTreeMap::new(),
            lanes: (0..mesh.layout.pp).map(|_| Lane::default()).collect(),
            next_lane: 0,
            requests_added: 0,
            replies_added: 0,
        }
    }

    /// Also finishes a reply once `test` holds of the tokens drawn since it began or was resumed.
    #[must_use]
    pub fn ending_when(self, test: impl Fn(&[u32]) -> bool + Send + 'static) -> Self {
        Self { ends_turn: Some(Box::new(test)), ..self }
    }

    /// Queues `request` behind the earlier ones, and returns the numbers of its replies.
    pub fn add(&mut self, request: &Request) -> Range<usize> {
        self.add_begun(request, 0)
    }

    /// As [`add`](Self::add), where the prompt ends in `begun` tokens of the replies, fewer than their limit.
    pub fn add_begun(&mut self, request: &Request, begun: usize) -> Range<usize> {
        let (lane, first_reply) = (self.requests_added % self.lanes.len(), self.replies_added);
        if !request.keys.is_empty() {
            let (prompt, keys) = (request.prompt.to_vec(), request.keys.clone());
            self.lanes[lane].waiting.push_back(Waiting { prompt, keys, first_reply, begun });
        }
        self.requests_added += 1;
        self.replies_added += request.keys.len();
        first_reply..self.replies_added
    }

    /// A stopped reply, so far.
    pub fn reply(&self, number: usize) -> &Reply {
        &self.flights[&number].reply
    }

    /// Appends `given` to a stopped reply, and has it draw up to `max_new_tokens` more. The model
    /// must have a position left for the first of them.
    pub fn resume(&mut self, number: usize, given: &[u32], max_new_tokens: usize) {
        let flight = self.flights.get_mut(&number).expect("a stopped reply is in flight");
        let Reply { ids, logprobs, versions, .. } = &mut flight.reply;
        ids.extend(given);
        logprobs.resize(ids.len(), f32::NAN);
        versions.resize(ids.len(), versions[versions.len() - 1]);
        let room = self.positions - flight.prompt.ids.len();
        flight.turn = ids.len()..room.min(ids.len() + max_new_tokens);
        self.lanes[flight.lane].resumed.push_back(number);
    }

    /// Hands over a stopped reply, and frees its pages.
    pub fn take(&mut self, number: usize) -> Reply {
        let flight = self.flights.remove(&number).expect("a stopped reply is in flight");
        self.lanes[flight.lane].held -= 1;
        self.cache.release(&flight.spans);
        if Arc::strong_count(&flight.prompt) == 1 {
            self.cache.release(&flight.prompt.spans);
        }
        flight.reply
    }

    /// Whether further passes would draw anything, with no other call in between.
    pub fn is_busy(&self) -> bool {
        let can_draw = |lane: &Lane| !lane.active.is_empty() || !lane.resumed.is_empty();
        (0..self.lanes.len()).any(|lane| can_draw(&self.lanes[lane]) || self.has_room(lane))
    }

    /// Starts one pass under `weights`, which are at `version`, and returns the replies that have
    /// stopped. Under ZeRO 3 every replica calls this as often as the others.
    pub fn pass(&mut self, mesh: &Mesh, weights: &Weights, version: u64) -> Result<Vec<usize>> {
        let (stage, lane) = (Stage { mesh, weights }, self.next_lane);
        let batch = self.next_batch(lane, version);
        if mesh.any_in_lockstep(!batch.ids.is_empty())? {
            let mut drawn = Vec::new();
            // Rows that attend to keys of older weights are not what an update would compute.
            let is_fresh = self.flights.values().all(|flight| flight.prompt.version == version);
            if let Some(logits) = stage.decode((&batch, &mut self.cache), is_fresh)? {
                drawn = mesh.device.sample(logits, &self.draws(lane))?;
            }
            if !drawn.is_empty() {
                let words: Vec<f32> = drawn
                    .iter()
                    .flat_map(|(id, logprob)| [f32::from_bits(*id), *logprob])
                    .collect();
                (0..mesh.layout.pp - 1).try_for_each(|to| mesh.pp.send(to, &words))?;
            }
            self.lanes[lane].launched = (!batch.ids.is_empty()).then_some((version, drawn));
        }
        self.next_lane = (lane + 1) % self.lanes.len();
        self.record(mesh, self.next_lane)
    }

    /// Waits for the passes that are still in the pipeline, so that no message is in flight, and
    /// returns the replies that stopped in them.
    pub fn settle(&mut self, mesh: &Mesh) -> Result<Vec<usize>> {
        let (mut stopped, lanes) = (Vec::new(), self.lanes.len());
        for later in 0..lanes {
            stopped.extend(self.record(mesh, (self.next_lane + later) % lanes)?);
        }
        Ok(stopped)
    }

    /// Whether a prompt waits in `lane` and the cache may take its replies.
    fn has_room(&self, lane: usize) -> bool {
        let Lane { waiting, held, .. } = &self.lanes[lane];
        waiting.front().is_some_and(|next| {
            *held == 0 || (held + next.keys.len()) * self.lanes.len() <= self.sampling.max_replies
        })
    }

    /// The next pass of `lane`, with one output for each reply that is then active.
    fn next_batch(&mut self, lane: usize, version: u64) -> Batch {
        let (mut batch, budget) = (Batch::default(), self.sampling.max_batch_tokens);
        for at in 0..self.lanes[lane].active.len() {
            self.feed(self.lanes[lane].active[at], &mut batch);
        }
        // Tokens join even beyond the budget where the batch is no more than decoding.
        let fits = |batch: &Batch, tokens: usize| {
            batch.ids.len() + tokens <= budget || batch.ids.len() <= batch.outputs.len()
        };
        while let Some(&number) = self.lanes[lane].resumed.front() {
            let flight = &self.flights[&number];
            if !fits(&batch, flight.reply.ids.len() - flight.cached) {
                return batch;
            }
            self.lanes[lane].resumed.pop_front();
            self.lanes[lane].active.push(number);
            self.feed(number, &mut batch);
        }
        while self.has_room(lane)
            && let Some(Waiting { prompt, keys, first_reply, begun }) =
                self.lanes[lane].waiting.pop_front_if(|next| fits(&batch, next.prompt.len()))
        {
            let room = self.positions.saturating_sub(prompt.len());
            let prompt = Arc::new(self.admit(prompt, version, &mut batch));
            let last_row = batch.ids.len() - 1;
            for (number, key) in (first_reply..).zip(keys) {
                let flight = Flight {
                    reply: Reply::default(),
                    key,
                    lane,
                    prompt: Arc::clone(&prompt),
                    spans: Vec::new(),
                    cached: 0,
                    path: batch.paths[last_row],
                    turn: 0..room.min(self.sampling.max_new_tokens - begun),
                    begun,
                };
                self.flights.insert(number, flight);
                self.lanes[lane].active.push(number);
                self.lanes[lane].held += 1;
                batch.outputs.push(last_row);
            }
        }
        batch
    }

    /// Puts a prompt into `batch`, less the beginning that it has in common with one in the cache.
    fn admit(&mut self, ids: Vec<u32>, version: u64, batch: &mut Batch) -> Prompt {
        // In a fixed order, since every rank must choose the same pages.
        let cached = self.flights.values().map(|flight| &flight.prompt);
        // The last token needs a row for its logits.
        let common = |other: &Prompt| {
            ids[..ids.len() - 1].iter().zip(&other.ids).take_while(|(a, b)| a == b).count()
        };
        let (shared, mut spans) = (cached.filter(|other| other.version == version))
            .map(|other| (common(other), other))
            .max_by_key(|(common, _)| *common)
            .map_or((0, Vec::new()), |(common, other)| {
                (common, first_tokens(&other.spans, common))
            });
        self.cache.hold(&spans);
        spans.extend(self.cache.pages_for(ids.len() - shared));
        batch.push(Path::of(&ids[..shared]), &ids[shared..], spans.clone());
        Prompt { ids, spans, version }
    }

    /// Puts the tokens of a reply that the cache lacks into `batch`.
    fn feed(&mut self, number: usize, batch: &mut Batch) {
        let flight = self.flights.get_mut(&number).expect("an active reply is in flight");
        let fresh = &flight.reply.ids[flight.cached..];
        self.cache.extend(&mut flight.spans, fresh.len());
        let rows =
            batch.push(flight.path, fresh, [&flight.prompt.spans[..], &flight.spans].concat());
        batch.outputs.push(rows.end - 1);
        (flight.cached, flight.path) = (flight.reply.ids.len(), batch.paths[rows.end - 1]);
    }

    fn draws(&self, lane: usize) -> Vec<Draw<'_>> {
        let Sampling { temperature, greedy, top_p, min_new_tokens, .. } = self.sampling;
        let draw = |number: &usize| {
            let Flight { reply, key, turn, begun, .. } = &self.flights[number];
            let len = reply.ids.len();
            let banned =
                if begun + len - turn.start < min_new_tokens { &self.end_ids[..] } else { &[] };
            Draw { key: mix(*key, len as u64), temperature, greedy, top_p, banned }
        };
        self.lanes[lane].active.iter().map(draw).collect()
    }

    /// Appends what the last pass of `lane` drew, and returns the replies that stop with it. The
    /// last stage knows sooner, but waits for the same call, so that all ranks agree at all times.
    fn record(&mut self, mesh: &Mesh, lane: usize) -> Result<Vec<usize>> {
        let (lane, mut stopped) = (&mut self.lanes[lane], Vec::new());
        let Some((version, mut drawn)) = lane.launched.take() else { return Ok(stopped) };
        if !mesh.is_last_stage() {
            let words = mesh.pp.receive(mesh.layout.pp - 1, 2 * lane.active.len())?;
            drawn.extend(words.as_chunks().0.iter().map(|[id, logprob]| (id.to_bits(), *logprob)));
        }
        for (number, (id, logprob)) in std::mem::take(&mut lane.active).into_iter().zip(drawn) {
            if !logprob.is_finite() {
                return Err(Error::run("the model's logits are not finite").hint(
                    "if it sampled well before, training has diverged: lower the learning rate",
                ));
            }
            let Flight { reply, turn, .. } =
                self.flights.get_mut(&number).expect("an active reply is in flight");
            reply.ids.push(id);
            reply.logprobs.push(logprob);
            reply.versions.push(version);
            let own = &reply.ids[turn.start..];
            let may_end = |ends: &&EndsTurn| own.len() > self.sampling.min_new_tokens && ends(own);
            reply.finished =
                self.end_ids.contains(&id) || self.ends_turn.as_deref().filter(may_end).is_some();
            let stops = reply.finished || reply.ids.len() >= turn.end;
            if stops { stopped.push(number) } else { lane.active.push(number) }
        }
        Ok(stopped)
    }
}
