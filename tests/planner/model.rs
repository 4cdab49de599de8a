//! The cost model against arithmetic done by hand.

use rollgraph_plan::{Hardware, Placement, Planner, Prediction};

use crate::planner::{config, h100s, planner};

/// Of `config(4096, 16, 8)`: attention and the feed-forward block, then embedding and head.
const LAYER_WEIGHTS: f64 = 16.0 * (4.0 + 9.0) * 4096.0 * 4096.0;
const WEIGHTS: f64 = LAYER_WEIGHTS + 2.0 * 2000.0 * 4096.0;

fn predict(planner: &mut Planner, entries: &str) -> Prediction {
    let devices = planner.hardware().devices;
    let entries = if entries.is_empty() { "default = { group = 'all' }" } else { entries };
    let text =
        format!("[groups]\nall = {:?}\n[nodes]\n{entries}", (0..devices).collect::<Vec<_>>());
    planner.predict(&Placement::from_toml(&text, "test", devices).unwrap()).unwrap()
}

fn seconds(prediction: &Prediction, task: &str) -> f64 {
    prediction
        .tasks
        .iter()
        .find(|(name, ..)| name == task)
        .map(|(_, start, end)| end - start)
        .unwrap()
}

#[track_caller]
fn assert_between(value: f64, low: f64, high: f64) {
    assert!((low..=high).contains(&value), "{value} is not in {low}..{high}");
}

#[test]
fn training_costs_its_flops_with_each_prompt_once_and_decoding_its_bytes() {
    let params = "prompts_per_step=8 samples_per_prompt=8 min_new_tokens=300 max_new_tokens=300";
    // There is room for whole micro-batches.
    let prediction =
        predict(&mut planner("grpo", &config(4096, 16, 8), params, h100s(1, 130.0)), "");
    let flops = 6.0 * LAYER_WEIGHTS * 8.0 * (200.0 + 8.0 * 300.0);
    assert_between(seconds(&prediction, "update") / (flops / (989e12 * 0.6)), 1.0, 1.3);
    // Weights once a token, and each response's own keys and values, 150 tokens' worth on average.
    let bytes = 300.0 * (2.0 * LAYER_WEIGHTS + 2.0 * (8.0 * 200.0 + 64.0 * 150.0) * 16.0 * 8192.0);
    assert_between(seconds(&prediction, "generate") / (bytes / (3350e9 * 0.8)), 1.0, 1.2);
    // Actor: 4 + 2 + 4 + 8 bytes a weight. Reference: 2.
    assert_between(prediction.needed_bytes as f64 / (20.0 * WEIGHTS), 1.0, 1.02);
}

#[test]
fn lora_saves_the_gradients_of_the_weights() {
    let params = "prompts_per_step=8 samples_per_prompt=8 min_new_tokens=300 max_new_tokens=300";
    let predicted = |more: &str| {
        let params = format!("{params} {more}");
        predict(&mut planner("grpo", &config(4096, 16, 8), &params, h100s(1, 400.0)), "")
    };
    let full = predicted("");
    let lora = predicted("lora_rank=8");
    // Of the three GEMMs of each weight, LoRA leaves out the one for its gradient.
    assert_between(seconds(&lora, "update") / seconds(&full, "update"), 0.66, 0.76);
    // One copy of the weights, for the actor and the reference.
    assert_between((full.needed_bytes - lora.needed_bytes) as f64 / (18.0 * WEIGHTS), 0.98, 1.0);
}

#[test]
fn a_pipeline_pays_for_its_bubble() {
    let params = "prompts_per_step=8 samples_per_prompt=1 min_new_tokens=800 max_new_tokens=800 micro_batch_tokens=1000";
    let model = config(4096, 16, 8);
    let alone = predict(&mut planner("grpo", &model, params, h100s(1, 80.0)), "");
    let piped = predict(
        &mut planner("grpo", &model, params, h100s(4, 80.0)),
        "default = { group = 'all', pp = 4 }",
    );
    // Eight micro-batches through four stages take 8 + 3 slots of a quarter of the layers.
    assert_between(
        seconds(&piped, "reference") / seconds(&alone, "reference") / (11.0 / 32.0),
        0.98,
        1.05,
    );
}

#[test]
fn a_spread_of_lengths_and_more_kv_heads_each_slow_sampling() {
    let generate = |kv_heads, limits: &str| {
        let params = format!("prompts_per_step=16 samples_per_prompt=8 {limits}");
        seconds(
            &predict(&mut planner("grpo", &config(1024, 8, kv_heads), &params, h100s(1, 80.0)), ""),
            "generate",
        )
    };
    let even = generate(8, "min_new_tokens=256 max_new_tokens=256");
    assert!(generate(8, "max_new_tokens=3000") > 2.0 * even);
    assert!(generate(1, "min_new_tokens=256 max_new_tokens=256") < 0.75 * even);
}

#[test]
fn resharding_and_offloading_cost_their_bytes() {
    let params = "prompts_per_step=128";
    let mut planner = planner("grpo", &config(4096, 16, 8), params, h100s(2, 400.0));
    let gathered = predict(&mut planner, "update = { group = 'all', tp = 2 }");
    assert_between(seconds(&gathered, "reshard actor") / (WEIGHTS / (450e9 * 0.8)), 1.0, 1.5);
    assert_eq!(
        seconds(&predict(&mut planner, "generate = { group = 'all', tp = 2 }"), "reshard actor"),
        0.0
    );

    let kept = predict(&mut planner, "");
    let away = predict(&mut planner, "default = { group = 'all', offload = true }");
    let delay = seconds(&away, "reference") - seconds(&kept, "reference");
    assert_between(delay / (2.0 * WEIGHTS / (64e9 * 0.8)), 0.99, 1.01);
    assert_between((kept.needed_bytes - away.needed_bytes) as f64 / (2.0 * WEIGHTS), 0.98, 1.1);
    // Each of two GPUs parks the reference's weights and the actor's moments.
    assert_between(away.host_bytes as f64 / (2.0 * 10.0 * WEIGHTS), 0.99, 1.01);
}

#[test]
fn a_wrong_cluster_file_is_refused_with_its_place() {
    let (_, good) = rollgraph_plan::CLUSTERS[0];
    for (from, to, expected) in [
        ("memory_gb =", "memory_gib =", "unknown field `memory_gib`"),
        ("memory_gb = 80", "memory_gb = \"80GB\"", "c.toml:6:13"),
        ("memory_gb = 80", "memory_gb = -1", "`memory_gb` is -1"),
        ("bf16_tflops = 312", "bf16_tflops = nan", "`bf16_tflops` is NaN"),
        ("nodes = 1", "nodes\u{a0}= 1", "U+00A0"),
        ("nodes = 1", "nodes = 0", "must be from 1"),
        ("version = 1", "version = 2", "only version 1"),
    ] {
        let error = Hardware::from_toml(&good.replacen(from, to, 1), "c.toml", None).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
