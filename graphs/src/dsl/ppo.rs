use rollgraph_graph::{Builder, Expr, Graph, Role};
use rollgraph_operators::dsl::*;

use super::{MICRO_BATCH, OPTIMIZER, READING, SAMPLING, review_openings};

/// The graph of `ppo.toml`.
pub fn ppo() -> Graph {
    let graph =
        Builder::new("Proximal policy optimisation: a critic, GAE and an adaptive KL penalty");
    declare_params(&graph);
    let actor = graph.model("actor", Role::Actor);
    let reference = graph.model("reference", Role::Reference);
    let critic = graph.model("critic", Role::Critic);

    let prompts = graph.prompts("prompts_per_step").params(READING);
    let replies = prompts.generate(&actor).samples("samples_per_prompt").params(SAMPLING);
    let reward = replies.score();
    let ref_logprob = replies.logprob(&reference).params(MICRO_BATCH);
    let values = replies.values(&critic).params(MICRO_BATCH);

    let kl = graph.map("kl", replies.old_logprob() - ref_logprob).set("log", true);
    let error = clip(batch_mean(sum(&kl)) / Expr::name("kl_target") - 1.0, -0.2, 0.2);
    let change = error * batch_count(sum(&kl)) / Expr::name("kl_horizon");
    let steer = |current: Expr| current * (1.0 + change);
    let penalty = graph.state("kl_control", "kl_penalty", "kl_coef", steer).set("log", true);
    let (advantage, returns) = values.gae(at_end(&reward) - penalty * kl);

    let policy = pg(advantage.params(&["gamma", "lambda"]));
    let policy = policy.set("behavior", replies.old_logprob()).set("clip", "clip");
    let value = regress(returns).clipped(values, "value_clip");
    for (model, term, lr) in [(actor, policy, "lr"), (critic, value, "critic_lr")] {
        let update = model.update(&replies, [term]).set("mask", known(&reward));
        update.params(OPTIMIZER).params(&["epochs", "mini_batches"]).set("lr", lr);
    }

    graph.task(review_openings()).finish()
}

fn declare_params(graph: &Builder) {
    graph.param("steps", 30, "Steps in the run");
    graph.param("prompts_per_step", 16, "Prompts in a step");
    graph.param("samples_per_prompt", 2, "Replies to each prompt");
    graph.param("max_prompt_tokens", 1024, "Rows with longer prompts are dropped");
    graph.param("max_new_tokens", 16, "Replies are cut off here");
    graph.param("min_new_tokens", 0, "No reply ends sooner");
    graph.param("temperature", 1.0, "Divides the logits");
    graph.param("top_p", 1.0, "Draw among the likeliest tokens of this mass");
    graph.param("lr", 3e-5, "Learning rate");
    graph.param("kl_coef", 0.03, "First coefficient of the KL penalty");
    graph.param("kl_target", 6.0, "KL of a whole reply that the coefficient steers to");
    graph.param("kl_horizon", 10000, "Replies over which it steers");
    graph.param("critic_lr", 3e-5, "Learning rate of the critic");
    graph.param("gamma", 1.0, "Discount");
    graph.param("lambda", 0.95, "From one-step (0) to Monte Carlo (1) advantages");
    graph.param("clip", 0.2, "The ratio is clipped to 1 ± this");
    graph.param("value_clip", 0.2, "How far a value may move in a step");
    graph.param("epochs", 2, "Passes over each step's samples");
    graph.param("mini_batches", 2, "Updates in each pass");
    graph.param("warmup_steps", 0, "Steps over which the learning rate rises");
    graph.param("decay_steps", 0, "Later steps over which it falls to 0; 0 is never");
    graph.param("weight_decay", 0.0, "Decoupled weight decay");
    graph.param("max_grad_norm", 1.0, "Longer gradients are scaled down");
    graph.param("lora_rank", 0, "Train adapters of this rank, not the weights; 0 is off");
    graph.param("lora_alpha", 1024, "An adapter is scaled by this over its rank");
    graph.param("optimizer_bits", 32, "Bits in each of AdamW's moments: 32 or 8");
    graph.param("shuffle", true, "Shuffle the rows in each epoch");
    graph.param("micro_batch_tokens", 2048, "Tokens in one pass through a model");
    graph.param("max_staleness", 0, "Updates that sampling may run ahead of");
    graph.param("stream", false, "Pass on each prompt's replies as they finish");
    graph.param("save_every", 50, "Steps between checkpoints; 0 saves none");
}
