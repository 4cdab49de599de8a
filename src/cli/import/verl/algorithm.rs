//! verl's advantage estimators, KL penalties and policy losses.

use rollgraph_error::Result;
use toml::Table;

use super::actor;
use crate::cli::import::draft::{Draft, table};
use crate::cli::import::recipe::{Fate, Recipe};

#[derive(Clone, Copy, PartialEq)]
enum Estimator {
    Gae,
    Grpo,
    Rloo,
    Remax,
    ReinforcePlusPlus,
    ReinforcePlusPlusBaseline,
    Opo,
}

const ESTIMATORS: [(&str, Estimator); 9] = [
    ("gae", Estimator::Gae),
    ("grpo", Estimator::Grpo),
    ("grpo_vectorized", Estimator::Grpo),
    ("rloo", Estimator::Rloo),
    ("rloo_vectorized", Estimator::Rloo),
    ("remax", Estimator::Remax),
    ("reinforce_plus_plus", Estimator::ReinforcePlusPlus),
    ("reinforce_plus_plus_baseline", Estimator::ReinforcePlusPlusBaseline),
    ("opo", Estimator::Opo),
];

/// verl's names of the KL estimators, with those of the term `kl`.
const KL_NAMES: [(&str, &str); 11] = [
    ("kl", "k1"),
    ("k1", "k1"),
    ("abs", "abs"),
    ("mse", "k2"),
    ("k2", "k2"),
    ("low_var_kl", "k3"),
    ("k3", "k3"),
    ("kl+", "k1+"),
    ("k1+", "k1+"),
    ("low_var_kl+", "k3+"),
    ("k3+", "k3+"),
];

/// Starts the draft with its advantages and its loss. Also returns whether it has a critic.
pub(super) fn convert(recipe: &mut Recipe) -> Result<(Draft, bool)> {
    const KEY: &str = "algorithm.adv_estimator";
    let estimator = recipe.choice(KEY, "gae", &ESTIMATORS)?;
    let base = match estimator {
        Estimator::Gae => "ppo",
        Estimator::Remax => "remax",
        _ => "grpo",
    };
    let name = recipe.text(KEY)?.unwrap_or("gae".into());
    let mut draft =
        Draft::new(base, format!("Imported from a verl command with the estimator {name}"));
    if estimator == Estimator::Gae {
        draft.remove(&[
            "nodes.kl",
            "nodes.kl_control",
            "params.kl_target",
            "params.kl_horizon",
            "params.clip",
        ]);
    }
    let has_kl_loss = recipe.flag(&actor("use_kl_loss"))? == Some(true);
    draft.param("kl_coef", 0.0);
    let penalty = kl_penalty(recipe, &mut draft, has_kl_loss)?;
    advantage(recipe, &mut draft, estimator, penalty)?;
    let terms = loss(recipe, &mut draft, has_kl_loss, penalty.is_some())?;
    if estimator == Estimator::Gae
        && let Some(aggregate) = terms[0].get("aggregate")
    {
        let mut term = table([
            ("term", "regress".into()),
            ("target", "returns".into()),
            ("old", "old_value".into()),
            ("clip", "value_clip".into()),
        ]);
        term.insert("aggregate".into(), aggregate.clone());
        draft.key("update_critic", "loss", vec![term]);
    }
    draft.key("update", "loss", terms);
    recipe.explain(
        Fate::Unneeded,
        &[
            ("algorithm.kl_ctrl algorithm.kl_penalty", "the reward has no such KL penalty"),
            ("*kl_loss_coef *kl_loss_type", "`use_kl_loss` is off"),
            (
                "algorithm.gamma algorithm.lam algorithm.norm_adv_by_std_in_grpo",
                "this estimator does not read it",
            ),
        ],
    );
    Ok((draft, estimator == Estimator::Gae))
}

