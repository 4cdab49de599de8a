//! Each graph's own rule, against an example worked by hand.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};
use std::fs;

use serde_json::json;

use crate::primitives::case::{
    Case, Seen, assert_close, contexts, dpo_loss, in_step, rolled, rows, values,
};

/// GRPO's advantage of the better of two responses.
const BETTER: f64 = FRAC_1_SQRT_2;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[test]
fn dapo_samples_until_it_has_enough_mixed_groups() {
    let case = Case::new("dapo", "").set("max_rounds=3").rewards(|at| match at.row {
        0 => 1.0,
        1 | 4..=7 => [1.0, 0.0][at.sample],
        _ => [0.1, 0.4][at.sample],
    });
    let (run, []) = case.run(3);
    // Rows 0 to 5 hold three mixed groups, 6 and 7 two, and 8 to 1 only one.
    assert_eq!(run.metric("rounds"), [3.0, 1.0, 3.0]);
    assert_eq!(rolled(&run, 1, "row"), [1.0, 1.0, 4.0, 4.0]);
    assert_eq!(rolled(&run, 2, "row"), [6.0, 6.0, 7.0, 7.0]);
    assert_eq!(rolled(&run, 3, "row"), [1.0, 1.0]);
    assert_close(&rolled(&run, 1, "advantage"), &[BETTER, -BETTER, BETTER, -BETTER]);
    assert_close(&run.metric("reward")[..1], &[(2.0 + 3.0 + 2.0 * 0.5) / 12.0]);
}

#[test]
fn dapo_penalises_the_last_tokens_and_clips_higher_above() {
    let case = Case::with_logprobs("dapo", "actor", "kept", "update")
        .set("prompts_per_step=1 samples_per_prompt=4 max_new_tokens=10 overlong_share=0.4")
        .lengths(|at| [3, 6, 7, 10][at.sample])
        .rewards(|at| [1.0, 0.0, 0.0, 1.0][at.sample]);
    let (_, [shaped]) = case.watch("kept", "reward - overlong").run(1);
    assert_close(&values(&shaped), &[1.0, 0.0, -0.25, 0.0]);

    // With `old` 1 below the actor, every ratio is e: a gain counts up to 1.28, and a loss in full.
    let more = "[nodes.generate]\nout = { old_logprob = 'drawn' }\n\
        [nodes.old]\nop = 'map'\nvalue = 'drawn - 1'\nout = 'old_logprob'";
    let case =
        Case::new("dapo", more).set("prompts_per_step=1").rewards(|at| [1.0, 0.0][at.sample]);
    assert_close(&case.run::<0>(1).0.metric("loss"), &[BETTER * (1f64.exp() - 1.28) / 2.0]);
}

#[test]
fn magistral_standardises_over_the_groups_that_it_keeps() {
    let rewards = |at: crate::primitives::case::At| {
        [[1.0, 1.0], [1.0, 0.0], [3.0, 0.0], [9.0, 0.0]][at.row][at.sample]
    };
    let (run, []) = Case::new("magistral", "").rewards(rewards).run(1);
    assert_eq!(rolled(&run, 1, "row"), [1.0, 1.0, 2.0, 2.0]);
    // The centred rewards are ±0.5 and ±1.5, whose sample variance is 5 / 3.
    let due = [0.5, -0.5, 1.5, -1.5].map(|x| x / (5.0f64 / 3.0).sqrt());
    assert_close(&rolled(&run, 1, "advantage"), &due);
}

#[test]
fn rejection_sampling_imitates_the_correct_and_distinct() {
    let case = Case::with_logprobs("rejection_sampling", "actor", "response", "update")
        .set("samples_per_prompt=4")
        .lengths(|at| [2, 2, 3, 4][at.sample])
        .rewards(|at| if at.row == 0 { [1.0, 1.0, 0.0, 0.9][at.sample] } else { 0.0 });
    let (run, [all]) = case.watch("response", "before").run(2);
    assert_eq!(rolled(&run, 1, "response_ids"), [20.0, 21.0, 20.0, 21.0, 22.0, 23.0]);
    let loss = -mean(&[&all[0].values[..], &all[3].values].concat());
    assert_close(&[run.metrics[0]["loss"].as_f64().unwrap()], &[loss]);
    // With nothing correct there is no update, not even one of momentum alone.
    assert!(run.metrics[1].get("grad_norm").is_none());
}

