use rollgraph_graph::{Builder, Expr, Graph, Role};
use rollgraph_operators::dsl::*;

use super::{MICRO_BATCH, OPTIMIZER, READING, review_pairs};

/// The graph of `dpo.toml`.
pub fn dpo() -> Graph {
    let graph = Builder::new("Direct preference optimisation on chosen and rejected replies");
    declare_params(&graph);
    let actor = graph.model("actor", Role::Actor);
    let reference = graph.model("reference", Role::Reference);

    let pairs = graph.pairs("pairs_per_step").params(READING);
    let pairs = pairs.set("max_reply_tokens", "max_new_tokens");
    let ref_logprob = pairs.logprob(&reference).params(MICRO_BATCH);
    let score = Expr::name("beta") * sum(logprob() - ref_logprob);
    actor.update(&pairs, [prefer(score)]).params(OPTIMIZER);

    graph.task(review_pairs()).finish()
}

fn declare_params(graph: &Builder) {
    graph.param("steps", 30, "Steps in the run");
    graph.param("pairs_per_step", 8, "Pairs in a step");
    graph.param("max_prompt_tokens", 1024, "Rows with longer prompts are dropped");
    graph.param("max_new_tokens", 1024, "Longer replies are cut off");
    graph.param("lr", 1e-5, "Learning rate");
    graph.param("beta", 0.1, "Scales the log-ratio to the reference");
    graph.param("warmup_steps", 0, "Steps over which the learning rate rises");
    graph.param("decay_steps", 0, "Later steps over which it falls to 0; 0 is never");
    graph.param("weight_decay", 0.0, "Decoupled weight decay");
    graph.param("max_grad_norm", 1.0, "Longer gradients are scaled down");
    graph.param("lora_rank", 0, "Train adapters of this rank, not the weights; 0 is off");
    graph.param("lora_alpha", 1024, "An adapter is scaled by this over its rank");
    graph.param("optimizer_bits", 32, "Bits in each of AdamW's moments: 32 or 8");
    graph.param("shuffle", true, "Shuffle the rows in each epoch");
    graph.param("micro_batch_tokens", 2048, "Tokens in one pass through a model");
    graph.param("save_every", 50, "Steps between checkpoints; 0 saves none");
}
