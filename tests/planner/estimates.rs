//! The estimates of docs/gpus.md: the dry run's clock on whole steps at their real sizes.

use crate::planner::dry_run::case::{self, Outcome};

/// 64 prompts of 128 tokens, each with 8 responses of 512.
const JOB: &str = "prompts_per_step=64 max_new_tokens=512";
const LARGEST_BLOCK_MAX: f64 = 4.0;

/// Takes one step of the job, in which no kernel may leave one block with much of its work.
fn step(size: &str, gpus: usize) -> Outcome {
    let outcome = case::run(size, gpus, "colocated", JOB, 1).unwrap();
    assert_eq!(outcome.response_tokens, 512.0);
    for (name, times) in outcome.counts.nodes.iter().flat_map(|node| &node.kernels) {
        assert!(times.largest_block <= LARGEST_BLOCK_MAX, "{size}: {name}: {times:?}");
    }
    outcome
}

#[test]
fn a_step_on_one_gpu_takes_ten_seconds_at_most_and_four_with_the_smaller_model() {
    for (size, seconds_max) in [("1.5B", 10.0), ("0.5B", 4.0)] {
        let Outcome { seconds, counts, .. } = step(size, 1);
        assert!(seconds <= seconds_max, "{size}: {seconds} s; `examples/dry_run` says where");
        // The prefill and one pass are eager. The other passes are 8 bursts, and within a burst
        // nothing is launched, allocated, uploaded or waited for between two graphs.
        let passes = [counts.decode_passes, counts.graph_launches, counts.back_to_back_graphs];
        assert_eq!(passes, [512, 510, 510 - 8], "{size}");
    }
}

#[test]
fn a_graph_outlasts_the_tables_of_its_burst_on_a_gpu_that_only_samples() {
    let job = "prompts_per_step=16 max_new_tokens=512";
    assert_eq!(case::run("0.5B", 2, "split", job, 1).unwrap().response_tokens, 512.0);
}

#[test]
fn a_7b_model_on_eight_gpus_overlaps_nearly_all_of_its_collectives() {
    let Outcome { seconds, exposed_seconds, counts, .. } = step("7B", 8);
    assert!(exposed_seconds < 0.15 * seconds, "{exposed_seconds} of {seconds} s");
    let overlapped: f64 = counts.nodes.iter().map(|node| node.second_stream_seconds).sum();
    assert!(exposed_seconds < overlapped / 2.0, "{exposed_seconds} of {overlapped} s");
}
