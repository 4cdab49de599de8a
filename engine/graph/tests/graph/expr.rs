//! Worked examples of expressions.

use std::collections::HashMap;

use rollgraph_graph::Level::{self, Prompt, Sample, Step, Token};
use rollgraph_graph::{Expr, Rows, Values};

const NAN: f64 = f64::NAN;

/// Three prompts, of which one has no samples; four samples, of which one has no tokens.
fn batch() -> (Rows, HashMap<&'static str, Values>) {
    let columns = [
        ("p", Prompt, vec![10.0, 20.0, 30.0]),
        ("r", Sample, vec![1.0, NAN, 3.0, 5.0]),
        ("t", Token, vec![1.0, 2.0, 4.0, NAN, 8.0]),
    ];
    let columns = columns.map(|(name, level, data)| (name, Values { level, data }));
    (Rows { samples: vec![3, 0, 1], tokens: vec![2, 0, 2, 1] }, columns.into())
}

fn parse(text: &str) -> Expr {
    Expr::parse(text).unwrap()
}

fn assert_close(found: &[f64], expected: &[f64], text: &str) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-7 || (a.is_nan() && b.is_nan());
    let all_close = found.len() == expected.len() && found.iter().zip(expected).all(is_close);
    assert!(all_close, "{text}: {found:?}, not {expected:?}");
}

#[test]
fn values() {
    let cases: &[(&str, Level, &[f64])] = &[
        ("sum(t)", Sample, &[3.0, 0.0, 4.0, 8.0]),
        ("mean(t)", Sample, &[1.5, NAN, 4.0, 8.0]),
        ("count(t)", Sample, &[2.0, 0.0, 1.0, 1.0]),
        ("count(1)", Sample, &[2.0, 0.0, 2.0, 1.0]),
        ("last(t)", Sample, &[2.0, NAN, 4.0, 8.0]),
        ("first(t)", Sample, &[1.0, NAN, 4.0, 8.0]),
        ("token_max(t) - token_min(t) + std(t)^2", Sample, &[1.5, NAN, 0.0, 0.0]),
        ("exceeds_rounding(t * -3e-5)", Sample, &[0.0, NAN, 1.0, 1.0]),
        ("exceeds_rounding(t - 1.5)", Sample, &[1.0, NAN, 1.0, 1.0]),
        ("quantile(t, 0.25)", Sample, &[1.25, NAN, 4.0, 8.0]),
        ("group_quantile(r, 1)", Prompt, &[3.0, NAN, 5.0]),
        ("batch_quantile(t, 0.8)", Step, &[5.6]),
        ("position(t)", Token, &[0.0, 1.0, 0.0, 1.0, 0.0]),
        ("group_position(0)", Sample, &[0.0, 1.0, 2.0, 0.0]),
        ("tail(t)", Token, &[3.0, 2.0, 4.0, NAN, 8.0]),
        ("group_tail(r)", Sample, &[4.0, NAN, 3.0, 5.0]),
        ("group_rank(r)", Sample, &[1.0, NAN, 0.0, 0.0]),
        ("batch_rank(min(t, 4))", Token, &[3.0, 2.0, 0.0, NAN, 1.0]),
        ("floor(-1.5) + cos(0)", Step, &[-1.0]),
        ("at_end(r)", Token, &[0.0, 1.0, 0.0, 3.0, 5.0]),
        ("group_sum(r)", Prompt, &[4.0, 0.0, 5.0]),
        ("group_mean(r)", Prompt, &[2.0, NAN, 5.0]),
        ("group_std(r)^2", Prompt, &[2.0, 0.0, 0.0]),
        ("group_min(r)", Prompt, &[1.0, NAN, 5.0]),
        ("group_max(r)", Prompt, &[3.0, NAN, 5.0]),
        ("group_count(r)", Prompt, &[2.0, 0.0, 1.0]),
        ("nth(r, 2)", Prompt, &[3.0, NAN, NAN]),
        ("batch_sum(t)", Step, &[15.0]),
        ("batch_mean(r)", Step, &[3.0]),
        ("batch_std(r)", Step, &[2.0]),
        ("batch_min(p)", Step, &[10.0]),
        ("batch_max(t)", Step, &[8.0]),
        ("batch_count(t)", Step, &[4.0]),
        ("whiten(r)", Sample, &[-1.0, NAN, 0.0, 1.0]),
        ("p + r + t", Token, &[12.0, 13.0, 17.0, NAN, 43.0]),
        ("p + t", Token, &[11.0, 12.0, 14.0, NAN, 38.0]),
        ("min(r, 2)", Sample, &[1.0, NAN, 2.0, 2.0]),
        ("clip(2, r, 4)", Sample, &[2.0, NAN, 3.0, 4.0]),
        ("r > 1 and true", Sample, &[0.0, NAN, 1.0, 1.0]),
        ("r^0", Sample, &[1.0, NAN, 1.0, 1.0]),
        ("where(known(r), r, 7)", Sample, &[1.0, 7.0, 3.0, 5.0]),
        ("where(r - 1, 8, 7)", Sample, &[7.0, NAN, 8.0, 8.0]),
        ("fill(r, p)", Sample, &[1.0, 10.0, 3.0, 5.0]),
        ("logsigmoid(-1000) + logsigmoid(1000) + sigmoid(-1000)", Step, &[-1000.0]),
        ("-2^2 + 2^-1 + 2^3^2", Step, &[508.5]),
    ];
    let (rows, env) = batch();
    for &(text, level, data) in cases {
        let values = parse(text).eval(&rows, &|name| env.get(name)).unwrap();
        assert_eq!(values.level, level, "{text}");
        assert_close(&values.data, data, text);
    }
}

