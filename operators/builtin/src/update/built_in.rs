//! The built-in loss terms: the keys of each, and its loss as an expression over those keys.

use rollgraph_error::{Error, Result};
use rollgraph_graph::{Args, Key, Level, Signature};

use super::formula::{Formula, column_key, model_key, non_negative_key};
use super::{divergence, policy};

pub(super) fn signatures() -> [Signature; 9] {
    let estimators = &["k1", "k2", "k3", "k1+", "k3+", "abs"];
    let links = &["sigmoid", "hinge", "squared", "softmax", "ranking"];
    let link = "The loss function. `sigmoid` (Bradley-Terry), `hinge` and `squared` take the \
        first response's lead over the second; `softmax` prefers the first to all others; \
        `ranking` (Plackett-Luce) prefers each to all later ones";
    let prediction = "The prediction to fit to `target`; by default, a critic's `value`";
    let error = "The loss function: half the squared error, or the binary cross-entropy of a \
        logit and a probability";
    [
        policy::signature(),
        Signature::new("kl", "A KL penalty: the KL divergence from a reference model")
            .key(column_key("reference", "The reference model's log-probs"))
            .key(
                Key::choice(
                    "estimator",
                    "The KL estimator; those with `+` keep their value and take k2's gradient",
                    estimators,
                )
                .default("k3"),
            )
            .key(
                column_key(
                    "old",
                    "Old log-probs: the estimate is multiplied by the importance ratio to them",
                )
                .optional(),
            ),
        divergence::signature(),
        Signature::new(
            "entropy",
            "An entropy bonus or, given `target`, a penalty on the distance from that entropy",
        )
        .key(
            Key::expr("target", "The mean entropy that each response should have", Level::Sample)
                .optional(),
        )
        .key(
            Key::expr("band", "There is no loss within this distance of `target`", Level::Sample)
                .default(0.0),
        ),
        Signature::new("nll", "The negative log-likelihood"),
        Signature::new(
            "prefer",
            "A preference loss: prefers each prompt's first (chosen) response to the later \
             (rejected) ones",
        )
        .key(model_key("score", "Each response's score", Level::Sample).exact())
        .key(
            Key::expr("margin", "Subtracted from the first response's score", Level::Prompt)
                .default(0.0),
        )
        .key(Key::choice("link", link, links).default("sigmoid"))
        .key(
            Key::expr(
                "smoothing",
                "Label smoothing: the probability that a pair is in the wrong order",
                Level::Prompt,
            )
            .optional(),
        ),
        Signature::new("regress", "A regression loss, such as a critic's value loss")
            .key(column_key("target", "The regression target; rows with no value are left out"))
            .key(model_key("prediction", prediction, Level::Token).optional())
            .key(Key::choice("link", error, &["squared", "cross_entropy"]).default("squared"))
            .key(column_key("old", "The old predictions, for value clipping").optional())
            .key(
                non_negative_key("clip", "Value clipping: predictions are clipped to `old` ± this")
                    .default(0.2),
            ),
        Signature::new("minimize", "Minimises any expression, differentiated as it is written")
            .key(model_key("value", "The expression to minimise", Level::Token)),
        Signature::new("metric", "Logs the mean of an expression, and adds nothing to the loss")
            .key(Key::text("name", "The metric's name"))
            .key(model_key("value", "The expression to log", Level::Token)),
    ]
}

/// The formula of the built-in term `name`. In a formula, `expression` stands for the key `value`.
pub(super) fn formula(name: &str, args: &Args) -> Result<Formula> {
    let any_level = || args.level("value").map(|level| level.max(Level::Prompt));
    Ok(match name {
        "pg" => policy::formula(args)?,
        "kl" => kl(args)?,
        "divergence" => Formula::new("divergence", Level::Token).metric("divergence", "divergence"),
        "entropy" if args.has("target") => {
            Formula::new("max(abs(mean(entropy) - target) - band, 0)", Level::Sample)
        }
        "entropy" => Formula::new("-entropy", Level::Token),
        "nll" => Formula::new("-logprob", Level::Token),
        "prefer" => prefer(args)?,
        "regress" => regress(args)?,
        "metric" => Formula::new("0", any_level()?).metric(metric_name(args)?, "expression"),
        _ => Formula::new("expression", any_level()?),
    })
}

