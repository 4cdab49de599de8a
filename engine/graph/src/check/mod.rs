//! Holding a graph against the signatures of its operators.
//!
//! `scope` gathers what every name stands for, `resolve` turns written keys into arguments,
//! `control` finds phases and repeats, `order` sorts the nodes, and `types` and `sets` follow that
//! order to give each column a type.

mod control;
mod order;
mod resolve;
mod scalar;
mod scope;
mod sets;
mod types;

use std::collections::{BTreeMap, HashMap, HashSet};

use rollgraph_error::{Error, Result};

use crate::args::{Arg, Args};
use crate::checked::{Checked, CheckedNode, ColumnInfo};
use crate::control::{Control, Repeat};
use crate::graph::Graph;
use crate::key::{Key, KeyKind};
use crate::name::Place;
use crate::rows::Level;
use crate::signature::{Kind, OutputKind, Signature, Spread};
use order::Part;
use scope::Scope;

/// The columns of the nodes checked so far, which include all that the next one reads.
type Columns = BTreeMap<String, ColumnInfo>;

const NODES_MAX: usize = 1024;

impl Graph {
    /// Checks the graph against the `operators` that exist, and resolves every value in it.
    #[doc(hidden)]
    pub fn check(&self, operators: &[Signature]) -> Result<Checked> {
        self.check_node_count()?;
        let scope = Scope::new(self, operators)?;
        let mut resolved = vec![];
        for node in &scope.nodes {
            let owner = format!("node `{}`", node.spec.name);
            resolved.push(scope.args(node.signature, &node.spec.keys, owner, &node.spec.place)?);
        }

        let controlled = control::controlled(&scope, &resolved)?;
        let (mut nodes, mut columns) = (Vec::<CheckedNode>::new(), Columns::new());
        for (part, controls) in order::sort(&scope, &resolved, &controlled)? {
            let own = &controlled[part.node];
            let repeat = |node: usize| Repeat {
                node: scope.nodes[node].spec.name.clone(),
                draws: false,
                keeps_all: resolved[node].text("keep") != Ok("last"),
            };
            let control = Control {
                needs: controls.iter().map(|part| part.name(&scope)).collect(),
                phases: own.phases.clone(),
                repeat: own.repeat.map(repeat),
                first_half: part.late.then(|| scope.nodes[part.node].spec.name.clone()),
            };
            let args = &mut resolved[part.node];
            let node = check_part(&scope, (part, control), args, &nodes, &mut columns)?;
            // An operator is made from its first half, and may ask for the level of a late key.
            if let Some(first) = nodes.iter_mut().find(|first| first.name == node.written_name()) {
                first.args = node.args.clone();
            }
            nodes.push(node);
        }
        control::settle_repeats(&mut nodes, &columns)?;
        check_trainers(&nodes)?;
        Ok(Checked::new(nodes, scope.models, columns))
    }

    fn check_node_count(&self) -> Result<()> {
        if self.nodes.is_empty() {
            let hint = r#"add one, with `op = "name"` under `[nodes.NAME]`"#;
            return Err(Error::input("the graph has no nodes").at(&self.place).hint(hint));
        }
        match self.nodes.get(NODES_MAX) {
            Some(node) => Err(Error::input(format!("the graph has more than {NODES_MAX} nodes"))
                .at(&node.place)
                .hint("one expression can do the arithmetic of many nodes")),
            None => Ok(()),
        }
    }
}

