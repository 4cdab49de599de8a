//! Putting each node after those that it reads.

use rollgraph_error::{Error, Result};

use super::control::Controlled;
use super::reads;
use super::scope::Scope;
use crate::args::Args;
use crate::key::Key;
use crate::name::Place;

/// A node or, if it has late keys, one of its two halves.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Part {
    /// In the order written.
    pub node: usize,
    pub late: bool,
}

impl Part {
    pub(super) fn name(self, scope: &Scope) -> String {
        format!("{}{}", scope.nodes[self.node].spec.name, if self.late { ".next" } else { "" })
    }
}

/// A part's wait for another.
#[derive(Clone, Copy)]
struct Edge<'a> {
    before: usize,
    /// The column that it waits for, unless it waits because it is controlled.
    reading: Option<(&'a str, &'a Place)>,
}

/// The parts in topological order, with ties in the order written and each repeat in one piece.
/// With each, the parts that control it.
///
/// Terms of weight 0 still count here, so that no param can change the order or hide a cycle.
pub(super) fn sort(
    scope: &Scope,
    args: &[Args],
    controlled: &[Controlled],
) -> Result<Vec<(Part, Vec<Part>)>> {
    let parts = parts(scope, controlled);
    let edges = edges(scope, args, controlled, &parts);
    let (mut order, mut open) = (vec![], None);
    let mut is_placed = vec![false; edges.len()];
    while let Some(waiting) = is_placed.iter().position(|placed| !placed) {
        let blocker = |part: usize| edges[part].iter().find(|edge| !is_placed[edge.before]);
        let may_follow =
            |part: &usize| open.is_none() || controlled[parts[*part].node].repeat == open;
        let mut left = (waiting..edges.len()).filter(|part| !is_placed[*part]).filter(may_follow);
        let Some(next) = left.clone().find(|part| blocker(*part).is_none()) else {
            return Err(cycle(scope, &parts, left.next().unwrap_or(waiting), blocker));
        };
        let part = parts[next];
        if controlled[part.node].repeat == Some(part.node) {
            open = (!part.late).then_some(part.node);
        }
        is_placed[next] = true;
        let controls = edges[next].iter().filter(|edge| edge.reading.is_none());
        order.push((part, controls.map(|edge| parts[edge.before]).collect()));
    }
    Ok(order)
}

/// In the order written, but a repeat stands where its first member does.
fn parts(scope: &Scope, controlled: &[Controlled]) -> Vec<Part> {
    let halves = |node: usize| {
        let has_late = scope.nodes[node].signature.keys().iter().any(Key::is_late);
        [false, true]
            .into_iter()
            .take(1 + usize::from(has_late))
            .map(move |late| Part { node, late })
    };
    let running = (0..controlled.len()).filter(|node| !controlled[*node].is_phase);
    let mut parts: Vec<Part> = running.flat_map(halves).collect();
    parts.sort_by_key(|part| {
        controlled.iter().position(|other| other.repeat == Some(part.node)).unwrap_or(part.node)
    });
    parts
}

fn edges<'a>(
    scope: &Scope,
    args: &'a [Args],
    controlled: &[Controlled],
    parts: &[Part],
) -> Vec<Vec<Edge<'a>>> {
    let mut indices = vec![[0; 2]; controlled.len()];
    for (index, part) in parts.iter().enumerate() {
        indices[part.node][usize::from(part.late)] = index;
    }
    let mut edges = vec![vec![]; parts.len()];
    for (index, &Part { node, late }) in parts.iter().enumerate() {
        let (own, control) = (controlled[node].repeat, |before| Edge { before, reading: None });
        for (column, place) in
            reads(scope.nodes[node].signature, &args[node], |k| k.is_late() == late)
        {
            let (producer, reading) = (scope.columns[column].0, Some((column, place)));
            let theirs = controlled[producer].repeat;
            edges[index].push(Edge { before: indices[producer][0], reading });
            if theirs != own {
                // From outside, a repeat's columns are whole only after its last round.
                let before = theirs.map_or(indices[producer][0], |repeat| indices[repeat][1]);
                edges[index].extend(theirs.map(|_| control(before)));
                own.iter().for_each(|own| edges[indices[*own][0]].push(Edge { before, reading }));
            }
        }
        edges[index].extend(late.then(|| control(indices[node][0])));
        if let Some([opener, closer]) = own.filter(|own| *own != node).map(|own| indices[own]) {
            edges[index].push(control(opener));
            edges[closer].push(control(index));
        }
    }
    edges
}

/// Every part left waits for another, so following the waits from `start` must come full circle.
fn cycle<'a>(
    scope: &Scope,
    parts: &[Part],
    start: usize,
    blocker: impl Fn(usize) -> Option<&'a Edge<'a>>,
) -> Error {
    let mut path: Vec<(usize, &Edge)> = vec![];
    let mut part = start;
    while let Some(edge) = blocker(part) {
        if let Some(entry) = path.iter().position(|&(seen, _)| seen == part) {
            path.drain(..entry);
            break;
        }
        path.push((part, edge));
        part = edge.before;
    }
    let name = |part: usize| parts[part].name(scope);
    let flow = [part].into_iter().chain(path.iter().rev().map(|&(part, _)| part));
    let flow: Vec<String> = flow.map(name).collect();
    let error = Error::input(format!("the nodes form a cycle: {}", flow.join(" -> ")));
    // Only a repeat's own waits have no column.
    match path.iter().find(|(_, edge)| edge.reading.is_none()).unwrap_or(&path[0]) {
        (reader, Edge { reading: Some((column, place)), .. }) => {
            let reader = name(*reader);
            let hint = format!(
                "`{reader}` reads `{column}`, which cannot be made until `{reader}` has run"
            );
            error.at(place).hint(hint)
        }
        (_, Edge { before, .. }) => error
            .at(&scope.nodes[parts[*before].node].spec.place)
            .hint("a repeat must list every node between two of its own"),
    }
}
