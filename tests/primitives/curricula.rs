//! The rules of the graphs that choose what to train on, against examples worked by hand.

use std::f64::consts::FRAC_1_SQRT_2;

use serde_json::json;

use crate::placement::results::Results;
use crate::primitives::case::{Case, Seen, assert_close, in_step, rolled, rows, values};

/// GRPO's advantage of the better of two responses.
const BETTER: f64 = FRAC_1_SQRT_2;

/// The share of the samples of `step` that belong to `row`.
fn share(seen: &[Seen], step: u64, row: usize) -> f64 {
    let all = rows(&in_step(seen, step));
    all.iter().filter(|own| **own == row).count() as f64 / all.len() as f64
}

fn logged(run: &Results, step: usize, metric: &str) -> f64 {
    run.metrics[step - 1][metric].as_f64().unwrap_or_else(|| panic!("no {metric} in step {step}"))
}

#[test]
fn dump_adds_a_bonus_for_categories_that_it_has_seldom_tried() {
    let case = Case::new("dump_ucb", "")
        .data(["mixed", "flat"].map(|level| json!({"prompt": "Film", "level": level})))
        .set("prompts_per_step=1 tau=0.001")
        .lengths(|_| 1)
        .rewards(|at| f64::from(at.row == 0 && at.sample == 0));
    let (run, [seen]) = case.watch("response", "0").run(9);
    // The first draw is a tie. Untried, the flat category scores 1.48 against 1.56, and then 1.79
    // against 1.51.
    // With 2 flat responses and n mixed ones, the scores are sqrt(2 log(n + 3) / 3) and 0.707 +
    // sqrt(2 log(n + 3) / (n + 1)). At n = 14 they are 1.374 and 1.322, and at 12, 1.344 and 1.353.
    let chosen: Vec<usize> = rows(&seen).into_iter().step_by(2).collect();
    assert_eq!(chosen, [0, 0, 1, 0, 0, 0, 0, 0, 1]);
    assert_close(&[logged(&run, 3, "q/mixed"), logged(&run, 9, "seen/mixed")], &[BETTER, 14.0]);
}

#[test]
fn greso_seldom_tries_again_what_was_all_right_or_all_wrong() {
    let case = Case::new("greso", "[nodes.p_easy]\ninitial = 0.2")
        .data((0..3).map(|row| json!({"prompt": format!("Film {row}")})))
        .set("prompts_per_step=400 max_rounds=1")
        .lengths(|_| 1)
        .rewards(|at| f64::from(at.sample < at.row));
    let (run, [seen]) = case.watch("response", "0").run(3);
    // Both kinds are more common than they should be in step 1. In step 2 the easy row has 0.113
    // of the draws, against a target of 0.083.
    assert_close(&run.metric("p_hard"), &[0.5, 0.49, 0.48]);
    assert_close(&run.metric("p_easy")[..2], &[0.2, 0.19]);
    // Three deviations of a share of 400 draws are at most 0.075.
    for (step, weights) in [(2, [0.49, 1.0, 0.19]), (3, [0.48 * 0.48, 1.0, 0.18 * 0.18])] {
        for (row, weight) in weights.iter().enumerate() {
            let due = weight / weights.iter().sum::<f64>();
            assert!((share(&seen, step, row) - due).abs() < 0.075, "step {step}, row {row}");
        }
    }
}

#[test]
fn dars_gives_hard_prompts_more_responses() {
    let run = |schedule: &str| {
        let case = Case::new("dars", "")
            .set("prompts_per_step=3 samples_per_prompt=4 max_samples=12")
            .set(&format!("{schedule} max_new_tokens=1 min_new_tokens=1"))
            .rewards(|at| f64::from(at.set == "response" && at.sample < at.row));
        case.run::<0>(1).0
    };
    let sizes = |run: &Results| {
        let all = rolled(run, 1, "row");
        [0.0, 1.0, 2.0].map(|row| all.iter().filter(|own| **own == row).count())
    };
    // At accuracies of 1/8 and 1/4, 2a(1 - a) is 7/32 and 3/8.
    assert_eq!(sizes(&run("by_hardness=false")), [10, 6, 4]);
    let by_hardness = run("by_hardness=true");
    assert_eq!(sizes(&by_hardness), [12, 8, 4]);
    let due = [&[0.0; 12][..], &[0.875], &[-0.125; 7], &[0.5, 0.5, -0.5, -0.5]].concat();
    assert_close(&rolled(&by_hardness, 1, "advantage"), &due);
}

#[test]
fn pf_ppo_keeps_the_best_and_one_other() {
    let kept = |other: &str| {
        let case = Case::new("pf_ppo", "")
            .set("prompts_per_step=12 samples_per_prompt=4 kl_coef=0 epochs=1 mini_batches=1")
            .set(other)
            .lengths(|_| 1)
            .rewards(|at| [2.0, 1.0, 4.0, 3.0][at.sample]);
        values(&case.watch("pair", "last(returns)").run::<1>(1).1[0])
    };
    assert_close(&kept("other=worst"), &[4.0, 1.0].repeat(12));
    let random = kept("other=random");
    assert!(random.chunks(2).all(|pair| pair[0] == 4.0 && pair[1] < 4.0));
    assert!(random.contains(&2.0) && random.contains(&3.0));
}

