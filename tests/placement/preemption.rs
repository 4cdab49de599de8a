//! The KV cache's budget, and the defaults that depend on the device.

use rollgraph_shape::{Footprint, Layout, Purpose};

use crate::placement::case::{Case, architecture};
use crate::placement::gpus::on_gpus;

/// Responses of two pages, after prompts of one.
fn long_responses() -> Case {
    let case = Case::new("grpo", "llama").set("prompts_per_step", 4).set("samples_per_prompt", 2);
    case.set("min_new_tokens", 66).set("max_new_tokens", 70)
}

fn with_pages(case: Case, layout: Layout, pages: usize) -> Case {
    let footprint = Footprint::new(&architecture("llama", Purpose::Language), layout);
    case.generating_with(&format!("kv_cache_bytes = {}", footprint.cache_bytes(64 * pages)))
}

#[test]
fn preemption_changes_no_bit_under_any_layout() {
    for (dp, tp, pp, zero) in [(1, 1, 1, 0), (1, 2, 1, 0), (1, 1, 2, 0), (2, 1, 1, 3), (2, 2, 2, 3)]
    {
        let nodes = format!("default = {{ group = 'all', tp = {tp}, pp = {pp}, zero = {zero} }}");
        let short = with_pages(long_responses(), Layout { tp, pp, ..Layout::SINGLE }, 8);
        let [ample, short] =
            [long_responses(), short].map(|case| case.on(dp * tp * pp, &nodes).run(1));
        assert_eq!(ample.metric("memory/preemptions"), [0.0], "{nodes}");
        assert!(short.metric("memory/preemptions")[0] > 0.0, "{nodes}");
        assert!(short.rollouts == ample.rollouts, "{nodes}");
        assert!(short.model == ample.model, "{nodes}");
    }
}

#[test]
fn a_sampler_that_runs_ahead_preempts_across_updates() {
    let case = with_pages(long_responses().set("max_staleness", 1), Layout::SINGLE, 8);
    let run = case.run(3);
    assert!(run.metric("memory/preemptions").iter().sum::<f64>() > 0.0);
    assert_eq!(run.rollouts.len(), 3 * 8);
}

#[test]
fn a_sequence_that_outgrows_the_cache_ends_the_run_with_its_cause() {
    for nodes in ["colocated", "default = { group = 'all', zero = 3 }"] {
        let case = with_pages(long_responses(), Layout::SINGLE, 2).on(2, nodes);
        let error = case.try_run(1).err().unwrap().to_string();
        assert!(error.contains("does not fit in the KV cache"), "{error}");
        assert!(
            error.contains("`max_new_tokens`") && error.contains("`kv_cache_bytes`"),
            "{error}"
        );
    }
}

#[test]
fn batch_sizes_follow_the_device_unless_they_are_set() {
    let sizes = |case: Case| {
        let job = case.job().unwrap();
        let mut nodes = job.plan().nodes.iter().map(|node| &node.checked);
        let args = &nodes.find(|node| node.is_sampler).unwrap().args;
        ["micro_batch_tokens", "max_replies"].map(|key| args.integer(key).unwrap())
    };
    let case = || Case::new("grpo", "llama");
    assert_eq!(sizes(case()), [2048, 128]);
    assert_eq!(sizes(on_gpus(case())), [16_384, 1024]);
    let set = case().set("micro_batch_tokens", 2048).generating_with("max_replies = 128");
    assert_eq!(sizes(on_gpus(set)), [2048, 128]);
}