#[test]
fn gradients_at_kinks_and_gaps() {
    let cases: &[(&str, &[f64], &[f64])] = &[
        ("max(r, 3)", &[1.0, 0.0, 1.0, 1.0], &[0.0, 0.0, 0.5, 1.0]),
        ("clip(r, 1, 3)", &[1.0, 0.0, 1.0, 1.0], &[1.0, 0.0, 1.0, 0.0]),
        ("abs(r - 3)", &[1.0, 0.0, 1.0, 1.0], &[-1.0, 0.0, 0.0, 1.0]),
        ("r * detach(r)", &[1.0, 0.0, 1.0, 1.0], &[1.0, 0.0, 3.0, 5.0]),
        ("log(r - 1)", &[0.0, 0.0, 2.0, 2.0], &[0.0, 0.0, 1.0, 0.5]),
        ("fill(r * r, 0)", &[1.0; 4], &[2.0, 0.0, 6.0, 10.0]),
        ("where(r > 1, log(r - 1), 0)", &[1.0; 4], &[0.0, 0.0, 0.5, 0.25]),
        ("batch_max(min(r, 9) - 2 * (r > 4))", &[1.0], &[0.0, 0.0, 0.5, 0.5]),
        ("group_std(r)", &[0.0, 1.0, 1.0], &[0.0; 4]),
        ("whiten(r / 0)", &[0.0; 4], &[0.0; 4]),
        ("sum(r * t)", &[1.0; 4], &[3.0, 0.0, 4.0, 8.0]),
        ("p", &[1.0; 3], &[0.0; 4]),
    ];
    let (rows, env) = batch();
    for &(text, seed, expected) in cases {
        let gradient = parse(text).gradient(&rows, &|name| env.get(name), &["r"], seed).unwrap();
        assert_close(&gradient[0], expected, text);
    }
}

#[test]
fn equal_values_have_no_spread_at_all() {
    let rows = Rows { samples: vec![3], tokens: vec![] };
    let x = Values { level: Sample, data: vec![0.1; 3] };
    let expr = parse("abs(x - group_mean(x)) + group_std(x) + abs(whiten(x))");
    assert_eq!(expr.eval(&rows, &|_| Some(&x)).unwrap().data, [0.0; 3]);
}

#[test]
fn shapes_are_checked() {
    let (rows, env) = batch();
    let eval = |text: &str, samples: &[usize], tokens: &[usize]| {
        let rows = Rows { samples: samples.to_vec(), tokens: tokens.to_vec() };
        parse(text).eval(&rows, &|name| env.get(name)).map(|values| values.data.len()).ok()
    };
    assert_eq!(eval("r * t", &[], &rows.tokens), Some(5));
    assert_eq!(eval("p * r", &rows.samples, &[]), Some(4));
    assert_eq!(eval("group_mean(sum(1))", &[], &[]), Some(0));
    assert_eq!(eval("group_mean(r)", &[], &rows.tokens), None);
    assert_eq!(eval("at_end(r)", &rows.samples, &[]), None);
    assert_eq!(eval("r * t", &[4], &[5]), None);
    assert_eq!(eval("r", &[3], &[]), None);
    assert_eq!(eval("absent", &[], &[]), None);
    assert!(env["t"].broadcast(Sample, &rows).is_err());
    assert!(parse("r").gradient(&rows, &|name| env.get(name), &["r"], &[1.0]).is_err());
}

#[test]
fn printing_keeps_only_the_parentheses_that_matter() {
    for (text, printed) in [
        ("((a)+(b*c))", "a + b * c"),
        ("(a-b)-(c-d)", "a - b - (c - d)"),
        ("(-2)^(-a)", "(-2)^-a"),
        ("(a^b)^(c^d)", "(a^b)^c^d"),
        ("(not (a<b)) and (c or true)", "not a < b and (c or 1)"),
        ("(a<b)==(not c)", "(a < b) == (not c)"),
        ("max(1.0,.000001)", "max(1, 1e-6)"),
    ] {
        assert_eq!(parse(text).to_string(), printed);
    }
}

#[test]
fn questions_about_an_expression() {
    let a = parse("b + 1");
    let b = parse("a");
    assert_eq!(parse("a * b").substitute(&[("a", &a), ("b", &b)]), parse("(b + 1) * a"));
    assert_eq!(parse("b * a + b").names(), ["b", "a"]);
    assert_eq!(parse("max(1, 2) * 3").constant(), Some(6.0));
    assert_eq!((parse("0 * a").constant(), parse("sum(1)").constant()), (None, None));
    assert!(parse("group_position(0)").needs_groups() && !parse("tail(a)").needs_groups());
}