#[test]
fn grip_compares_only_the_extremes() {
    let case = Case::new("grip", "")
        .set("prompts_per_step=1 samples_per_prompt=6")
        .lengths(|_| 1)
        .rewards(|at| [4.0, 0.0, 3.5, 6.0, 1.0, 5.0][at.sample]);
    let (run, []) = case.run(1);
    assert_eq!(rolled(&run, 1, "reward"), [0.0, 6.0, 1.0, 5.0]);
    let due = [-3.0, 3.0, -2.0, 2.0].map(|lead| lead / (26.0f64 / 3.0).sqrt());
    assert_close(&rolled(&run, 1, "advantage"), &due);
}

#[test]
fn rest_grpo_restarts_varied_prompts_from_a_good_response() {
    // Each token is a step. The prefixes of 1 to 4 steps have the chances
    // 8/15, 4/15, 2/15 and 1/15, so a draw of 0.81 gives 3.
    let more = "[nodes]\nsegment = { op = 'map', sequences = 'best', value = 'position(1)', out = 'span' }\n\
        random = { op = 'map', value = '0.81', out = 'random' }";
    let case = Case::new("rest_grpo", more).set("prompts_per_step=3 prefix_decay=0.5");
    let case = case.rewards(|at| match (at.set, at.row) {
        ("restart", _) => at.sample as f64,
        (_, 0) => [0.95, 1.0][at.sample],
        (_, 1) => [0.8, 0.1][at.sample],
        _ => [0.2, 0.9][at.sample],
    });
    let (run, [first, restarts]) =
        case.watch("response", "0").watch("restart", "restart_advantage").run(1);
    assert_eq!(rolled(&run, 1, "row"), [1.0, 1.0, 2.0, 2.0, 2.0, 2.0]);
    assert!(restarts.iter().all(|seen| seen.sequence.ids[..3] == first[5].sequence.ids[..3]));
    assert_close(&values(&restarts), &[-BETTER, BETTER]);
    let masks = [[1.0; 5].repeat(4), [0.0, 0.0, 0.0, 1.0, 1.0].repeat(2)].concat();
    assert_eq!(rolled(&run, 1, "loss_mask"), masks);
}

#[test]
fn gain_rl_slides_a_window_down_the_rows_by_their_cosine() {
    let given =
        "[nodes.cosine]\nop = 'field'\nprompts = 'prompt'\ncolumn = 'cosine'\nout = 'cosine'";
    let case = Case::new("gain_rl", given)
        .data([0.1, 0.9, 0.5].map(|cosine| json!({"prompt": "Film", "cosine": cosine})))
        .set("prompts_per_step=24 width=0.1")
        .lengths(|_| 1)
        .rewards(|_| 1.0);
    let (run, [seen]) = case.watch("response", "0").run(10);
    // Step 1 measures every row. The centre then passes the first rank's half in step 8.
    let advance = 0.05 * (1f64.tanh() + 1.8f64.tanh());
    assert_close(&run.metric("centre")[..4], &[0.0, 0.0, advance, 2.0 * advance]);
    assert_eq!([share(&seen, 2, 1), share(&seen, 6, 1), share(&seen, 10, 2)], [1.0; 3]);

    let all = "[nodes.all]\nop = 'head'\nmodel = 'actor'\nsequences = 'unfolded'\n\
        value = 'hidden_cosine'\nout = 'all'\n[nodes.update]";
    let case = Case::new("gain_rl", all).set("prompts_per_step=1");
    let (run, [cosines]) = case.watch("unfolded", "all").run(1);
    let of_prompt = cosines[0].values.iter().rev().skip(5).filter(|cosine| !cosine.is_nan());
    let due = of_prompt.clone().sum::<f64>() / of_prompt.count() as f64;
    assert_close(&run.metric("cosine"), &[due]);
}

#[test]
fn tldr_shifts_the_mix_towards_what_the_model_lacks() {
    let case = Case::new("tldr", "[nodes.generate]\nmin_new_tokens = 5")
        .data([0, 1].map(|long| json!({"prompt": "Film", "response": " was", "long": long})))
        .set("prompts_per_step=16 eta=8 short_tokens=3 long_tokens=11 short_accuracy=0.4 long_accuracy=0.8")
        .rewards(|at| if at.step == 1 { 0.9 } else { 0.0 });
    let (run, [seen]) = case.watch("response", "0").run(3);
    // Five tokens are a quarter too long. The accuracy first lacks nothing, and then two gaps.
    let sigmoid = |x: f64| 0.9999 / (1.0 + (-x).exp()) + 0.00005;
    let second = sigmoid(2.0);
    let third = sigmoid((second / (1.0 - second)).ln() + 2.0 - 16.0);
    assert_close(&run.metric("short_share"), &[0.5, second, third]);
    assert!(share(&seen, 2, 0) > 0.6 && share(&seen, 3, 1) == 1.0);
}

#[test]
fn raif_leaves_out_groups_where_reasoning_hurts_and_imitates_the_expert() {
    let case = Case::with_logprobs("raif", "actor", "demonstration", "update")
        .data((0..2).map(|row| json!({"prompt": format!("Film {row}"), "chosen": " was good"})))
        .set("expert_weight=0.5")
        .rewards(|at| match at.set {
            "direct" => [[0.3, 0.9], [0.5, 0.6]][at.row][at.sample],
            _ => [0.1, 0.4][at.sample],
        });
    let (run, [kept, expert]) = case.watch("kept", "0").watch("demonstration", "before").run(1);
    assert_eq!(rows(&kept), [0, 0]);
    assert!(expert.iter().all(|seen| seen.sequence.text.starts_with(" was good")));
    // The advantages of two responses of one length cancel, and the KL starts at 0.
    let logprobs = values(&expert);
    let loss = -0.5 * logprobs.iter().sum::<f64>() / logprobs.len() as f64;
    assert_close(&run.metric("loss"), &[loss]);
}
