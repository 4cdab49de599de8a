use rollgraph_graph::Graph;
use rollgraph_operators::typed::*;

use super::common::{
    RolloutParams, TrainingParams, read_prompts, review_openings, with_sampling_params,
};

/// The graph of `ppo.toml`.
pub fn ppo() -> Graph {
    let graph =
        Builder::new("Proximal policy optimisation: a critic, GAE and an adaptive KL penalty");
    graph.set_default(&params::STEPS, 30);
    let prompts_per_step = graph.param("prompts_per_step", 16, "Prompts in a step");
    let samples = graph.param("samples_per_prompt", 2, "Responses to each prompt (the group size)");
    let lr = graph.param("lr", 3e-5, "Learning rate");
    let critic_lr = graph.param("critic_lr", 3e-5, "Learning rate of the critic");
    let critic_model = graph.param(
        "critic_model",
        "",
        "The model that the critic starts from; empty is the task's",
    );
    let gamma = graph.param("gamma", 1.0, "Discount factor");
    let lambda = graph.param("lambda", 0.95, "GAE's lambda, from one-step (0) to Monte Carlo (1)");
    let ratio_clip = graph.param("clip", 0.2, "The ratio is clipped to 1 ± this");
    let value_clip =
        graph.param("value_clip", 0.2, "Value clipping: how far a value may move in a step");
    let epochs = graph.param("epochs", 2, "PPO epochs: passes over each step's samples");
    let mini_batches =
        graph.param("mini_batches", 2, "Mini-batches (optimizer steps) in each epoch");
    let training = TrainingParams::declare(&graph);
    let on_rollouts = RolloutParams::declare(&graph);
    let micro_batch = &training.micro_batch_tokens;
    let actor = graph.model("actor", Actor);
    let reference = graph.model("reference", Reference);
    let critic = graph.model("critic", Critic).source(critic_model);

    let prompts = read_prompts(&graph, prompts_per_step);
    let rollouts = prompts.generate(&actor).samples(samples).micro_batch_tokens(micro_batch);
    let rollouts = with_sampling_params(&graph, rollouts);
    let reward = rollouts.score();
    let ref_logprob = rollouts.logprob(&reference).micro_batch_tokens(micro_batch);
    let values = rollouts.values(&critic).micro_batch_tokens(micro_batch);

    let log_ratio = || rollouts.old_logprob() - &ref_logprob;
    let kl = graph.map("kl", log_ratio() * exceeds_rounding(log_ratio())).log(true);
    let penalty = adaptive_kl_coef(&graph, sum(&kl));
    let advantage = values.gae(at_end(&reward) - penalty * kl).gamma(gamma).lambda(lambda);

    let policy_loss = pg(&advantage).behavior(rollouts.old_logprob()).clip(ratio_clip);
    let value_loss = regress(advantage.returns()).old(values).clip(value_clip);
    let actor_update = actor.update(&rollouts, policy_loss, lr);
    let critic_update = critic.update(&rollouts, value_loss, critic_lr);
    for update in [actor_update, critic_update] {
        let update = training.apply(on_rollouts.apply(update));
        update.mask(known(&reward)).epochs(&epochs).mini_batches(&mini_batches);
    }

    graph.task(review_openings()).finish()
}

/// The coefficient of the KL penalty, which steers each response's `kl` towards a target.
fn adaptive_kl_coef(graph: &Builder, kl: Expr<PerSample>) -> Numbers<PerStep, op::State> {
    let initial = graph.param("kl_coef", 0.03, "Initial coefficient of the KL penalty");
    let target =
        graph.param("kl_target", 6.0, "Target KL of a whole response, for the adaptive controller");
    let horizon = graph.param(
        "kl_horizon",
        10000,
        "KL controller's horizon, in responses; 0 fixes the coefficient",
    );
    let error = clip(batch_mean(&kl) / target - 1.0, -0.2, 0.2);
    let change = error * batch_count(&kl) / horizon;
    graph.state("kl_control", "kl_penalty", initial, |current| current * (1.0 + change)).log(true)
}
