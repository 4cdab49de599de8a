//! The typed DSL, against the checker and against graph files.

use rollgraph_graph::{Checked, Graph};
use rollgraph_graphs::{GRAPHS, graph, registry};
use rollgraph_operators::typed::*;

fn check(graph: &Builder) -> Checked {
    graph.finish().check(registry().signatures()).unwrap()
}

/// Holds the level in the type of `value` equal to the one that the checker works out.
#[track_caller]
fn assert_level<X: IntoExpr>(graph: &Builder, value: X) {
    let column = graph.map(&format!("at_{}", graph.finish().to_toml().len()), value);
    assert_eq!(check(graph).column(column.name()).unwrap().level, X::Level::LEVEL);
}

macro_rules! assert_levels {
    ($graph:expr; $($value:expr),* $(,)?) => {
        $(assert_level($graph, $value);)*
    };
}

#[test]
fn the_types_of_expressions_have_the_levels_that_the_checker_finds() {
    let graph = &Builder::new("");
    let prompts = graph.prompts(2);
    let rollouts = prompts.generate(&graph.model("actor", Actor));
    let c = &graph.param("c", 0.5, "");
    let s = &step();
    let p = &prompts.random();
    let r = &rollouts.score();
    let t = &rollouts.old_logprob();
    assert_levels!(graph;
        c + c, c + s, c + p, c + r, c + t, s - c, s - s, s - p, s - r, s - t,
        p * c, p * s, p * p, p * r, p * t, r / c, r / s, r / p, r / r, r / t,
        t + c, t + s, t + p, t + r, t + t, -r, 2.0 * p, t / 2,
        exp(p), log(p), sqrt(p), abs(r), floor(r), cos(r), tanh(t), sigmoid(t), logsigmoid(t),
        detach(t), known(r), not(s), min(p, r), max(t, p), fill(r, 0), pow(p, t),
        lt(p, r), le(p, r), gt(p, r), ge(p, r), eq(p, r), ne(p, r), and(p, r), or(p, r),
        clip(p, 0, r), if_else(p, t, r), at_end(r) + t, at_end(p) + t, whiten(t), batch_rank(p),
        sum(t), mean(t), std(t), token_min(t), token_max(t), count(t), first(t), last(t),
        quantile(t, c), exceeds_rounding(t), position(t), tail(t), count(1) + sum(t),
        group_sum(r), group_mean(r), group_std(r), group_min(r), group_max(r), group_count(r),
        group_quantile(r, 0.5), nth(r, 0), group_position(r), group_rank(r), group_tail(r),
        batch_sum(t), batch_mean(r), batch_std(p), batch_min(t), batch_max(t), batch_count(t),
        batch_quantile(t, 0.5),
    );
}

#[test]
fn every_operator_can_be_added_twice_and_gives_the_level_of_its_type() {
    let graph = &Builder::new("");
    let actor = graph.model("actor", Actor);
    let twin = graph.model("twin", Actor).source(graph.param("twin_source", "", ""));
    let critic = graph.model("critic", Critic);
    let rater = graph.model("rater", Reward).outputs(2);
    for round in ["first", "second"] {
        let name = |stem: &str| format!("{stem}_{round}");
        let prompts = graph.prompts(2);
        let rendered = prompts.render("{{ prompt }} {{ n }}").number("n", prompts.random());
        let rollouts = rendered.generate(&actor).samples(2);
        let reward = rollouts.score();
        let prefixes = rollouts.select(&reward).branch(1.0);
        let forks = prefixes.rewrite().prompt("{{ n }}").number("n", 1).generate(&twin);
        let replay = prompts.buffer(&rollouts, &reward).prefer(op::BufferPrefer::Best);
        let tree = rollouts.tree(&reward);
        let spans = rollouts.segment("\n");
        let episodes = prompts.mask_images().interact(&actor, "doors");
        let advantage = rollouts.values(&critic).gae(at_end(&reward));
        assert_levels!(graph;
            &reward, reward.advantage(), rollouts.logprob(&twin), &advantage, advantage.returns(),
            rollouts.join(&forks, forks.score()), prefixes.cut(), replay.replay_logprob(),
            replay.replay_age(), &tree, tree.leaves(), &spans, spans.span_end(),
            episodes.action(), episodes.success(), prompts.field("level"), prompts.random(),
            rollouts.unfold().in_reply(), rollouts.mismatch().score(),
            rollouts.pair(&reward).merge(&replay).score(),
            rollouts.head(&name("rating"), &rater, last(value())),
            rollouts.head(&name("entropies"), &actor, token_entropy()),
            tree.reduce(&name("by_span"), op::ReduceWith::Last, &spans),
            reward.scan(&name("to_go"), 0.9),
            graph.state(&name("clock"), &name("time"), 0, |time| time + 1),
            prompts.keyed_state(&name("visit"), &name("visits"), 0, |visits| visits + 1) * &reward,
            rollouts.align(&actor, pg(&advantage)).against(nll()),
            rollouts.fine_tune(&actor, &replay, 1e-3),
            graph.labelled(2).label(), graph.pairs(2).score(), graph.demonstrations(2).score(),
        );
        let loss =
            pg(&advantage) + kl(&tree).estimator(op::KlEstimator::K3Plus) + entropy() + nll();
        let loss = loss + prefer(sum(logprob())) + minimize(logprob()) + metric("seen", &reward);
        let update = actor.update(&rollouts, loss + regress(&tree).prediction(logprob()), 1e-6);
        let others = [twin.blend(&actor, 0.5).as_node(), twin.swap(&actor).as_node()];
        graph.phase(&[update.as_node()]).first(2);
        graph.phase(&others).period(2);
        let again = prompts.generate(&actor);
        assert_level(graph, graph.repeat(&[again.as_node()], 0, 2));
    }
    let used: Vec<String> = check(graph).nodes().iter().map(|node| node.op.clone()).collect();
    for operator in registry().signatures().iter().filter(|operator| operator.name() != "phase") {
        assert!(used.iter().any(|op| op == operator.name()), "no call adds `{}`", operator.name());
    }
    assert_eq!(Graph::from_toml(&graph.finish().to_toml(), "").unwrap(), graph.finish());
}