fn kl(args: &Args) -> Result<Formula> {
    // Clamped before the exponential: after it, the gradient would be infinity times zero.
    let gap = "clip(reference - logprob, -20, 20)";
    let estimator = args.text("estimator")?;
    let k2 = "(logprob - reference) ^ 2 / 2";
    let mut estimate = match estimator.trim_end_matches('+') {
        "k1" => "logprob - reference".to_owned(),
        "k2" => k2.to_owned(),
        "abs" => "abs(logprob - reference)".to_owned(),
        _ => format!("exp({gap}) - {gap} - 1"),
    };
    if estimator.ends_with('+') {
        estimate = format!("{k2} - detach({k2}) + detach({estimate})");
    }
    if args.has("old") {
        estimate = format!("({estimate}) * exp(clip(logprob - old, -20, 20))");
    }
    // Two layouts of the same weights differ by rounding. With no other gradient, Adam would make a
    // full step of that one. The gradient of k1 does not depend on the difference.
    let loss = match estimator {
        "k1" => estimate.clone(),
        _ => format!("where(exceeds_rounding(logprob - reference), {estimate}, 0)"),
    };
    Ok(Formula::new(loss, Level::Token).metric("kl", estimate))
}

fn prefer(args: &Args) -> Result<Formula> {
    let link = args.text("link")?;
    let is_listwise = matches!(link, "softmax" | "ranking");
    if is_listwise && args.has("smoothing") {
        return Err(Error::input(format!("`smoothing` is for pairs, not for the link `{link}`"))
            .at(args.place("smoothing"))
            .hint("leave it out"));
    }
    let lead = match is_listwise {
        true => "(nth(score, 0) - group_max(where(group_position(0) > 0, score, nan)))",
        false => "(nth(score, 0) - nth(score, 1))",
    };
    let of_lead = |lead: &str| match link {
        "hinge" => format!("max(1 - ({lead} - margin), 0)"),
        "squared" => format!("({lead} - margin) ^ 2"),
        _ => format!("-logsigmoid({lead} - margin)"),
    };
    // Logits are relative to the group's best, so that no exponential overflows, and none quite
    // vanishes.
    let shifted = "(score - margin * (group_position(0) == 0))";
    let logit = format!("({shifted} - detach(group_max({shifted})))");
    let each = format!("log(group_tail(exp(max({logit}, -700)))) - {logit}");
    let loss = match link {
        "softmax" => format!("nth({each}, 0)"),
        "ranking" => format!("group_sum({each})"),
        _ if args.has("smoothing") => {
            let kept = of_lead(lead);
            let flipped = of_lead(&format!("-{lead}"));
            format!("(1 - smoothing) * {kept} + smoothing * {flipped}")
        }
        _ => of_lead(lead),
    };
    let formula = Formula::new(loss, Level::Prompt).metric("accuracy", format!("{lead} > 0"));
    Ok(formula.metric("margin", lead))
}

fn regress(args: &Args) -> Result<Formula> {
    let (prediction, level) = match args.has("prediction") {
        true => ("prediction", args.level("prediction")?),
        false => ("value", Level::Token),
    };
    let old_level = args.level("old").unwrap_or(Level::Step);
    let level = level.max(args.level("target")?).max(old_level).max(Level::Prompt);
    let is_squared = args.text("link")? == "squared";
    let error = |of: &str| match is_squared {
        true => format!("({of} - target) ^ 2 / 2"),
        false => format!("-target * logsigmoid({of}) - (1 - target) * logsigmoid(-{of})"),
    };
    let mut loss = error(prediction);
    if args.has("old") {
        let clamped = error(&format!("clip({prediction}, old - clip, old + clip)"));
        loss = format!("max({loss}, {clamped})");
    }
    Ok(match is_squared {
        true => Formula::new(loss, level).metric("value", prediction),
        false => Formula::new(loss, level)
            .metric("accuracy", format!("({prediction} > 0) == (target > 0.5)")),
    })
}

fn metric_name(args: &Args) -> Result<&str> {
    let name = args.text("name")?;
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_/".contains(c));
    if is_plain && !["", "step", "loss", "grad_norm", "lr"].contains(&name) {
        return Ok(name);
    }
    Err(Error::input(format!("`{name}` cannot name a metric"))
        .at(args.place("name"))
        .hint("use letters, digits, `_` and `/`, and no name that `update` logs itself"))
}
