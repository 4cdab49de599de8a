//! Heads of Q values, guided decoding, and the graph that has both.

use serde_json::json;

use crate::primitives::case::{Case, assert_close, fixture, in_step, values};
use crate::primitives::pytorch::{
    LAYOUTS, SHOWS_GRADIENT, assert_as_pytorch, expected, on_gpus, scripted, under,
};

fn q_learner() -> Case {
    let more = format!(
        "remove = ['nodes.reference', 'models.reference', 'params.kl_coef']\n\
         [models]\nactor = {{ role = 'reference' }}\nq = {{ role = 'q' }}\n\
         [nodes.update]\nmodel = 'q'\n{SHOWS_GRADIENT}\n\
         loss = [{{ term = 'regress', target = 2 }}, {{ term = 'nll', weight = 0.5 }}]"
    );
    scripted("grpo", &more).rewards(|_| 0.0)
}

#[test]
fn a_q_head_has_pytorchs_values_and_gradients() {
    let others = [q_learner(), on_gpus(q_learner(), "tp = 2")];
    for case in others.into_iter().chain(LAYOUTS.map(|layout| under(q_learner(), layout))) {
        assert_as_pytorch(&case.run::<0>(2).0, "q_head");
    }
}

/// Greedy responses of the llama fixture, with a guide of this `role` and `source`.
fn guided(role: &str, source: &str) -> Case {
    let more = format!(
        "[models]\nguide = {{ role = '{role}', source = {source:?} }}\n\
         [nodes.generate]\nguide = 'guide'\nguide_weight = -1.5"
    );
    let mut case = Case::new("grpo", &more).rewards(|_| 0.0);
    case.model = fixture("llama");
    case.set("top_k=1 min_new_tokens=0 max_new_tokens=20 kl_coef=0")
}

fn responses(case: &Case) -> Vec<serde_json::Value> {
    let (run, []) = case.run(1);
    run.rollouts.iter().step_by(2).map(|line| line["response_ids"].clone()).collect()
}

#[test]
fn guided_decoding_follows_the_sum_of_both_models_logits() {
    let case = || guided("reference", &fixture("gemma2"));
    let others = [case(), on_gpus(case(), "tp = 2")];
    for case in others.into_iter().chain(LAYOUTS.map(|layout| under(case(), layout))) {
        assert_eq!(json!(responses(&case)), expected("guided"));
    }
}

#[test]
fn an_exported_q_head_guides_and_is_no_language_model() {
    let learner = q_learner();
    learner.run::<0>(2);
    let export = learner.path("run/model");
    // A new head is all zeros, and so does not guide.
    assert_ne!(responses(&guided("q", &export)), responses(&guided("q", &fixture("llama"))));
    guided("reference", &export).fails_with(&["Q values", r#"`role = "q"`"#]);
}

#[test]
fn what_cannot_work_is_refused() {
    q_learner().set("lora_rank=2").fails_with(&["`lora_rank`", "Q head", "`trainable`"]);
    guided("reference", &fixture("qwen3_5")).fails_with(&["graph.toml:", "recurrent"]);
    Case::new("grpo", "[nodes.generate]\nguide_weight = 2")
        .fails_with(&["graph.toml:", "no `guide`"]);
}

#[test]
fn ilql_fits_q_to_the_next_value_and_v_to_an_expectile() {
    let row = |row: usize| json!({"prompt": "It was", "completion": format!(" a {row} of 9"), "label": row.is_multiple_of(2)});
    // Q before the update, beside the log-probabilities of its softmax.
    let more = "[nodes]\n\
        own_q = { op = 'values', model = 'q', sequences = 'response', out = 'own_q' }\n\
        own_logprob = { op = 'head', value = 'logprob', model = 'q', sequences = 'response', out = 'own_logprob' }\n\
        update = {}";
    for mc_steps in [3, 2] {
        let case = Case::new("ilql", more)
            .data((0..4).map(row))
            .set("lr=0.01 value_lr=0.01 gamma=0.5 tau=0.8 cql_coef=0.1 follow_share=0.25")
            .set(&format!("bad_reward=-2 mc_steps={mc_steps} guided_every=2"));
        let columns = ["own_q", "followed_q", "state_value", "own_logprob"];
        let (run, seen) = columns.iter().fold(case, |case, own| case.watch("response", own)).run(3);
        let [q, followed, _, _] = seen.each_ref().map(|seen| values(&in_step(seen, 2)));
        assert_close(&followed, &Vec::from_iter(q.iter().map(|q| 0.25 * q)));

        let [q, followed, v, logprob] = seen.each_ref().map(|seen| in_step(seen, 3));
        assert!(values(&v).iter().chain(&values(&q)).all(|value| *value != 0.0));
        let mut losses = [0.0; 2];
        for (sample, reward) in [1.0, -2.0].into_iter().enumerate() {
            let [q, followed, v, logprob] =
                [&q, &followed, &v, &logprob].map(|own| &own[sample].values);
            for token in 0..q.len() {
                let target = v.get(token + 1).map_or(reward, |next| 0.5 * next);
                losses[0] += (q[token] - target).powi(2) - 0.1 * logprob[token];
                let returned = reward * 0.5_f64.powi((q.len() - 1 - token) as i32);
                let gap = if mc_steps == 3 { returned } else { followed[token] } - v[token];
                losses[1] += if gap >= 0.0 { 0.8 } else { 0.2 } * gap * gap;
            }
        }
        let tokens = values(&q).len() as f64;
        let found = ["loss", "update_critic/loss"].map(|name| run.metric(name)[2]);
        assert_close(&found, &losses.map(|sum| sum / tokens));
        assert!(run.metrics[0]["reward"].is_null() && run.metrics[1]["reward"].is_number());
    }
}
