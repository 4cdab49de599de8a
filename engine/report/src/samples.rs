//! As many of `rollouts.jsonl` as a page can hold, with their tokens as text.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use rollgraph_error::{Error, Result};
use rollgraph_pretrained::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::is_shown;
use crate::lines::{open, seek_step};

/// Of one step: the bytes that are read, and the tokens that are then shown.
const STEP_BYTES_MAX: u64 = 4 << 20;
const STEP_TOKENS_MAX: usize = 8192;
/// A longer prompt or reply loses its middle.
const PROMPT_TOKENS_MAX: usize = 768;
const REPLY_TOKENS_MAX: usize = 2048;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rollout {
    step: u64,
    row: u64,
    sample: u64,
    prompt_ids: Vec<u32>,
    response_ids: Vec<u32>,
    logprobs: Option<Vec<Option<f64>>>,
    loss_mask: Vec<u8>,
    reward: Value,
    advantage: Value,
    finished: Option<bool>,
    response: String,
    turns: Vec<Turn>,
}

/// A stretch of an episode's tokens.
#[derive(Clone, Deserialize, Serialize)]
struct Turn {
    role: String,
    start: usize,
    end: usize,
    reward: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct Step {
    /// The step's replies, unless they were too many to read.
    replies: Option<usize>,
    groups: Vec<Group>,
}

#[derive(Serialize)]
struct Group {
    row: u64,
    prompt: Option<String>,
    samples: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    sample: u64,
    reward: Option<f64>,
    finished: Option<bool>,
    length: usize,
    /// The mean, if each token has its own.
    advantage: Option<f64>,
    /// With no tokenizer, the whole reply as one. This and the next three lack the middle tokens of
    /// a reply whose `length` is greater.
    tokens: Vec<String>,
    advantages: Vec<f32>,
    logprobs: Vec<f32>,
    /// Empty if every token is trained on.
    mask: Vec<u8>,
    turns: Vec<Turn>,
}

/// Brings `shown` up to date for a run that has taken `steps`.
pub(crate) fn refresh(
    shown: &mut BTreeMap<u64, Step>,
    folder: &Path,
    steps: &[u64],
    tokenizer: Option<&Tokenizer>,
) -> Result<()> {
    let (path, last) = (folder.join("rollouts.jsonl"), steps.last().copied().unwrap_or(0));
    let unreadable = |error| Error::reading(&path, error);
    let Some(mut file) = open(&path).map_err(unreadable)? else { return Ok(()) };
    shown.retain(|step, _| is_shown(*step, last));
    for step in steps.iter().filter(|step| is_shown(**step, last)) {
        if !shown.contains_key(step) {
            let (rollouts, is_whole) = read_step(&mut file, *step).map_err(unreadable)?;
            let replies = is_whole.then_some(rollouts.len());
            shown.insert(*step, Step { replies, groups: choose(&rollouts, tokenizer) });
        }
    }
    Ok(())
}

/// The step's first rollouts, and whether they are all of them.
fn read_step(file: &mut BufReader<File>, step: u64) -> io::Result<(Vec<Rollout>, bool)> {
    seek_step(file, step)?;
    let (mut rollouts, mut start) = (Vec::new(), file.take(STEP_BYTES_MAX));
    for line in start.by_ref().split(b'\n') {
        match serde_json::from_slice::<Rollout>(&line?) {
            Ok(rollout) if rollout.step == step => rollouts.push(rollout),
            Ok(_) => return Ok((rollouts, true)),
            Err(_) => {}
        }
    }
    Ok((rollouts, start.limit() > 0))
}

/// Whole groups while they fit, those with the best and the worst reply first.
fn choose(rollouts: &[Rollout], tokenizer: Option<&Tokenizer>) -> Vec<Group> {
    let scored = || rollouts.iter().filter_map(Rollout::reward);
    let extremes = [scored().reduce(f64::max), scored().reduce(f64::min)];
    let mut groups: Vec<&[Rollout]> =
        rollouts.chunk_by(|a, b| a.row == b.row && a.sample < b.sample).collect();
    for (place, extreme) in extremes.into_iter().enumerate().take(groups.len()) {
        let has = |group: &&[Rollout]| group.iter().any(|rollout| rollout.reward() == extreme);
        if let Some(found) = groups[place..].iter().position(has) {
            groups[place..=place + found].rotate_right(1);
        }
    }
    let (mut chosen, mut room) = (Vec::new(), STEP_TOKENS_MAX);
    for group in groups {
        let lengths = || group.iter().map(|one| one.response_ids.len().clamp(8, REPLY_TOKENS_MAX));
        let tokens = group[0].prompt_ids.len().min(PROMPT_TOKENS_MAX) + lengths().sum::<usize>();
        if tokens > room && !chosen.is_empty() {
            break;
        }
        let fitting = if tokens > room { room / lengths().max().unwrap_or(1) } else { group.len() };
        room = room.saturating_sub(tokens);
        let prompt = tokenizer.map(|tokenizer| {
            let mut pieces = tokenizer.pieces(&ends(&group[0].prompt_ids, PROMPT_TOKENS_MAX), true);
            if pieces.len() < group[0].prompt_ids.len() {
                pieces.insert(pieces.len() / 2, " […] ".into());
            }
            pieces.concat()
        });
        let samples = spread(group, fitting).map(|rollout| rollout.shown(tokenizer)).collect();
        chosen.push(Group { row: group[0].row, prompt, samples });
    }
    chosen
}

/// `count` of the group, evenly from its best reply to its worst.
fn spread(group: &[Rollout], count: usize) -> impl Iterator<Item = &Rollout> {
    let key = |rollout: &Rollout| rollout.reward().unwrap_or(f64::NEG_INFINITY);
    let mut ranked: Vec<&Rollout> = group.iter().collect();
    ranked.sort_by(|a, b| key(b).total_cmp(&key(a)));
    let count = count.min(group.len());
    (0..count).map(move |at| ranked[at * (ranked.len() - 1) / (count - 1).max(1)])
}

/// The first and the last of `items`, `most` in all.
fn ends<T: Clone>(items: &[T], most: usize) -> Vec<T> {
    match items.len() > most {
        true => [&items[..most / 2], &items[items.len() - most / 2..]].concat(),
        false => items.to_vec(),
    }
}

/// A number, or a list of one for each token.
fn numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Array(items) => items.iter().map(|x| x.as_f64().unwrap_or(f64::NAN)).collect(),
        other => other.as_f64().into_iter().collect(),
    }
}

