use rollgraph_graph::{Builder, Graph, Role};
use rollgraph_operators::dsl::*;

use super::{MICRO_BATCH, OPTIMIZER, READING, SAMPLING, review_openings};

/// The graph of `grpo.toml`.
pub fn grpo() -> Graph {
    let graph = Builder::new("Group-relative policy optimisation: no critic, KL in the loss");
    declare_params(&graph);
    let actor = graph.model("actor", Role::Actor);
    let reference = graph.model("reference", Role::Reference);

    let prompts = graph.prompts("prompts_per_step").params(READING);
    let replies = prompts.generate(&actor).samples("samples_per_prompt").params(SAMPLING);
    let reward = replies.score();
    let ref_logprob = replies.logprob(&reference).params(MICRO_BATCH);
    let policy = pg(reward.advantage()).set("behavior", replies.old_logprob()).set("clip", 0.2);
    let loss = [policy, kl(ref_logprob).weight("kl_coef")];
    actor.update(&replies, loss).set("mask", known(reward)).params(OPTIMIZER);

    graph.task(review_openings()).finish()
}

fn declare_params(graph: &Builder) {
    graph.param("steps", 24, "Steps in the run");
    graph.param("prompts_per_step", 4, "Prompts in a step");
    graph.param("samples_per_prompt", 8, "Replies to each prompt");
    graph.param("max_prompt_tokens", 1024, "Rows with longer prompts are dropped");
    graph.param("max_new_tokens", 16, "Replies are cut off here");
    graph.param("min_new_tokens", 0, "No reply ends sooner");
    graph.param("temperature", 1.0, "Divides the logits");
    graph.param("top_p", 1.0, "Draw among the likeliest tokens of this mass");
    graph.param("lr", 5e-5, "Learning rate");
    graph.param("kl_coef", 0.04, "Weight of the KL to the reference; 0 needs no reference");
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