/// Types one part, which follows the `earlier` ones, and adds the columns that it makes.
fn check_part(
    scope: &Scope,
    (part, mut control): (Part, Control),
    args: &mut Args,
    earlier: &[CheckedNode],
    columns: &mut Columns,
) -> Result<CheckedNode> {
    let (node, late) = (&scope.nodes[part.node], part.late);
    let signature = node.signature;
    if late && (signature.row_spread() != Spread::Whole || signature.is_training()) {
        let cause =
            format!("operator `{}` has late keys, so it must run on one rank", node.spec.op);
        return Err(Error::input(cause).at(&node.spec.place));
    }
    let samples = types::check_inputs(signature, (args, late), columns)?.map(str::to_owned);
    let read = reads(signature, args, |key| key.is_late() == late);
    let mut inputs: Vec<String> = read.into_iter().map(|(column, _)| column.to_owned()).collect();
    let prompts = inputs.iter().find_map(|input| columns[input].prompts.clone());
    let mut unnamed = vec![];
    if let Some(keyed) = inputs.iter().find(|input| columns[*input].kind == Kind::Keyed) {
        let gives_rows = |kind| matches!(kind, OutputKind::Prompts | OutputKind::Sequences);
        if prompts.is_none() && !signature.outputs().iter().any(|out| gives_rows(out.kind())) {
            let cause = format!("{} reads `{keyed}`, but no prompts to look up in it", args.owner);
            let hint = "have it also read a column with a value per prompt, sample or token";
            return Err(Error::input(cause).at(&node.spec.place).hint(hint));
        }
        unnamed.extend(prompts.clone());
    }
    // A sample finds the numbers that it inherits through the record in its own sequence.
    if inputs
        .iter()
        .any(|input| columns[input].samples.is_some() && columns[input].samples != samples)
    {
        unnamed.extend(samples.clone());
    }
    if control.closes().is_some() {
        let members = earlier.iter().filter(|member| member.control.repeat == control.repeat);
        unnamed.extend(members.flat_map(|member| &member.outputs).map(|(_, made)| made.clone()));
    }
    for column in unnamed {
        inputs.extend((!inputs.contains(&column)).then_some(column));
    }
    control.needs.extend(inputs.iter().map(|input| earlier[columns[input].producer].name.clone()));
    control.needs.sort_unstable();
    control.needs.dedup();

    let mut outputs = vec![];
    if !late {
        let sets = (prompts.as_deref(), samples.as_deref());
        let made = types::outputs(node, earlier.len(), args, sets, columns)?;
        let ports = signature.outputs().iter().map(|output| output.name().to_owned());
        outputs.extend(ports.zip(made.iter().map(|(column, _)| column.clone())));
        columns.extend(made);
    }
    let made = || outputs.iter().map(|(_, column)| &columns[column]);
    let makes_sequences = made().any(|column| column.kind == Kind::Sequences);
    // Its expressions must do without the whole batch, as those of a node that is dealt out do.
    let dealt_out = signature.clone().spread(Spread::Groups);
    let streams = !late
        && (signature.streams)(args)
        && prompts.is_some()
        && made().all(|column| column.level > Level::Step)
        && types::check_inputs(&dealt_out, (&mut args.clone(), late), columns).is_ok();
    let keys = signature.keys().iter().zip(&args.slots).filter(|_| !late);
    let mut models = keys.filter_map(|(key, slot)| match &slot.arg {
        Some(Arg::Model(name)) => Some((name.clone(), key.is_changed())),
        _ => None,
    });
    let model = models.next().map(|(model, _)| model);
    Ok(CheckedNode {
        name: part.name(scope),
        op: node.spec.op.clone(),
        place: node.spec.place.to_string(),
        spread: signature.row_spread(),
        trains: signature.is_training(),
        optimizes: signature.optimizes,
        draws: model.is_some() && makes_sequences,
        streams,
        model,
        second_model: models.next(),
        args: args.clone(),
        samples,
        prompts,
        control,
        inputs,
        outputs,
    })
}

/// The columns that the `wanted` keys and their terms read, once each, with the place of the first reading.
fn reads<'a>(
    signature: &Signature,
    args: &'a Args,
    wanted: impl Fn(&Key) -> bool,
) -> Vec<(&'a str, &'a Place)> {
    let mut all: Vec<(&str, &Place)> = vec![];
    for (key, slot) in signature.keys().iter().zip(&args.slots).filter(|(key, _)| wanted(key)) {
        match (key.kind(), &slot.arg) {
            (_, Some(Arg::Column(name))) => all.push((name, &slot.place)),
            (_, Some(Arg::Expr(expr, _))) => {
                let columns = expr.names().into_iter().filter(|name| key.supplied(name).is_none());
                all.extend(columns.map(|name| (name, &slot.place)));
            }
            (KeyKind::Terms(known), Some(Arg::Terms(terms))) => {
                for term in terms {
                    let signature = known.iter().find(|known| known.name() == term.name);
                    all.extend(
                        signature.into_iter().flat_map(|known| reads(known, &term.args, every)),
                    );
                }
            }
            _ => {}
        }
    }
    let mut seen = HashSet::new();
    all.retain(|(name, _)| seen.insert(*name));
    all
}

fn every(_: &Key) -> bool {
    true
}

/// The signature called `name`, where `kind` says whether it is an operator's or a term's.
fn find<'a>(known: &'a [Signature], kind: &str, name: &str) -> Result<&'a Signature> {
    let found = known.iter().find(|signature| signature.name() == name);
    found.ok_or_else(|| Error::unknown(kind, name, known.iter().map(Signature::name)))
}

/// Two optimizer steps on one model in every step are a slip, unless phases say that they are meant.
fn check_trainers(nodes: &[CheckedNode]) -> Result<()> {
    let mut trainers = HashMap::new();
    for node in nodes.iter().filter(|node| node.optimizes && node.control.phases.is_empty()) {
        if let Some(model) = &node.model
            && let Some(first) = trainers.insert(model, &node.name)
        {
            let cause = format!("nodes `{first}` and `{}` both train model `{model}`", node.name);
            return Err(Error::input(cause)
                .at(&node.place)
                .hint("put all its terms in one node, or give each node a `phase`"));
        }
    }
    Ok(())
}
