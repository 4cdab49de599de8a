//! Runs whole GRPO steps at real sizes on GPUs that compute nothing, and prints what they took.
//!
//! `cargo run --release --example dry_run` runs the cases of docs/planner.md, and fails if one runs out of
//! memory or its peak is mispredicted. `… -- 7B 8 split max_new_tokens=1024` runs one of your own,
//! and `steps=1` halves the wait.

mod case;

use std::process::ExitCode;

use case::Outcome;

/// Two steps, so that the second meets the heap as the first has left it.
const STEPS: u64 = 2;
const ERROR_MAX: f64 = 0.1;
/// The params of every case, unless it overrides them. Each prompt has eight responses.
const USUAL: &str = "prompts_per_step=64 max_new_tokens=512";
const CASES: [&str; 7] = [
    "0.5B 1 colocated",
    "1.5B 1 colocated",
    "7B 1 colocated lora_rank=16",
    "7B 8 colocated",
    "7B 8 split",
    "7B 1 colocated lora_rank=16 prompts_per_step=8 max_new_tokens=4096",
    "30B-A3B 8 colocated lora_rank=16",
];

fn main() -> ExitCode {
    let given = Vec::from_iter(std::env::args().skip(1)).join(" ");
    let cases = if given.is_empty() { CASES.to_vec() } else { vec![given.as_str()] };
    let failures = cases.into_iter().filter(|case| !passes(case)).count();
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn passes(case: &str) -> bool {
    println!("{case}");
    let words = Vec::from_iter(case.split_whitespace());
    let (Some(gpus @ 1..), [size, _, preset, params @ ..]) =
        (words.get(1).and_then(|gpus| gpus.parse().ok()), &words[..])
    else {
        println!("  write a case as SIZE GPUS PLACEMENT [PARAM=VALUE]...");
        return false;
    };
    let steps = params.iter().find_map(|param| param.strip_prefix("steps=")?.parse().ok());
    let params = Vec::from_iter(params.iter().copied().filter(|own| !own.starts_with("steps=")));
    let params = format!("{USUAL} {}", params.join(" "));
    match case::run(size, gpus, preset, &params, steps.unwrap_or(STEPS).max(1)) {
        Ok(outcome) => print(&outcome).abs() <= ERROR_MAX,
        Err(error) => {
            println!("  {error}");
            false
        }
    }
}

/// Prints `outcome`, and returns the relative error of the predicted peak.
fn print(outcome: &Outcome) -> f64 {
    let Outcome { layouts, predicted_peak_bytes, peak_bytes, counts, .. } = outcome;
    let error = predicted_peak_bytes / peak_bytes - 1.0;
    let giga = |count: usize| count as f64 / 1e9;
    println!("  {layouts}");
    println!(
        "  peak {:.1} GB, predicted {:.1} ({:+.1}%); with gaps {:.1}",
        peak_bytes / 1e9,
        predicted_peak_bytes / 1e9,
        100.0 * error,
        giga(counts.extent_bytes)
    );
    println!(
        "  responses of {} tokens, with {} preemptions",
        outcome.response_tokens, outcome.preemptions
    );
    println!(
        "  a step of the fullest GPU: {} launches, {} blocks, {} waits, {} uploads, {} allocations, {:.0} TFLOP",
        counts.launches,
        counts.blocks,
        counts.waits,
        counts.uploads,
        counts.allocations,
        counts.flops / 1e12
    );
    println!(
        "  GB: {:.2} uploaded, {:.2} downloaded, {:.2} pinned, {:.1} through NCCL",
        giga(counts.uploaded_bytes),
        giga(counts.downloaded_bytes),
        giga(counts.pinned_bytes),
        giga(counts.communicated_bytes)
    );
    print_times(outcome);
    error
}

/// Prints the clock's estimates for each node, and for each kernel that takes a hundredth of its node
/// or has a block far above the mean.
fn print_times(outcome: &Outcome) {
    let Outcome { seconds, exposed_seconds, counts, .. } = outcome;
    println!(
        "  estimated: {seconds:.2} s a step, {:.1}% of it in exposed collectives; {} of {} decode passes by graph",
        100.0 * exposed_seconds / seconds,
        counts.graph_launches,
        counts.decode_passes
    );
    for node in counts.nodes.iter().filter(|node| node.seconds > seconds / 1000.0) {
        let mut kernels = Vec::from_iter(&node.kernels);
        kernels.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        let busy: f64 = kernels.iter().map(|(_, times)| times.seconds).sum();
        println!(
            "  {}: {:.3} s; waiting for the host {:.3}, exposed collectives {:.3}, on the second stream {:.3}",
            node.name,
            node.seconds,
            (node.seconds - busy - node.exposed_seconds).max(0.0),
            node.exposed_seconds,
            node.second_stream_seconds
        );
        kernels.retain(|(_, own)| own.seconds > node.seconds / 100.0 || own.largest_block > 2.0);
        for (name, times) in kernels {
            println!(
                "    {name:<26}{:6.3} s{:8} launches{:9.1} GB{:8.1} TFLOP  largest block {:.1} of the mean",
                times.seconds,
                times.launches,
                times.bytes / 1e9,
                times.flops / 1e12,
                times.largest_block
            );
        }
    }
}
