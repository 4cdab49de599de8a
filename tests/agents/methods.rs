//! Each method's rule, on episodes whose rewards are written out here.

use rollgraph::environment::Outcome;
use serde_json::Value;

use crate::agents::run::*;

/// Four episodes. Each turn is its reward, and the observation that follows; "won" and "lost" end
/// the episode, and "?" marks a turn that is not valid. All start from the same observation.
const EPISODES: [&[(f64, &str)]; 4] = [
    &[(0.0, "hall"), (1.0, "won")],
    &[(0.5, "hall"), (0.0, "cellar"), (0.0, "lost")],
    &[(0.0, "?"), (0.0, "hall"), (2.5, "won")],
    &[(0.0, "lost")],
];

fn played(graph: &str) -> Case {
    Case::new(graph, |task, turn, _| {
        let (reward, seen) = EPISODES[task.sample][turn];
        let mut outcome = Outcome::new(seen).paying(reward);
        (outcome.done, outcome.success) = (matches!(seen, "won" | "lost"), seen == "won");
        outcome.invalid = seen == "?";
        Ok(outcome)
    })
}

#[test]
fn loop_leaves_one_out_and_weighs_episodes_alike() {
    let run = played("loop_agent").set("epochs=1 mini_batches=1").run();
    // The returns are 1, 0.5, 2.5 and 0.
    assert_close(&run.column("advantage"), &[0.0, 0.5 - 3.5 / 3.0, 2.0, -4.0 / 3.0]);
    // At a ratio of 1 the loss is minus the mean of those. A mean over tokens would not be 0.
    assert_close(&[run.metric("loss")], &[0.0]);
    let again = played("loop_agent").set("epochs=3 lr=0.01").run();
    assert!(run.metric("clip_fraction") == 0.0 && again.metric("clip_fraction") > 0.0);
}

#[test]
fn g_ra_counts_turns_only_after_a_good_outcome() {
    assert_close(&played("g_ra").run().column("reward"), &[2.2, 0.0, 3.7, 0.0]);
    assert_close(&played("g_ra").set("gate=0").run().column("reward"), &[2.2, 0.8, 3.7, 0.1]);
}

#[test]
fn tool_grpo_adds_the_environments_pay_to_the_tasks_reward() {
    let mut case =
        played("tool_grpo").set("begin= stop=").toml("[nodes.generate]\ntext = \"episode\"");
    case.reward = Some("regex:cellar");
    // The sums are 1, 1.5, 2.5 and 0: a mean of 1.25, and a deviation of 1.04083.
    assert_close(&case.run().column("advantage"), &[-0.24019, 0.24019, 1.20096, -1.20096]);
}

#[test]
fn search_r1_rewards_the_answer_and_not_what_was_retrieved() {
    let mut case = Case::new("search_r1", |_, _, _| unreachable!())
        .set("environment=search:builtin:island_passages#1 begin=<search>Eskholm,lighthouse</search>")
        .set("instructions=");
    case.reward = Some("regex:lighthouse");
    let run = case.run();
    for episode in &run.rollouts {
        let [found] = turns(episode, "tool")[..] else { panic!("{episode}") };
        assert!(found["text"].as_str().unwrap().starts_with("[1] The lighthouse of Eskholm"));
        assert!(during(episode, "loss_mask", found).iter().all(|mask| mask == 0));
    }
    assert_eq!(run.column("reward"), [0.0; 4]);
    assert_eq!(case.toml("[nodes.generate]\ntext = \"episode\"").run().column("reward"), [1.0; 4]);
}

/// The advantage at the start of each of the model's turns, which its other tokens must share.
#[track_caller]
fn by_turn(episode: &Value) -> Vec<f64> {
    let of_turn = |turn| {
        let own: Vec<f64> =
            during(episode, "advantage", turn).iter().flat_map(Value::as_f64).collect();
        assert_close(&own, &vec![own[0]; own.len()]);
        own[0]
    };
    turns(episode, "assistant").into_iter().map(of_turn).collect()
}

/// A critic's values start at 0, so these make the advantage the plain return from each token on.
const RETURNS: &str = "[nodes.advantage]\nwhiten = false";

#[test]
fn ppo_discounts_over_the_models_tokens_only() {
    let run =
        played("agent_ppo").set("gamma=0.5 min_new_tokens=2 max_turn_tokens=2").toml(RETURNS).run();
    let episode = &run.rollouts[0];
    let drawn =
        turns(episode, "assistant").into_iter().flat_map(|t| during(episode, "advantage", t));
    assert_close(&drawn.flat_map(Value::as_f64).collect::<Vec<_>>(), &[0.125, 0.25, 0.5, 1.0]);
}

