//! How far the trained model is from the rollout policy: staleness, and the gap in log-probs.

use rollgraph_error::Result;
use rollgraph_model::Scores;
use rollgraph_runtime::{Context, Sequence};

use crate::{micro_batches, routing};

/// The gap of a step that has no spot check. The metric is then logged with no value.
const NOT_CHECKED: f64 = f64::NAN;

/// Where the update reuses the activation cache, one sample is recomputed every this many steps.
const SPOT_CHECK_STEPS: u64 = 10;

/// A model, at one version of its weights.
#[derive(Clone, Copy)]
pub(super) struct PolicyVersion<'a> {
    pub(super) model: &'a str,
    pub(super) version: u64,
}

/// The rollout log-probs of `sequence`, if `policy` sampled it.
pub(super) fn rollout_logprobs<'a>(
    sequence: &'a Sequence,
    policy: PolicyVersion,
) -> Option<&'a [f32]> {
    let sampled = sequence
        .sampled
        .as_ref()
        .filter(|s| s.model == policy.model && s.version == policy.version);
    sampled.map(|sampled| &sampled.logprobs[..])
}

/// Logs by how many updates the rollout weights lagged, over the tokens that the node's model
/// sampled.
pub(super) fn log_staleness(context: &mut Context, groups: &[Vec<Sequence>]) -> Result<()> {
    let model = context.args().model("model")?;
    let now = context.version();
    let rollouts = groups.iter().flatten().filter_map(|sequence| sequence.sampled.as_ref());
    let tokens =
        rollouts.filter(|own| own.model == model).flat_map(|s| s.versions.iter().zip(&s.logprobs));
    let sampled = tokens.filter(|(_, logprob)| !logprob.is_nan());
    let lags: Vec<f64> = sampled.map(|(version, _)| now.saturating_sub(*version) as f64).collect();
    if let Some(most) = lags.iter().copied().reduce(f64::max) {
        context.log_max("staleness/max", most);
        context.log("staleness/mean", lags);
    }
    Ok(())
}

/// The largest difference between `scores` and the rollout log-probs, over the sequences that
/// `policy` sampled.
pub(super) fn logprob_gap<'a>(
    sequences: impl Iterator<Item = &'a Sequence>,
    scores: &Scores,
    policy: PolicyVersion,
) -> Option<f64> {
    let mut scored = &scores.logprob[..];
    let mut gap = None::<f32>;
    for sequence in sequences {
        let own = scored.split_off(..sequence.ids.len())?;
        if let Some(sampled) = rollout_logprobs(sequence, policy) {
            gap = own.iter().zip(sampled).map(|(a, b)| (a - b).abs()).chain(gap).reduce(f32::max);
        }
    }
    gap.map(f64::from)
}

/// The [`logprob_gap`] of the first of `sequences` that `policy` sampled, from a forward pass of
/// its own, or [`NOT_CHECKED`]. Every rank of the replica calls this.
pub(super) fn spot_check<'a>(
    context: &Context,
    mut sequences: impl Iterator<Item = &'a Sequence>,
    policy: PolicyVersion,
) -> Result<Option<f64>> {
    let Some(sequence) = sequences.find(|own| rollout_logprobs(own, policy).is_some()) else {
        return Ok(None);
    };
    if context.step() % SPOT_CHECK_STEPS != 1 {
        return Ok(Some(NOT_CHECKED));
    }
    let groups = [vec![sequence.clone()]];
    let batches = [vec![(0, 0..1)]];
    let inputs = micro_batches::for_model(&groups, &batches);
    let scores = routing::score(context, &groups, &inputs)?;
    Ok(logprob_gap([sequence].into_iter(), &scores, policy))
}
