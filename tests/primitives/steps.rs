//! The rules of the graphs that judge a response step by step, against examples worked by hand.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

use crate::primitives::case::{At, Case, assert_close, in_step, values};

/// One prompt with two responses of five tokens, of which the first two are a step each.
const THREE_STEPS: &str = "prompts_per_step=1 max_steps=3";

/// The graph `base`, changed by `more`, in which every token ends a step. A tiny model's tokens are
/// parts of characters, so no pattern would do that.
fn token_steps(base: &str, more: &str) -> Case {
    let segment = "[nodes.segment]\nop = 'map'\nsequences = 'response'\nvalue = 'position(0)'\n\
        out = 'span'\n[nodes.span_end]\nop = 'map'\nvalue = 'known(span)'\nout = 'span_end'\n\
        [nodes.step_start]";
    Case::new(base, &format!("{segment}\n{more}"))
}

/// The continuations from each response's three steps earn 0.1, 0.5 and 1, and 0.5, 0 and 0.4.
fn outcomes(at: At) -> f64 {
    match at.set {
        "response" => [0.7, 0.0][at.sample],
        _ => [0.0, 0.2, 0.4, 0.6, 1.0, 1.0, 0.5, 0.5, 0.0, 0.0, 0.2, 0.6][at.sample],
    }
}

/// A node that reads `sequences` before the update, as the column `read`.
fn reading(model: &str, sequences: &str, value: &str) -> String {
    format!(
        "[nodes.read]\nop = 'head'\nmodel = '{model}'\nsequences = '{sequences}'\n\
         value = '{value}'\nout = 'read'\n[nodes.update]"
    )
}

#[test]
fn vineppo_credits_each_step_with_its_change_in_value() {
    let case = token_steps("vineppo", "").set(THREE_STEPS).rewards(outcomes);
    let (_, [advantages]) = case.watch("response", "advantage").run(1);
    let due = [0.4, 0.5, -0.3, -0.3, -0.3, -0.5, 0.4, -0.4, -0.4, -0.4];
    assert_close(&values(&advantages), &due);
}

#[test]
fn pav_fits_the_provers_chances_and_then_pays_for_progress() {
    let case = token_steps("pav", &reading("verifier", "response", "sigmoid(value)"))
        .set(&format!("{THREE_STEPS} fit_steps=1 prover_tries=2 verifier_lr=0.01"))
        .rewards(outcomes)
        .watch("response", "target")
        .watch("response", "first_target")
        .watch("response", "read")
        .watch("response", "first_chance")
        .watch("response", "advantage");
    let (run, [targets, first_targets, chances, first_chances, advantages]) = case.run(2);
    let nan = f64::NAN;
    let due = [0.75, 1.0, nan, nan, 0.7, 0.0, 0.64, nan, nan, 0.0];
    assert_close(&values(&in_step(&targets, 1)), &due);
    assert_close(&values(&in_step(&first_targets, 1)), &[0.19, 0.75]);
    assert_close(&run.metric("loss")[..1], &[2.0 * LN_2]);

    let mut due = vec![];
    for ((seen, first), lead) in in_step(&chances, 2).iter().zip(&first_chances).zip([0.35, -0.35])
    {
        let all = [&first.values[..], &seen.values[..]].concat();
        assert!(all.iter().all(|chance| *chance != 0.5), "the verifier has learned");
        due.extend(all.windows(2).map(|pair| lead + 3.0 * (pair[1] - pair[0])));
    }
    assert_close(&values(&advantages), &due);
}

#[test]
fn a_param_that_only_a_phase_reads_has_an_effect() {
    assert!(Case::new("pav", "").job().unwrap().reads("fit_steps"));
}

#[test]
fn direct_advantage_regresses_the_next_steps_log_ratio() {
    let more = "[nodes.segment_continued]\nop = 'map'\nsequences = 'continued'\n\
        value = 'position(0)'\nout = 'part'\n\
        [nodes.now]\nop = 'logprob'\nmodel = 'actor'\nsequences = 'continued'\nout = 'now'\n";
    let more = more.to_owned() + &reading("critic", "continued", "sigmoid(value)");
    let case = token_steps("direct_advantage", &more)
        .set(&format!("{THREE_STEPS} fit_steps=1 critic_lr=0.01 beta=0.5"))
        .rewards(outcomes)
        .watch("continued", "read")
        .watch("continued", "now - ref_logprob");
    let (run, [worths, log_ratios]) = case.run(3);
    // Each prefix has two continuations, whose next step is their first new token.
    let of_next_step = |seen| -> Vec<f64> {
        in_step(seen, 3).iter().enumerate().map(|(at, own)| own.values[at / 2 % 3]).collect()
    };
    let (worths, log_ratios) = (of_next_step(&worths), of_next_step(&log_ratios));
    assert!(log_ratios.iter().all(|log_ratio| *log_ratio != 0.0));
    let error = |at: usize| (worths[at] - worths[at ^ 1]) / 2.0 / 0.5 - log_ratios[at];
    let loss: f64 = (0..12).map(|at| error(at).powi(2) / 2.0 / 12.0).sum();
    assert_close(&[100.0 * run.metric("loss")[2]], &[100.0 * loss]);
}