#[test]
fn an_extension_in_rust_equals_the_one_in_toml() -> rollgraph_error::Result<()> {
    let builder = Builder::extend("Brief", &graph("grpo")?, &registry())?;
    builder.set_default(&builder.inherit::<Param<f64>>("lr")?, 1e-5);
    builder.set_default(&params::LORA_RANK, 8);
    builder.inherit::<Model<Actor>>("actor")?.source("$literal");
    let rollouts: Node<op::Generate> = builder.inherit("generate")?;
    let reward: Numbers<PerSample> = builder.inherit("reward")?;
    let brief = builder.map("brief", reward - 0.01 * count(rollouts.old_logprob()));
    builder.inherit::<Node<op::Advantage>>("advantage")?.reward(brief);
    let advantage: Numbers<PerSample> = builder.inherit("advantage")?;
    builder.inherit::<Node<op::Update>>("update")?.loss(pg(advantage)).add_loss(entropy());
    let mut extended = builder.finish();
    extended.remove("nodes.reference")?;

    let text = r#"
        extends = "grpo"
        description = "Brief"
        remove = "nodes.reference"
        params = { lr = 1e-5, lora_rank = 8 }
        models.actor.source = "$$literal"
        [nodes]
        advantage = { reward = "brief" }
        update = { loss = [{ term = "pg", advantage = "advantage" }, { term = "entropy" }] }
        brief = { op = "map", value = "reward - 0.01 * count(old_logprob)", out = "brief" }
    "#;
    assert_eq!(extended, Graph::from_toml_with(text, "brief.toml", GRAPHS)?);
    let checked = extended.check(registry().signatures())?;
    assert_eq!(checked.models()[0].source.as_deref(), Some("$literal"));
    Ok(())
}

#[test]
fn a_new_column_keeps_clear_of_inherited_ones() {
    let builder = Builder::extend("", &graph("grpo").unwrap(), &registry()).unwrap();
    let examples = builder.demonstrations(2);
    let logprob = examples.logprob(&builder.inherit::<Model<Reference>>("reference").unwrap());
    assert_eq!([examples.name(), logprob.name()], ["response_2", "ref_logprob_2"]);
    check(&builder);
}

#[test]
fn inheriting_under_a_wrong_name_or_type_is_refused_at_its_line() {
    fn refusal<T: Inherit>(graph: &Builder, name: &str) -> String {
        graph.inherit::<T>(name).err().unwrap().to_string()
    }
    let ppo = &Builder::extend("", &graph("ppo").unwrap(), &registry()).unwrap();
    for (error, cause) in [
        (refusal::<Numbers<PerToken>>(ppo, "reward"), "per sample, not numbers per token"),
        (refusal::<Numbers<PerSample>>(ppo, "rewrd"), "did you mean `reward`?"),
        (refusal::<Sequences>(ppo, "prompt"), "holds prompts, not sequences"),
        (refusal::<Prompts>(ppo, "response"), "holds sequences, not prompts"),
        (refusal::<Model<Critic>>(ppo, "actor"), "has the role `actor`, not `critic`"),
        (refusal::<Model<Critic>>(ppo, "critc"), "did you mean `critic`?"),
        (refusal::<Param<i64>>(ppo, "lr"), "not an integer"),
        (refusal::<Param<f64>>(ppo, "gama"), "did you mean `gamma`?"),
        (refusal::<Node<op::Advantage>>(ppo, "advantage"), "runs `gae`, not `advantage`"),
        (refusal::<Node<op::Update>>(ppo, "updte"), "did you mean `update`?"),
        (refusal::<Sequences>(&Builder::new(""), "response"), "`Builder::extend`"),
    ] {
        assert!(error.contains(cause) && error.contains(file!()), "{error}");
    }
}

#[test]
fn what_types_cannot_rule_out_is_reported_at_the_line_that_did_it() {
    type Mistake = fn(Sequences<op::Generate>, &Builder) -> u32;
    let mistakes: [Mistake; 5] = [
        |rollouts, _| (rollouts.top_p(2.0), line!()).1,
        |_, graph| (graph.prompts(0), line!()).1,
        |rollouts, _| (rollouts.custom("mine", "no_such_operator"), line!()).1,
        |rollouts, graph| (graph.map("both", rollouts.score() + graph.pairs(1).score()), line!()).1,
        |own, graph| (graph.model("b", Actor).update(&own, pg(1).clip(-1), 1), line!()).1,
    ];
    for mistake in mistakes {
        let graph = Builder::new("");
        let rollouts = graph.prompts(2).generate(&graph.model("actor", Actor));
        let place = format!("{}:{}:", file!(), mistake(rollouts, &graph));
        let error = graph.finish().check(registry().signatures()).unwrap_err().to_string();
        assert!(error.contains(&place), "{error}");
    }
}