#[test]
fn dpa_shows_the_direction_and_imitates_the_best_along_it() {
    let case = Case::new(
        "dpa",
        "[nodes.score_second]\nsequences = 'copy'\nout = 'of_copy'\n\
        [nodes.copy]\nop = 'select'\nsequences = 'response'\nout = 'copy'\n\
        [nodes.back]\nop = 'join'\nfrom = 'copy'\nvalue = 'of_copy'\nonto = 'response'\nout = 'second'",
    );
    let case = case.set("prompts_per_step=1 samples_per_prompt=3 min_slope=-0.75 max_slope=-0.75");
    let case = case
        .rewards(|at| if at.set == "copy" { [1.0, 0.1, 0.0] } else { [1.0, 0.9, 0.2] }[at.sample]);
    let (_, [kept]) = case.watch("kept", "reward").run(1);
    // Along (0.8, -0.6) the responses are worth 0.2, 0.66 and 0.16.
    assert_eq!(values(&kept), [0.9]);
    assert_eq!(contexts(&kept), ["Aim for 80 * quality + -60 * verbosity.\n\nFilm 0 was"]);
}

#[test]
fn kimi_rewards_brevity_and_keeps_near_the_sampler() {
    let case = Case::with_logprobs("kimi_k1_5", "actor", "response", "update")
        .set("prompts_per_step=1 samples_per_prompt=4 length_weight=1 tau=0.5")
        .lengths(|at| [2, 3, 6, 5][at.sample])
        .rewards(|at| [0.0, 1.0, 1.0, 0.0][at.sample]);
    let (run, [all]) = case.watch("response", "sum(before)").run(1);
    // The length rewards are 0 (0.5, but wrong), 0.25, -0.5 and -0.25, so the mean reward is 0.375.
    let advantages = [-0.375, 0.875, 0.125, -0.625];
    assert_close(&rolled(&run, 1, "advantage"), &advantages);
    let loss = |(seen, advantage): (&Seen, f64)| {
        let logprob = seen.values[0];
        let old = -(seen.sequence.ids.len() as f64);
        -advantage * logprob + 0.25 * (logprob - old).powi(2)
    };
    assert_close(
        &run.metric("loss"),
        &[mean(&Vec::from_iter(all.iter().zip(advantages).map(loss)))],
    );
}

#[test]
fn kimi_draws_rows_in_proportion_to_their_failure() {
    let case = Case::new("kimi_k1_5", "")
        .data((0..3).map(|row| json!({"prompt": format!("Film {row}")})))
        .set("prompts_per_step=300 min_weight=0 mini_batches=1")
        .lengths(|_| 1)
        .rewards(|at| f64::from(at.sample < at.row));
    let (run, []) = case.run(2);
    let share = |step, row| {
        mean(&Vec::from_iter(rolled(&run, step, "row").iter().map(|r| f64::from(*r == row))))
    };
    // Three deviations of a share of 300 draws are 0.082.
    assert!((0..3).all(|row| (share(1, f64::from(row)) - 1.0 / 3.0).abs() < 0.082));
    assert!((share(2, 0.0) - 2.0 / 3.0).abs() < 0.082 && share(2, 2.0) == 0.0);
}

#[test]
fn salsa_compares_with_the_average_of_two_models() {
    let tuned = |lr: &str| {
        let case = Case::new("grpo", "").set(lr).rewards(|at| at.sample as f64);
        (case.run::<0>(1).0.model, case)
    };
    let ((first, first_case), (second, second_case)) = (tuned("lr=0"), tuned("lr=0.03"));
    let soup_case = tuned("lr=0").1;
    let start = 8 + u64::from_le_bytes(first[..8].try_into().unwrap()) as usize;
    let floats = |file: &[u8]| {
        Vec::from_iter(file[start..].as_chunks().0.iter().map(|x| f32::from_le_bytes(*x)))
    };
    let mixed = floats(&first)
        .into_iter()
        .zip(floats(&second))
        .flat_map(|(a, b)| (0.75 * a + 0.25 * b).to_le_bytes());
    fs::write(
        soup_case.path("run/model/model.safetensors"),
        [&first[..start], &Vec::from_iter(mixed)].concat(),
    )
    .unwrap();

    let soup = format!(
        "[models]\nreference = {{ role = 'reference', source = {:?} }}",
        soup_case.path("run/model")
    );
    let other = format!("other_model={} other_share=0.25", second_case.path("run/model"));
    let [salsa, by_hand, plain] =
        [Case::new("salsa", "").set(&other), Case::new("ppo", &soup), Case::new("ppo", "")].map(
            |mut case| {
                case.model = first_case.path("run/model");
                values(&case.watch("response", "ref_logprob").run::<1>(2).1[0])
            },
        );
    assert_close(&salsa, &by_hand);
    assert!((salsa[0] - plain[0]).abs() > 1e-3);
}