#[test]
fn direct_advantage_fits_its_critic_to_the_continuations_rewards() {
    let head = |name: &str, value: &str| {
        format!(
            "[nodes.{name}]\nop = 'head'\nmodel = 'critic'\nsequences = 'response'\n\
             value = 'sigmoid({value})'\nout = '{name}'\n"
        )
    };
    let more = head("chance", "value") + &head("first_chance", "prompt_value_0");
    let case = token_steps("direct_advantage", &(more + "[nodes.update_critic]"))
        .set(&format!("{THREE_STEPS} fit_steps=2 critic_lr=0.01"))
        .rewards(outcomes)
        .watch("response", "chance")
        .watch("response", "first_chance");
    let (run, seen) = case.run::<2>(2);
    let [chances, first_chances] = seen.map(|seen| values(&in_step(&seen, 2)));
    let entropy = |p: f64, target: f64| -target * p.ln() - (1.0 - target) * (1.0 - p).ln();
    // Each step's last token, with the mean reward from there on.
    let targets = [(0, 0.5), (1, 1.0), (4, 0.7), (5, 0.0), (6, 0.4), (9, 0.0)];
    let of_steps: f64 = targets.iter().map(|(at, target)| entropy(chances[*at], *target)).sum();
    let of_prompts = entropy(first_chances[0], 0.1) + entropy(first_chances[1], 0.5);
    assert_close(&run.metric("loss"), &[2.0 * LN_2, of_steps / 6.0 + of_prompts / 2.0]);
}

#[test]
fn per_step_dpo_cuts_the_wrong_response_after_its_first_pit() {
    // After the wrong response's three steps, Q is 0.6, 0.1 and 0.1.
    let case = token_steps("per_step_dpo", &reading("actor", "pair", "logprob"))
        .set(&format!("{THREE_STEPS} beta=1"))
        .rewards(|at| match at.set {
            "response" => [0.1, 0.9][at.sample],
            _ => [0.4, 0.8, 0.1, 0.1][at.sample],
        });
    let (run, [log_ratios]) = case.watch("pair", "read - ref_logprob").run(2);
    let log_ratios = values(&in_step(&log_ratios, 2));
    let lead = log_ratios[..5].iter().sum::<f64>() - log_ratios[5..7].iter().sum::<f64>();
    assert_close(&run.metric("loss"), &[LN_2, (1.0 + (-lead).exp()).ln()]);
}

#[test]
fn clip_delta_pays_the_differences_of_clipped_process_rewards() {
    // The clipped process rewards are -0.3, 0 and -0.1, and the last step has none.
    let case = token_steps("clip_delta", "")
        .set("prompts_per_step=1 samples_per_prompt=1 max_steps=4 lambda=1 mini_batches=1")
        .rewards(|at| if at.set == "response" { 1.0 } else { [0.2, 0.9, 0.4][at.sample] });
    let (_, [returns]) = case.watch("response", "returns").run(1);
    assert_close(&values(&returns), &[4.7, 5.0, 4.9, 5.0, 5.0]);
}

#[test]
fn fspo_flips_the_sentences_whose_verdict_disagrees() {
    let written = "[nodes.generate]\nout = { response = 'drawn', old_logprob = 'drawn_logprob' }\n\
        [nodes.write]\nop = 'rewrite'\nsequences = 'drawn'\nreply = 'So it is. No it is not! Yes'\n\
        out = 'response'\n\
        [nodes.old]\nop = 'logprob'\nmodel = 'actor'\nsequences = 'response'\nout = 'old_logprob'\n\
        [nodes.score]";
    // The four prefixes come first, and then the two whole responses.
    let case = Case::new("fspo", written).set("prompts_per_step=1").rewards(|at| match at.set {
        "response" => [1.0, 0.0][at.sample],
        _ => [0.9, 0.1, 0.2, 0.8, 0.6, 0.4][at.sample],
    });
    let case = case.watch("sentence", "support").watch("response", "span");
    let (_, [sentences, spans, advantages]) = case.watch("response", "advantage").run(1);
    let texts: Vec<&str> = sentences.iter().map(|seen| seen.sequence.text.trim()).collect();
    assert_eq!(texts, ["So it is.", "No it is not.", "So it is.", "No it is not.", "Yes.", "Yes."]);
    let mut due = vec![];
    for (seen, signs) in spans.iter().zip([[1.0, -1.0, 1.0], [-1.0, 1.0, -1.0]]) {
        due.extend(seen.values.iter().map(|span| signs[*span as usize] * FRAC_1_SQRT_2));
    }
    assert_close(&values(&advantages), &due);
}