/// Adds the column `kl` if the reward has a KL penalty, and returns the name of its coefficient.
fn kl_penalty(
    recipe: &mut Recipe,
    draft: &mut Draft,
    has_kl_loss: bool,
) -> Result<Option<&'static str>> {
    if recipe.flag("algorithm.use_kl_in_reward")? != Some(true) {
        return Ok(None);
    }
    let estimate =
        match recipe.choice("algorithm.kl_penalty", "kl", &KL_NAMES)?.trim_end_matches('+') {
            "k1" => "old_logprob - ref_logprob",
            "abs" => "abs(old_logprob - ref_logprob)",
            "k2" => "(old_logprob - ref_logprob) ^ 2 / 2",
            _ => "min(exp(ref_logprob - old_logprob) - (ref_logprob - old_logprob) - 1, 10)",
        };
    // As in `ppo`, a difference of rounding must not become a reward.
    draft.map("kl", &format!("({estimate}) * exceeds_rounding(old_logprob - ref_logprob)"));
    draft.key("kl", "log", true);
    let coefficient = recipe.number("algorithm.kl_ctrl.kl_coef")?.unwrap_or(0.001);
    let name = if has_kl_loss { "reward_kl_coef" } else { "kl_coef" };
    draft.new_param(name, coefficient, "Weight of the KL to the reference, in the reward");
    if !recipe.choice("algorithm.kl_ctrl.type", "fixed", &[("fixed", false), ("adaptive", true)])? {
        return Ok(Some(name));
    }
    let target = recipe.number("algorithm.kl_ctrl.target_kl")?.unwrap_or(0.1);
    let horizon = recipe.count("algorithm.kl_ctrl.horizon")?.unwrap_or(10000);
    let next = format!(
        "current * (1 + clip(batch_mean(mean(kl)) / {target} - 1, -0.2, 0.2) * batch_count(mean(kl)) / {horizon})"
    );
    for (key, value) in [("op", "state"), ("initial", name), ("next", &next), ("out", "kl_penalty")]
    {
        draft.key("kl_control", key, value);
    }
    draft.key("kl_control", "log", true);
    Ok(Some("kl_penalty"))
}

/// `penalty` names the coefficient of the column `kl`, if the reward has one.
fn advantage(
    recipe: &mut Recipe,
    draft: &mut Draft,
    estimator: Estimator,
    penalty: Option<&str>,
) -> Result<()> {
    let less = |kl: &str| penalty.map_or(String::new(), |name| format!(" - {name} * {kl}"));
    let of_token = format!("at_end(reward){}", less("kl"));
    let of_response = format!("reward{}", less("sum(kl)"));
    match estimator {
        Estimator::Gae => {
            draft.key("advantage", "reward", of_token);
            draft.param("gamma", recipe.number("algorithm.gamma")?.unwrap_or(1.0));
            draft.param("lambda", recipe.number("algorithm.lam")?.unwrap_or(1.0));
        }
        Estimator::Grpo | Estimator::Rloo => {
            draft.key_if("advantage", "reward", penalty.map(|_| of_response));
            if estimator == Estimator::Rloo {
                draft.key("advantage", "baseline", "leave_one_out");
            }
            if estimator == Estimator::Rloo
                || recipe.flag("algorithm.norm_adv_by_std_in_grpo")? == Some(false)
            {
                draft.key("advantage", "scale", "none");
            }
        }
        Estimator::Remax => {
            draft.key_if(
                "advantage",
                "value",
                penalty.map(|_| format!("reward - baseline{}", less("tail(kl)"))),
            );
        }
        Estimator::ReinforcePlusPlus => {
            draft.key("returns", "op", "scan");
            draft.key("returns", "value", format!("where(known(reward), {of_token}, nan)"));
            draft.key("returns", "discount", recipe.number("algorithm.gamma")?.unwrap_or(1.0));
            draft.key("returns", "out", "returns");
            draft.map("advantage", "fill(whiten(returns), 0)");
        }
        Estimator::ReinforcePlusPlusBaseline => {
            draft.map("returns", &of_response);
            // The last product gives each token a value, so that tokens are what is whitened.
            draft.map(
                "advantage",
                "fill(whiten((returns - group_mean(returns)) * known(old_logprob)), 0)",
            );
        }
        Estimator::Opo => {
            draft.map("returns", &of_response);
            draft.map("advantage", "fill(returns - group_sum(returns * count(old_logprob)) / group_sum(known(returns) * count(old_logprob)), 0)");
        }
    }
    Ok(())
}

