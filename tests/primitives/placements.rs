//! Every primitive gives the same run under sharded layouts, and the planner takes every graph.

use rollgraph::{Job, Settings};
use rollgraph_plan::{Assumptions, CLUSTERS, Hardware, Planner};

use crate::primitives::case::{Case, fixture, values};

/// Rounds, forks, a buffer, empty groups, a second trainer, a blend and a swap.
const EVERYTHING: &str = "[models]
    twin = { role = 'actor' }
    [nodes]
    more = { op = 'repeat', nodes = 'generate, score', until = 'group_max(reward) > 2', max_rounds = 2 }
    buffer = { op = 'buffer', sequences = 'response', prompts = 'prompt' }
    best = { op = 'select', sequences = 'response', by = 'reward', samples = 1, groups = 1 }
    branch = { op = 'branch', sequences = 'kept', at = '-old_logprob', cuts = 2 }
    fork = { op = 'generate', model = 'twin', prefixes = 'prefix', max_new_tokens = 6, out = { response = 'fork', old_logprob = 'fork_logprob' } }
    merge = { op = 'merge', first = 'fork', second = 'replay' }
    update = {}
    imitate = { op = 'update', model = 'actor', sequences = 'merged', loss = [{ term = 'nll' }], lr = 'lr' }
    update_twin = { op = 'update', model = 'twin', sequences = 'fork', loss = [{ term = 'nll' }], lr = 'lr' }
    follow = { op = 'blend', model = 'reference', from = 'actor', share = '0.5 / step' }
    swap = { op = 'swap', model = 'actor', with = 'twin' }
    even = { op = 'phase', nodes = 'imitate, swap', first = 2, period = 2 }";

#[test]
fn sharded_layouts_agree_with_one_device() {
    let case = || {
        let mut case = Case::new("grpo", EVERYTHING).set("prompts_per_step=3");
        case.model = fixture("llama");
        let rows = (0..3).map(|row| serde_json::json!({"prompt": format!("Film {row}")}));
        case.data(rows).rewards(|at| (at.row + at.sample) as f64)
    };
    let (one, []) = case().run(3);
    for nodes in [
        "default = { group = 'all', dp = 4, zero = 3 }",
        "default = { group = 'all', dp = 2, tp = 2 }\nupdate = { group = 'all', dp = 2, pp = 2, zero = 1, offload = true }",
        "default = { group = 'low', pp = 2 }\nupdate = { group = 'high', tp = 2 }\nfollow = { group = 'all', dp = 4, zero = 3 }",
    ] {
        let placement =
            format!("[groups]\nall = [0, 1, 2, 3]\nlow = [0, 1]\nhigh = [3, 2]\n[nodes]\n{nodes}");
        case().on(4, &placement).run::<0>(3).0.assert_agrees_with(&one, nodes);
    }
}

#[test]
fn with_equal_rewards_no_layout_trains_on_rounding() {
    let mixed = "[groups]\nall = [0, 1]\n[nodes]\ndefault = { group = 'all', tp = 2 }\n\
        reference = { group = 'all', dp = 2, tp = 1 }";
    for graph in ["grpo", "ppo", "rloo", "reinforce_pp", "p3o"] {
        let case = Case::new(graph, "").rewards(|_| 0.0).on(2, mixed);
        let (run, [gaps]) = case.watch("response", "old_logprob - ref_logprob").run(2);
        assert!(values(&gaps).iter().any(|gap| *gap != 0.0), "{graph} has no rounding to ignore");
        assert_eq!(run.metric("grad_norm"), [0.0; 2], "{graph}");
    }
}

fn planner(job: &Job) -> Planner {
    let (name, text) = CLUSTERS[0];
    let cluster = Hardware::from_toml(text, name, None).unwrap();
    let two = Hardware { devices: 2, devices_per_node: 2, ..cluster };
    job.planner(Some(two), Assumptions::default()).unwrap()
}

#[test]
fn the_planner_finds_work_for_every_model_call() {
    let graphs = "dapo ghpo treerl replay_po rlpr mpo cory reflect_retry_reward sec dpa online_dpo \
        dph_rl learn_align";
    for name in graphs.split(' ') {
        let mut graph = rollgraph_graphs::graph(name).unwrap();
        let task = graph.task_mut();
        (task.model, task.reward) = (Some(fixture("llama")), Some("regex:a".into()));
        let job = Job::new(graph, &rollgraph::registry(), Settings::default()).unwrap();
        let predicted = planner(&job).predict(&job.placement_named("split", 2).unwrap()).unwrap();
        let nodes = job.plan().nodes.iter().map(|node| &node.checked);
        for node in nodes.filter(|node| node.model.is_some() && node.trains == node.optimizes) {
            let (_, start, end) = predicted.tasks.iter().find(|task| task.0 == node.name).unwrap();
            assert!(end > start, "{name}: {}", node.name);
        }
    }
}

#[test]
fn a_search_keeps_weights_that_lie_together_in_one_place() {
    let more = "[models]\ntwin = { role = 'actor' }\n[nodes]\nswap = { op = 'swap', model = 'actor', with = 'twin' }";
    let case = Case::new("grpo", more).set("kl_coef=0");
    let found = planner(&case.job().unwrap()).search(0).unwrap();
    let (one, []) = Case::new("grpo", more).set("kl_coef=0").run(2);
    case.on(2, &found.placement.to_toml()).run::<0>(2).0.assert_agrees_with(&one, "the search's");
}