#[test]
fn online_dpo_pairs_the_best_with_the_worst() {
    let case = Case::new("online_dpo", "").set("samples_per_prompt=4 length_penalty=0.1");
    let case = case.lengths(|at| if at.row == 0 { [1, 2, 3, 9][at.sample] } else { 1 });
    let case = case.rewards(|at| if at.row == 0 { [0.3, 0.9, 0.2, 1.0][at.sample] } else { 0.5 });
    let (run, []) = case.run(1);
    // Less the penalty, the first group has 0.2, 0.7, -0.1 and 0.1. The second is one tie.
    assert_eq!(rolled(&run, 1, "reward"), [0.9, 0.2]);
    assert_close(&run.metric("loss"), &[LN_2]);
}

#[test]
fn online_dpo_raises_the_winners_lead_in_log_ratio() {
    let case = Case::with_logprobs("online_dpo", "actor", "pair", "update")
        .set("prompts_per_step=1 beta=0.5")
        .rewards(|at| [0.0, 1.0][at.sample]);
    let (run, [log_ratios]) = case.watch("pair", "sum(before - ref_logprob)").run(2);
    assert_close(&run.metric("loss"), &[LN_2, dpo_loss(0.5, &in_step(&log_ratios, 2))]);
}

#[test]
fn mpo_raises_an_easy_winners_lead_over_the_starting_model() {
    let case = Case::with_logprobs("mpo", "actor", "easy", "update_dpo")
        .set("prompts_per_step=1 dpo_steps=2 beta=0.5")
        .rewards(|at| [0.0, 1.0][at.sample]);
    let (run, [log_ratios]) = case.watch("easy", "sum(before - start_logprob)").run(2);
    assert_close(&run.metric("loss"), &[LN_2, dpo_loss(0.5, &in_step(&log_ratios, 2))]);
}

#[test]
fn mpo_takes_dpo_on_easy_prompts_and_then_ppo_on_hard_ones() {
    let case = Case::new("mpo", "").set("dpo_steps=2").rewards(|at| match (at.set, at.row % 2) {
        ("two", 0) => [0.0, 1.0][at.sample],
        _ => [0.4, 0.5][at.sample],
    });
    let (run, [easy, kl]) = case.watch("easy", "two_reward").watch("response", "kl").run(4);
    assert_eq!(values(&in_step(&easy, 1)), [1.0, 0.0]);
    let trained: Vec<_> = (1..=4).map(|step| rolled(&run, step, "row")).collect();
    assert_eq!(trained, [[0.0; 2], [2.0; 2], [5.0; 2], [7.0; 2]]);
    assert_close(&[run.metrics[0]["loss"].as_f64().unwrap()], &[LN_2]);
    // The reference becomes the model that DPO has made, once.
    let largest =
        |step| values(&in_step(&kl, step)).iter().fold(0.0, |most, kl| kl.abs().max(most));
    assert!(in_step(&kl, 2).is_empty() && largest(3) < 1e-5 && largest(4) > 1e-3);
}

#[test]
fn rlpr_rewards_what_reasoning_adds_to_the_answer() {
    let case =
        Case::new("rlpr", "").set("prompts_per_step=4 samples_per_prompt=3 lr=0 filter_share=1");
    let data =
        (0..8).map(|row| json!({"prompt": format!("Film {row} was"), "answer": row.to_string()}));
    let case = case.data(data).lengths(|at| 1 + at.sample * (1 + at.row));
    let (run, [all]) = case.watch("response", "reward").run(2);

    // The same texts as demonstrations, whose responses have an end token besides.
    let text = |seen: &Seen, reasoning: String| {
        let row = seen.sequence.prompt.row;
        json!({"prompt": format!("Film {row} was{reasoning}Answer:"), "completion": format!(" {row}")})
    };
    let both = |seen: &Seen| {
        [text(seen, format!("so {}\n", seen.sequence.ids.len())), text(seen, String::new())]
    };
    let more = "[nodes.data]\ncount = 48\n[nodes.before]\nop = 'logprob'\nmodel = 'actor'\nsequences = 'response'\n[nodes.update]";
    let (_, [read]) = Case::new("sft", more)
        .data(all.iter().flat_map(both))
        .watch("response", "exp(ref_logprob)")
        .run(1);
    let p = |seen: &Seen| mean(&seen.values[..seen.values.len() - 1]);
    let due: Vec<f64> = read.chunks(2).map(|pair| (p(&pair[0]) - p(&pair[1])).max(0.0)).collect();
    assert!(due.contains(&0.0) && due.iter().any(|reward| *reward > 1e-5), "{due:?}");
    assert!(values(&all).iter().zip(&due).all(|(found, due)| (found - due).abs() < 1e-7));

    let spread =
        |group: &[f64]| (group.iter().map(|x| (x - mean(group)).powi(2)).sum::<f64>() / 2.0).sqrt();
    let spreads: Vec<f64> = due.chunks(3).map(spread).collect();
    let kept =
        (4..8).filter(|row| spreads[*row] >= mean(&spreads[..4])).flat_map(|row| [row as f64; 3]);
    assert_eq!(rolled(&run, 1, "row").len(), 12);
    assert_eq!(rolled(&run, 2, "row"), Vec::from_iter(kept));
    assert!(rolled(&run, 2, "row").len() < 12);
}

