//! What a graph that passes its checks resolves to.

use rollgraph_graph::{Checked, Graph, Kind, Level, Role, Spread};

use crate::toy::{GRAPH, check, operators};

fn names(checked: &Checked) -> Vec<&str> {
    checked.nodes().iter().map(|node| node.name.as_str()).collect()
}

#[test]
fn keys_are_resolved() -> rollgraph_error::Result<()> {
    let checked = check(GRAPH)?;
    let [data, generate, .., update] = checked.nodes() else { panic!() };
    assert!(data.args.bool("shuffle")? && !data.args.has("template"));
    assert_eq!(generate.args.integer("samples")?, 8);
    assert_eq!(generate.args.text("mode")?, "fast");
    assert_eq!(generate.args.column("prompts")?, "prompt");
    assert_eq!(generate.outputs[1], ("logprob".into(), "old".into()));
    assert_eq!(generate.args.place("samples"), "toy.toml:26:1");

    assert_eq!(update.model.as_deref(), Some("actor"));
    assert_eq!((update.trains, update.spread), (true, Spread::Groups));
    assert_eq!(update.inputs, ["reply", "advantage", "old", "ref"]);
    let [pg, kl] = update.args.terms("loss")? else { panic!() };
    assert_eq!((pg.args.number("weight")?, kl.args.number("weight")?), (1.0, 0.04));
    assert_eq!(pg.args.level("advantage")?, Level::Sample);
    assert_eq!(pg.args.level("ratio")?, Level::Token);

    let frozen = &checked.models()[1];
    assert_eq!((frozen.role, frozen.source.as_deref()), (Role::Reference, Some("toy/base")));
    Ok(())
}

#[test]
fn a_wrong_getter_is_an_error() {
    let checked = check(GRAPH).unwrap();
    let args = &checked.nodes()[0].args;
    for (key, cause) in [("shuffle", "not text"), ("template", "not set"), ("x", "not declared")] {
        assert!(args.text(key).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn columns_have_a_type_and_a_set_of_samples() {
    let extra = "[nodes.x]\nop = 'map'\nvalue = 'group_std(reward) * step'";
    let checked = check(&[GRAPH, extra].concat()).unwrap();
    for (name, expected) in [
        ("prompt", (0, Kind::Prompts, Level::Prompt, None)),
        ("reply", (1, Kind::Sequences, Level::Sample, Some("reply"))),
        ("old", (1, Kind::Number, Level::Token, Some("reply"))),
        ("advantage", (4, Kind::Number, Level::Sample, Some("reply"))),
        ("value", (6, Kind::Number, Level::Prompt, None)),
    ] {
        let column = checked.column(name).unwrap();
        assert_eq!(
            (column.producer, column.kind, column.level, column.samples.as_deref()),
            expected
        );
    }
    assert_eq!(checked.nodes()[6].inputs, ["reward"]);
}

#[test]
fn nodes_follow_their_inputs_and_then_the_file() {
    let early = "[nodes.early]\nop = 'map'\nvalue = 'reward'\n[nodes.data]";
    let checked = check(&GRAPH.replace("[nodes.data]", early)).unwrap();
    let order = ["data", "generate", "score", "early", "reference", "center", "update"];
    assert_eq!(names(&checked), order);
    assert_eq!(checked.nodes()[3].control.needs, ["score"]);
}

#[test]
fn a_term_of_weight_zero_reads_nothing() {
    let mut graph = Graph::from_toml(GRAPH, "toy.toml").unwrap();
    graph.set("kl_coef", "0").unwrap();
    let checked = graph.check(&operators()).unwrap();
    let update = &checked.nodes()[5];
    assert_eq!(update.args.terms("loss").unwrap().len(), 1);
    assert_eq!(update.inputs, ["reply", "advantage", "old"]);
    assert_eq!(update.control.needs, ["center", "generate"]);
}

#[test]
fn a_sequences_key_gives_terms_their_lengths() {
    check(&GRAPH.replace("advantage = \"advantage\"", "advantage = 'at_end(reward)'")).unwrap();
}

#[test]
fn text_comes_from_a_param_only_after_one_dollar() {
    for (written, meant) in [("$mode", "fast"), ("$$mode", "$mode"), ("$5", "$5"), ("$$", "$$")] {
        let text = GRAPH.replace("shuffle = \"shuffle\"", &format!("template = '{written}'"));
        assert_eq!(check(&text).unwrap().nodes()[0].args.text("template").unwrap(), meant);
    }
    let text =
        GRAPH.replace("toy/base", "$base").replace("[params]", "[params]\nbase.default = ''");
    assert_eq!(check(&text).unwrap().models()[1].source, None);
}

#[test]
fn set_reads_the_type_of_the_default() {
    for (name, text, expected) in [
        ("lr", "1", Ok("1.0")),
        ("group", "1e3", Ok("1000")),
        ("shuffle", "False", Ok("false")),
        ("mode", "7", Ok("\"7\"")),
        ("group", "2.5", Err("takes an integer, not `2.5`")),
        ("group", "1e30", Err("takes an integer")),
        ("lr", "nan", Err("takes a number")),
        ("shuffle", "yes", Err("`true` or `false`")),
        ("klcoef", "0", Err("did you mean `kl_coef`?")),
    ] {
        let mut graph = Graph::from_toml(GRAPH, "toy.toml").unwrap();
        match (graph.set(name, text), expected) {
            (Ok(()), Ok(value)) => {
                let param = graph.params().iter().find(|param| param.name == name).unwrap();
                assert_eq!(param.value.to_string(), value);
            }
            (Err(error), Err(cause)) => assert!(error.to_string().contains(cause), "{error}"),
            (found, _) => panic!("{name}={text}: {found:?}"),
        }
    }
}

#[test]
fn a_checked_graph_can_be_shared_between_threads() {
    fn shareable<T: Clone + Send + Sync>() {}
    shareable::<Checked>();
}