#[test]
fn gigpo_compares_turns_from_the_same_state() {
    // Two prompts with the same observations, whose turns must not be compared with each other's.
    let run = played("gigpo").set("gamma=0.5 omega=2 prompts_per_step=2").run();
    // Episodes return 1, 0.5, 2.5 and 0: a mean of 1, and a deviation of 1.0801.
    let whole = [0.0, -0.46291, 1.38873, -0.92582];
    // From the start, they return 0.5, 0.5, 0.625 and 0: a mean of 0.40625, a deviation of 0.27717.
    // From the hall, 1, 0 and 2.5: 1.16667 and 1.25831. Other states are met once.
    let steps: [&[f64]; 4] =
        [&[0.33824, -0.13245], &[0.33824, -0.92717, 0.0], &[0.78923, 0.0, 1.05963], &[-1.46571]];
    for (at, episode) in run.rollouts.iter().enumerate() {
        let due: Vec<f64> = steps[at % 4].iter().map(|step| whole[at % 4] + 2.0 * step).collect();
        assert_close(&by_turn(episode), &due);
    }
}

#[test]
fn starpo_s_trains_on_the_groups_that_vary_most() {
    // Row 3 has the highest rewards, and rows 1 and 4 the most varied.
    let case = Case::new("starpo_s", |task, _, _| {
        let (least, spread) = [(0.0, 1.0), (0.0, 3.0), (1.0, 0.0), (9.0, 0.5), (-2.0, 2.0)]
            [task.row["row"].as_u64().unwrap() as usize];
        Ok(Outcome::default().paying(least + spread * task.sample as f64).ending(false))
    });
    let case = case.set("prompts_per_step=5 samples_per_prompt=2 epochs=1");
    assert_eq!(case.run().column("row"), [1.0, 1.0]);
    let run = case.set("keep=0.4 entropy_coef=0.5").run();
    assert_eq!(run.column("row"), [1.0, 1.0, 4.0, 4.0]);
    // Whitened advantages cancel at a ratio of 1, which leaves the bonus.
    assert_close(&[run.metric("loss")], &[-0.5 * run.metric("entropy")]);
}

#[test]
fn starpo_s_clips_above_at_its_own_bound() {
    // With no lower bound, only `clip_high` can clip.
    let clipped = |more: &str| {
        let case = played("starpo_s").set("epochs=3 lr=0.01 clip=1e9").set(more);
        case.run().metric("clip_fraction")
    };
    assert!(clipped("") > 0.0 && clipped("clip_high=1e9") == 0.0);
}

#[test]
fn ufo_pays_less_for_late_and_repeated_answers() {
    const ANSWERS: [&[&str]; 4] =
        [&["right"], &["a", "b", "right"], &["a", "a", "right"], &["a", "", "a", "a"]];
    let case = Case::new("ufo", |task, turn, _| {
        let answer = ANSWERS[task.sample][turn];
        let mut outcome = Outcome::new("Again.");
        (outcome.action, outcome.invalid) = (Some(answer.into()), answer.is_empty());
        Ok(if answer == "right" { outcome.paying(1.0).ending(true) } else { outcome })
    });
    let due = [1.0, 0.25, 0.25 - 0.5 * (1.0 - 2.0 / 3.0), -0.5 * (1.0 - 2.0 / 4.0) - 0.1];
    assert_close(&case.set("max_turns=4").run().column("reward"), &due);
}

#[test]
fn spa_rl_fits_contributions_and_then_pays_them_by_the_turn() {
    // An estimator that has not learnt gives 0, which leaves 0.5 for each valid turn from here on.
    let case = played("spa_rl").set("steps=2 fit_steps=1 progress_lr=0").toml(RETURNS);
    let run = case.run();
    assert_close(&[run.metric("loss")], &[(1.0 + 0.25 + 6.25) / 4.0]);
    assert!(run.metrics[0].get("time/update").is_none() && run.metrics[1]["time/update"].is_f64());
    let trained = &run.rollouts[run.rollouts.len() - 4..];
    assert_close(&by_turn(&trained[1]), &[1.5, 1.0, 0.5]);
    assert_close(&by_turn(&trained[2]), &[1.0, 1.0, 0.5]);

    // Once it has, the contributions of an episode's two turns add up to its reward.
    let case = Case::new("spa_rl", |_, turn, _| Ok(Outcome::new("On.").paying(turn as f64)));
    let case = case.set("max_turns=2 steps=31 fit_steps=30 progress_lr=0.003 alpha=2 beta=0");
    for episode in case.toml(RETURNS).run().rollouts.iter().rev().take(4) {
        let [both, last] = by_turn(episode)[..] else { panic!("{episode}") };
        assert!((both - 2.0).abs() < 0.4 && (0.2..1.8).contains(&last), "{both}, {last}");
    }
}

#[test]
fn asearcher_drops_groups_with_equal_rewards() {
    let mut case = Case::new("asearcher", |_, _, _| Ok(Outcome::default().ending(false)));
    case.reward = Some("regex:[a-m]");
    let run =
        case.set("steps=3 prompts_per_step=5 samples_per_prompt=2 max_turn_tokens=6 begin= max_staleness=0").run();
    let mut seen = [false; 2];
    for group in run.rollouts.chunks(2) {
        let differ = group[0]["reward"] != group[1]["reward"];
        seen[usize::from(differ)] = true;
        assert!(group.iter().all(|episode| episode["loss_mask"][0] == u8::from(differ)));
    }
    assert_eq!(seen, [true; 2]);
}