#[test]
fn sec_turns_to_the_category_with_the_largest_advantages() {
    let case =
        Case::new("sec", "")
            .data((0..6).map(
                |row| json!({"prompt": "Film", "level": if row < 2 { "mixed" } else { "flat" }}),
            ))
            .set("prompts_per_step=8 tau=0.01")
            .rewards(|at| f64::from(at.row < 2 && at.sample == 0));
    let (run, []) = case.run(3);
    let q =
        |step: usize, level: &str| run.metrics[step - 1][format!("q/{level}")].as_f64().unwrap();
    assert_close(
        &[q(2, "mixed"), q(3, "mixed"), q(3, "flat")],
        &[BETTER / 2.0, BETTER * 0.75, 0.0],
    );
    assert!(rolled(&run, 1, "row").iter().any(|row| *row >= 2.0));
    let later = [rolled(&run, 2, "row"), rolled(&run, 3, "row")].concat();
    assert!(later.contains(&0.0) && later.contains(&1.0) && later.iter().all(|row| *row < 2.0));
}

#[test]
fn repo_adds_the_loss_of_stored_responses_normalised_apart() {
    for (strategy, due) in [("recent", [0.0, 3.0]), ("best", [1.0, 3.0])] {
        let case = Case::with_logprobs("replay_po", "actor", "replay", "update")
            .data([json!({"prompt": "The film was"})])
            .set(&format!("prompts_per_step=1 replays_per_prompt=2 replay_strategy={strategy}"))
            .rewards(|at| [[1.0, 0.0], [0.0, 3.0], [50.0, 70.0]][at.step as usize - 1][at.sample]);
        let (run, [stored, ratios]) = case
            .watch("replay", "replay_value")
            .watch("replay", "exp(before - replay_logprob)")
            .run(3);
        assert_eq!(values(&stored), [1.0, 0.0, due[0], due[1]]);
        // Fresh responses have a ratio of 1, so their part of the loss is 0.
        let part = |(seen, advantage): (&Seen, f64)| {
            let token = |ratio: &f64| -(advantage * ratio).min(advantage * ratio.clamp(0.8, 1.2));
            mean(&Vec::from_iter(seen.values.iter().map(token)))
        };
        let parts: Vec<f64> = in_step(&ratios, 3).iter().zip([-BETTER, BETTER]).map(part).collect();
        assert!(mean(&parts).abs() > 1e-3);
        assert_close(&run.metric("loss")[2..], &[mean(&parts)]);
    }
}

#[test]
fn a_reflection_alone_is_trained_on_the_reward_of_its_retry() {
    let case =
        Case::new("reflect_retry_reward", "").set("samples_per_prompt=3 reflect=Why? retry=Again.");
    let case = case
        .rewards(|at| if at.set == "attempt" { at.row as f64 } else { [0.0, 1.0, 0.0][at.sample] });
    let (run, [attempts, reflections, retries]) =
        case.watch("attempt", "0").watch("response", "0").watch("second", "0").run(1);
    assert_eq!(rows(&reflections), [0; 3]);
    let tokens = reflections.iter().flat_map(|seen| &seen.sequence.ids).map(|id| f64::from(*id));
    assert_eq!(rolled(&run, 1, "response_ids"), Vec::from_iter(tokens));
    assert_close(&rolled(&run, 1, "advantage"), &[-1.0, 2.0, -1.0].map(|x| x / 3f64.sqrt()));
    let said =
        ["Film 0 was", &attempts[0].sequence.text, "Why?", &reflections[2].sequence.text, "Again."];
    let turns = said.iter().zip(["user", "assistant"].iter().cycle());
    let turns: Vec<_> = turns.map(|(text, role)| json!({"role": role, "content": text})).collect();
    assert_eq!(contexts(&retries)[2], json!(turns));
}

