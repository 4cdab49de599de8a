//! Graphs that extend others.

use std::fs;

use rollgraph_graph::Graph;
use tempfile::TempDir;

use crate::toy::{GRAPH, operators};

const BASE: &str = r#"
description = "Base"
task = { model = "m", reward = "r" }
params = { rate = { default = 0.5, help = "Rate" }, gone = { default = 1 } }
models = { actor = { role = "actor" }, frozen = { role = "reference" } }
nodes.a = { op = "x", one = 1, two = 2, out = { first = "p", second = "q" } }
nodes.b = { op = "x", one = 1 }
nodes.c = { op = "x", one = 1, two = 2 }
nodes.d = { op = "x" }
"#;

fn extend(text: &str) -> rollgraph_error::Result<Graph> {
    Graph::from_toml_with(text, "mine.toml", &[("base", BASE), ("toy", GRAPH)])
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("parts")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

#[test]
fn a_variant_states_only_what_differs() {
    let variant = r#"
        extends = "base"
        remove = ["params.gone", "nodes.d", "nodes.c.two", "task.reward"]
        task.data = "d"
        params = { rate = 1, more = { default = true } }
        models.frozen = { source = "other" }
        nodes.a = { two = 3, three = 3, out = { second = "r" } }
        nodes.b = { op = "y", four = 4 }
        nodes.before_c = { op = "z" }
        nodes.c = {}
        nodes.at_the_end = { op = "z" }
    "#;
    let whole = r#"
        description = "Base"
        task = { model = "m", data = "d" }
        params = { rate = { default = 1.0, help = "Rate" }, more = { default = true } }
        models = { actor = { role = "actor" }, frozen = { role = "reference", source = "other" } }
        nodes.a = { op = "x", one = 1, two = 3, three = 3, out = { first = "p", second = "r" } }
        nodes.b = { op = "y", four = 4 }
        nodes.before_c = { op = "z" }
        nodes.c = { op = "x", one = 1 }
        nodes.at_the_end = { op = "z" }
    "#;
    let graph = extend(variant).unwrap();
    assert_eq!(graph, Graph::from_toml(whole, "").unwrap());
    assert_eq!(Graph::from_toml(&graph.to_toml(), "").unwrap(), graph, "it needs no base now");
}

#[test]
fn files_are_found_from_their_own_folder_and_a_shared_base_counts_once() {
    let folder = folder(&[
        ("base.toml", BASE),
        ("parts/left.toml", "extends = '../base.toml'\nparams.rate = 0.25\nnodes.a.one = 5"),
        ("parts/right.toml", "extends = './../base.toml'\nnodes.a.one = 6"),
        ("parts/patch.toml", "nodes.a.two = 7"),
        ("mine.toml", "extends = ['parts/left.toml', 'parts/right.toml', 'parts/patch.toml']"),
    ]);
    let whole =
        BASE.replace("0.5", "0.25").replace("one = 1, two = 2, out", "one = 6, two = 7, out");
    let graph = Graph::read(&folder.path().join("mine.toml"), &[]).unwrap();
    assert_eq!(graph, Graph::from_toml(&whole, "").unwrap());
}

#[test]
#[rustfmt::skip]
fn mistakes_are_placed_in_the_file_that_made_them() {
    for (text, cause, place, hint) in [
        ("extends = 'bas'", "unknown built-in graph `bas`", "1:1", "`base`"),
        ("extends = ['base', 3]", "must be a string", "1:20", "quotes"),
        ("extends = 'absent.toml'", "cannot read absent.toml", "1:1", "folder of its own file"),
        ("extends = '.'", "it is not a file", "1:1", "graph file"),
        ("extends = 'base'\nparams.rat = 1", "unknown inherited parameter `rat`", "2:8", "`rate`"),
        ("extends = 'base'\nparams.rate = 'x'", "`rate` must be a number", "2:8", "default ="),
        ("extends = 'toy'\n[nodes.updat]\nlr = 1", "`updat` lacks the key `op`", "2:8", "`update`"),
        ("extends = 'base'\nremove = ['nodes.e']", "unknown inherited node `e`", "2:11", "`a`"),
        ("extends = 'base'\nremove = 'nodes.b.two'", "unknown inherited key `two`", "2:1", "`one`"),
        ("extends = 'base'\nremove = ['a']", "`a` names no part", "2:11", "`nodes.NAME`"),
        ("extends = 'toy'\n[nodes.update]\nlrr = 1", "unknown key `lrr`", "3:1", "`lr`"),
    ] {
        let error = extend(text).and_then(|graph| graph.check(&operators())).unwrap_err().to_string();
        let (found, rest) = error.split_once(&format!("\n  --> mine.toml:{place}\n")).expect(&error);
        assert!(found.contains(cause) && rest.contains(hint), "{text}\n{error}");
    }
    let orphaned = extend("extends = 'toy'\nremove = ['nodes.score']").unwrap();
    let error = orphaned.check(&operators()).unwrap_err().to_string();
    assert!(error.contains("--> toy (built in):"), "{error}");
}

#[test]
fn cycles_and_endless_chains_are_refused() {
    let folder = folder(&[("a.toml", "extends = 'b.toml'"), ("b.toml", "\nextends = './a.toml'")]);
    let error = |name: &str| Graph::read(&folder.path().join(name), &[]).unwrap_err().to_string();
    let cycle = error("a.toml");
    assert!(cycle.contains("extends itself") && cycle.contains("b.toml:2:1"), "{cycle}");

    let write = |name: &str, text: String| fs::write(folder.path().join(name), text).unwrap();
    (0..20).for_each(|n| write(&format!("{n}.toml"), format!("extends = '{}.toml'", n + 1)));
    assert!(error("0.toml").contains("more than 16 deep"));

    let names: Vec<_> = (0..70).map(|n| format!("parts/{n}.toml")).collect();
    names.iter().for_each(|name| write(name, String::new()));
    write("wide.toml", format!("extends = {names:?}"));
    assert!(error("wide.toml").contains("more than 64 files"));
}
