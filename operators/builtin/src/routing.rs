//! Routing replay, and what an update does about the routers of a mixture of experts.

use rollgraph_error::{Error, Result};
use rollgraph_graph::Key;
use rollgraph_model::{Replay, RouterLoad, Scores, TokenSequence, score_replaying};
use rollgraph_runtime::{Context, Sequence, Setup};

const REPLAY: &str = "replay_routing";
pub(crate) const AUX_LOSS_COEF: &str = "router_aux_loss_coef";

pub(crate) fn replay_key() -> Key {
    let help = "In a mixture of experts, send each token that this model sampled to the experts that \
        the sampler chose (routing replay)";
    Key::bool(REPLAY, help).default(true)
}

pub(crate) fn aux_loss_key() -> Key {
    let help = "In a mixture of experts, the weight of the routers' load-balancing loss over each \
        mini-batch; above 0 it takes one more forward pass";
    Key::number(AUX_LOSS_COEF, help).default(0.0).range(0.0, 1e3)
}

/// Refuses an auxiliary loss for a model that has no router.
pub(crate) fn check_aux_loss(setup: &Setup) -> Result<()> {
    let args = setup.args();
    if args.number(AUX_LOSS_COEF)? == 0.0 || setup.architecture()?.routing().is_some() {
        return Ok(());
    }
    let model = args.model("model")?;
    Err(Error::input(format!("`{AUX_LOSS_COEF}` is set, but `{model}` is no mixture of experts"))
        .at(args.place(AUX_LOSS_COEF))
        .hint("leave it at 0"))
}

/// The routing that the node's model recorded when it sampled `sequences`, if the node replays it.
pub(crate) fn replay<'a>(
    context: &Context,
    sequences: impl Iterator<Item = &'a Sequence>,
) -> Result<Replay<'a>> {
    let args = context.args();
    let model = args.model("model")?;
    let is_on = args.bool(REPLAY).unwrap_or(false);
    let sampled = sequences.filter_map(|sequence| sequence.sampled.as_ref());
    let mut own = Vec::from_iter(sampled.filter(|sampled| is_on && sampled.model == model));
    // Where samples share a prefix, the routing of the newest weights counts.
    own.sort_by_key(|sampled| sampled.version);
    let routes = own.into_iter().flat_map(|sampled| &sampled.routes);
    Replay::new(context.weights()?.architecture(), routes.map(|routes| &**routes))
}

/// The scores of `micro_batches`, which hold `groups`, with their routing replayed.
pub(crate) fn score(
    context: &Context,
    groups: &[Vec<Sequence>],
    micro_batches: &[Vec<TokenSequence>],
) -> Result<Scores> {
    let replay = replay(context, groups.iter().flatten())?;
    score_replaying(context.mesh(), context.weights()?, &replay, micro_batches)
}

/// Logs the load on the experts, from each rank's part of it. Every rank of the node calls this.
pub(crate) fn log_load(context: &mut Context, load: RouterLoad) -> Result<()> {
    if let Some(load) = load.total(context.mesh(), context.weights()?.architecture())? {
        context.log("router/max_load", [load.max_load()]);
        context.log("router/idle_experts", [load.idle_share()]);
        context.log("router/replayed", [load.replayed_share()]);
    }
    Ok(())
}
