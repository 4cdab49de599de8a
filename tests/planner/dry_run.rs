//! Whole steps at real sizes, on GPUs of 80 GB that compute nothing. Their responses are few and short
//! here; `examples/dry_run` has the long form.

#[path = "../../examples/dry_run/case.rs"]
pub mod case;

use case::Outcome;

const SHORT: &str = "prompts_per_step=16 max_new_tokens=8";

#[track_caller]
fn run(size: &str, gpus: usize, preset: &str, params: &str) -> Outcome {
    let outcome = case::run(size, gpus, preset, &format!("{SHORT} {params}"), 1).unwrap();
    let Outcome { predicted_peak_bytes, peak_bytes, layouts, .. } = &outcome;
    assert!(
        (predicted_peak_bytes / peak_bytes - 1.0).abs() < 0.1,
        "{size} under {layouts}: {peak_bytes} bytes, and {predicted_peak_bytes} predicted"
    );
    outcome
}

#[test]
fn small_models_fit_whole_on_one_gpu_within_budgets_of_launches_and_waits() {
    for (size, layers) in [("0.5B", 24), ("1.5B", 28)] {
        let Outcome { layouts, counts, .. } = run(size, 1, "colocated", "");
        assert_eq!(layouts, "generate dp1; reference dp1; update dp1");
        assert_eq!(counts.decode_passes, 8, "all responses are drawn together");
        let tensors = 12 * layers + 2;
        // Eight passes of the sampler and one of the reference, a backward pass, and the optimizer.
        let launches = layers * (9 * 24 + 90) + 5 * tensors;
        assert!(counts.launches < launches && counts.waits < tensors + 40, "{counts:?}");
        assert!(counts.uploaded_bytes < 8_000_000 && counts.pinned_bytes == 0, "{counts:?}");
    }
}

#[test]
fn a_7b_model_fits_on_one_gpu_with_lora() {
    let Outcome { layouts, response_tokens, peak_bytes, counts, .. } =
        run("7B", 1, "colocated", "lora_rank=16");
    assert!(counts.extent_bytes as f64 - peak_bytes < 3e9, "the heap has gaps: {counts:?}");
    assert_eq!(
        (layouts.as_str(), response_tokens),
        ("generate dp1; reference dp1; update dp1", 8.0)
    );
}

#[test]
fn a_7b_model_fits_in_full_on_eight_gpus_under_both_presets() {
    let colocated = run("7B", 8, "colocated", "").layouts;
    assert_eq!(colocated, "generate dp8; reference dp8; update dp8,zero2");
    let split = run("7B", 8, "split", "").layouts;
    assert_eq!(split, "generate dp4; reference dp4,zero3; update dp4,zero2");
}

#[test]
fn qwen3_30b_a3b_fits_on_eight_gpus_with_lora() {
    let layouts = run("30B-A3B", 8, "colocated", "lora_rank=16 max_new_tokens=3").layouts;
    assert!(layouts.contains("update dp8,ep8"), "{layouts}");
}

#[test]
fn a_model_a_little_too_large_fits_on_one_gpu_by_offloading() {
    let Outcome { layouts, counts, .. } = run("3.6B", 1, "colocated", "");
    assert_eq!(layouts, "generate dp1; reference dp1,offload; update dp1,offload");
    // Two moments for each of 3.63 billion weights.
    assert!((counts.pinned_bytes as f64 / 29.0e9 - 1.0).abs() < 0.01, "{counts:?}");
}

#[test]
fn responses_that_outgrow_the_memory_are_preempted_and_finish() {
    // Qwen1.5 has no grouped-query attention, so a token takes 0.5 MB and few of them fill the cache.
    let params = "lora_rank=16 prompts_per_step=76 max_new_tokens=69";
    let Outcome { preemptions, response_tokens, peak_bytes, .. } =
        run("Qwen1.5-7B", 1, "colocated", params);
    assert!(preemptions > 0.0 && response_tokens == 69.0, "{preemptions} {peak_bytes}");
}

#[test]
fn a_model_that_is_too_large_runs_out_of_memory() {
    let error = case::run("7B", 1, "colocated", SHORT, 1).err().unwrap().to_string();
    assert!(error.contains("out of memory"), "{error}");
}