#[test]
fn ghpo_lengthens_the_hint_until_a_response_is_right() {
    let case = Case::new("ghpo", "")
        .data((0..5).map(|_| json!({"prompt": "Q", "solution": "abcdefgh"})))
        .set("prompts_per_step=5 hint_start=2")
        .rewards(|at| f64::from(at.round > at.row as u64 && at.sample == 1));
    let (run, [last]) = case.watch("response", "reward").run(2);
    assert_eq!(run.metric("rounds"), [1.0, 4.0]);
    let hinted = |hint: &str| format!("Q\nA correct solution begins like this: {hint}");
    let due = ["Q".into(), hinted("ab"), hinted("abcd"), hinted("abcdef"), hinted("abcdef")];
    assert_eq!(
        contexts(&in_step(&last, 2)),
        Vec::from_iter(due.iter().flat_map(|text| [&text[..]; 2]))
    );
    assert_eq!(rolled(&run, 2, "reward"), [0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn treerl_credits_each_node_from_the_leaves_below_it() {
    let case = Case::new("treerl", "")
        .set("prompts_per_step=1 forks_per_reply=1 max_new_tokens=8 min_new_tokens=8");
    // The two first responses, and then two forks of each.
    let (run, [chains, leaves]) = case
        .rewards(|at| [1.0, 0.0, 1.0, 0.0, 0.0, 0.0][at.sample])
        .watch("chain", "chain_logprob")
        .watch("response", "advantage")
        .run(1);
    // The root is worth 1/3, and the trunks 2/3 and 0, with three leaves each.
    let trunks = [2.0 / 3.0, -2.0 / 3.0].map(|x| x / 3f64.sqrt());
    let tips = [1.0, -1.0 / 3.0, 1.0, -1.0, -1.0 / 3.0, -1.0 / 3.0];
    for ((leaf, chain), tip) in leaves.iter().zip([0, 1, 0, 0, 1, 1]).zip(tips) {
        let logprobs = &chains[chain].values;
        let cut = (0..8).min_by(|a, b| logprobs[*a].total_cmp(&logprobs[*b])).unwrap();
        assert!(cut > 0, "the example needs a trunk");
        assert_eq!(leaf.sequence.ids[..cut], chains[chain].sequence.ids[..cut]);
        assert_close(
            &leaf.values,
            &[vec![trunks[chain]; cut], vec![tip; leaf.values.len() - cut]].concat(),
        );
    }
    assert!(run.metric("logprob_gap")[0] < 1e-4);
}

#[test]
fn cory_shares_the_reward_and_swaps_the_roles() {
    let read = |model| {
        format!(
            "[nodes.{model}]\nop = 'logprob'\nmodel = '{model}'\nsequences = 'response'\nout = 'by_{model}'\n"
        )
    };
    let [swapped, fixed] = [2, 9].map(|every| {
        let case = Case::new("cory", &(read("actor") + &read("observer")))
            .set(&format!("swap_every={every} kl_coef=0"));
        let case =
            case.rewards(|at| (at.sample + 1) as f64 * if at.set == "second" { 10.0 } else { 1.0 });
        let case = case.watch("response", "by_actor").watch("response", "by_observer");
        case.watch("response", "last(returns)")
            .watch("second", "last(second_returns)")
            .run::<4>(2)
            .1
    });
    let [actor, observer, first, second] = &fixed;
    assert_close(&values(&in_step(first, 1)), &[11.0, 22.0, 11.0, 22.0]);
    assert_close(&values(&in_step(second, 1)), &[11.0, 22.0, 11.0, 22.0]);
    assert_eq!(
        contexts(second)[1],
        format!("A first try: Film 0 was{}\n\nA better one: Film 0 was", first[1].sequence.text)
    );
    assert_ne!(values(actor), values(observer));
    assert_eq!(values(&swapped[0]), values(&[in_step(actor, 1), in_step(observer, 2)].concat()));
    assert_eq!(values(&swapped[1]), values(&[in_step(observer, 1), in_step(actor, 2)].concat()));
}