fn loss(
    recipe: &mut Recipe,
    draft: &mut Draft,
    has_kl_loss: bool,
    has_penalty: bool,
) -> Result<Vec<Table>> {
    let clip = recipe.number(&actor("clip_ratio"))?.unwrap_or(0.2);
    let mut pg = table([
        ("term", "pg".into()),
        ("advantage", "advantage".into()),
        ("behavior", "old_logprob".into()),
    ]);
    // Both bounds have defaults of their own, so `clip_ratio` counts only for one that is null.
    for (key, setting) in [("clip", "clip_ratio_low"), ("clip_high", "clip_ratio_high")] {
        let default = if recipe.peek(&actor(setting)).is_some() { clip } else { 0.2 };
        pg.insert(key.into(), recipe.number(&actor(setting))?.unwrap_or(default).into());
    }
    if clip != 0.2 && pg["clip"] != clip.into() {
        recipe.note(
            &actor("clip_ratio"),
            Fate::Unneeded,
            "`clip_ratio_low` and `clip_ratio_high` override it, even at their defaults",
        );
    }
    let modes = ["vanilla", "gspo", "cispo"].map(|mode| (mode, mode));
    let mode = recipe.choice(&actor("policy_loss.loss_mode"), "vanilla", &modes)?;
    match mode {
        "gspo" => pg.insert("ratio".into(), "sequence_mean".into()),
        "cispo" => pg.insert("clipping".into(), "weight".into()),
        _ => pg.insert(
            "dual_clip".into(),
            recipe.number(&actor("clip_ratio_c"))?.unwrap_or(3.0).into(),
        ),
    };
    recipe.explain(Fate::Unneeded, &[("*clip_ratio_c", "this loss has no dual clip")]);

    let mut terms = vec![pg];
    // With no KL at all, the term's weight is 0 and the reference is not loaded.
    if has_kl_loss || !has_penalty {
        let mut kl = table([
            ("term", "kl".into()),
            ("reference", "ref_logprob".into()),
            ("weight", "kl_coef".into()),
        ]);
        if has_kl_loss {
            draft.param("kl_coef", recipe.number(&actor("kl_loss_coef"))?.unwrap_or(0.001));
            kl.insert(
                "estimator".into(),
                recipe.choice(&actor("kl_loss_type"), "low_var_kl", &KL_NAMES)?.into(),
            );
        }
        terms.push(kl);
    }
    let entropy = recipe.number(&actor("entropy_coeff"))?.filter(|weight| *weight != 0.0);
    terms.extend(
        entropy.map(|weight| table([("term", "entropy".into()), ("weight", weight.into())])),
    );
    aggregate(recipe, &mut terms)?;
    if mode == "gspo" {
        terms[0].insert("aggregate".into(), "sequence_mean".into());
    }
    Ok(terms)
}

fn aggregate(recipe: &mut Recipe, terms: &mut [Table]) -> Result<()> {
    let modes = [
        ("token-mean", None),
        ("seq-mean-token-mean", Some(("sequence_mean", false))),
        ("seq-mean-token-sum", Some(("sequence_sum", false))),
        ("seq-mean-token-sum-norm", Some(("sequence_sum", true))),
    ];
    let key = actor("loss_agg_mode");
    let Some((aggregate, is_divided)) = recipe.choice(&key, "token-mean", &modes)? else {
        return Ok(());
    };
    if is_divided {
        recipe.note(&key, Fate::Changed, "as in Dr. GRPO, it is the mean over responses of each one's sum, divided by `max_new_tokens`");
    }
    for term in terms {
        term.insert("aggregate".into(), aggregate.into());
        if is_divided {
            let weight = term
                .get("weight")
                .map_or("1".into(), |own| own.as_str().map_or(own.to_string(), str::to_owned));
            term.insert("weight".into(), format!("{weight} / max_new_tokens").into());
        }
    }
    Ok(())
}