impl Rollout {
    fn reward(&self) -> Option<f64> {
        numbers(&self.reward).into_iter().reduce(|a, b| a + b).filter(|sum| sum.is_finite())
    }

    fn shown(&self, tokenizer: Option<&Tokenizer>) -> Sample {
        let advantages = numbers(&self.advantage);
        let mut sample = Sample {
            sample: self.sample,
            reward: self.reward(),
            finished: self.finished,
            length: self.response_ids.len(),
            advantage: (!advantages.is_empty())
                .then(|| advantages.iter().sum::<f64>() / advantages.len() as f64),
            tokens: Vec::new(),
            advantages: Vec::new(),
            logprobs: Vec::new(),
            mask: Vec::new(),
            turns: Vec::new(),
        };
        let Some(tokenizer) = tokenizer else {
            sample.tokens = vec![self.response.chars().take(4 * REPLY_TOKENS_MAX).collect()];
            return sample;
        };
        let short = |values: &[f64]| {
            let round = |x: f64| ((x * 1e3).round() / 1e3) as f32;
            ends(values, REPLY_TOKENS_MAX).into_iter().map(round).collect()
        };
        sample.tokens = tokenizer.pieces(&ends(&self.response_ids, REPLY_TOKENS_MAX), true);
        let logprobs = self.logprobs.iter().flatten().map(|p| p.unwrap_or(f64::NAN));
        sample.logprobs = short(&logprobs.collect::<Vec<_>>());
        if self.advantage.is_array() {
            sample.advantages = short(&advantages);
        }
        sample.turns.clone_from(&self.turns);
        if self.loss_mask.contains(&0) {
            sample.mask = ends(&self.loss_mask, REPLY_TOKENS_MAX);
        }
        sample
    }
}
