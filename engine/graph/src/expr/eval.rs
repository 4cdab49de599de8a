//! Evaluating an expression over a batch.

use std::borrow::Cow;

use rollgraph_error::{Error, Result};

use super::func::{Func, check_quantile, nth_position};
use super::order::quantile;
use super::reduce::whiten;
use super::{Expr, ExprOp, Number, pointwise};
use crate::rows::{Level, Rows, Values};

impl Expr {
    /// The value over a batch of this shape, where `env` gives the value of each name.
    #[doc(hidden)]
    pub fn eval<'a>(
        &self,
        rows: &Rows,
        env: &dyn Fn(&str) -> Option<&'a Values>,
    ) -> Result<Values> {
        let mut tape = self.forward(rows, env)?;
        Ok(tape.swap_remove(tape.len() - 1).into_owned())
    }

    /// The value of every op.
    pub(super) fn forward<'a>(
        &self,
        rows: &Rows,
        env: &dyn Fn(&str) -> Option<&'a Values>,
    ) -> Result<Vec<Cow<'a, Values>>> {
        let mut tape: Vec<Cow<Values>> = Vec::with_capacity(self.ops.len());
        for (op, args) in self.walk() {
            let args: Vec<&Values> = args.iter().map(|&arg| &*tape[arg]).collect();
            tape.push(match op {
                ExprOp::Number(Number(x)) => {
                    Cow::Owned(Values { level: Level::Step, data: vec![*x] })
                }
                ExprOp::Name(name) => Cow::Borrowed(look_up(name, rows, env)?),
                ExprOp::Call(func) => Cow::Owned(apply(*func, &args, rows)?),
                ExprOp::BadCall(name, arity) => {
                    Cow::Owned(apply(Func::find(name, *arity)?, &args, rows)?)
                }
            });
        }
        Ok(tape)
    }
}

pub(super) fn look_up<'a>(
    name: &str,
    rows: &Rows,
    env: &dyn Fn(&str) -> Option<&'a Values>,
) -> Result<&'a Values> {
    let values = env(name).ok_or_else(|| Error::run(format!("`{name}` has no values")))?;
    values.check_len(rows).map_err(|error| error.context(format!("`{name}`")))?;
    Ok(values)
}

/// The arguments of one call, all at the level at which the function reads them.
pub(super) struct Operands<'a> {
    pub values: Vec<Cow<'a, Values>>,
    pub input: Level,
    pub output: Level,
}

impl<'a> Operands<'a> {
    pub(super) fn new(func: Func, args: &[&'a Values], rows: &Rows) -> Result<Self> {
        let finest = args.iter().map(|arg| arg.level).fold(Level::Step, Level::max);
        let (input, output) = func.levels(finest)?;
        let lift = |&arg: &&'a Values| match arg.level == input {
            true => Ok(Cow::Borrowed(arg)),
            false => arg.broadcast(input, rows).map(Cow::Owned),
        };
        Ok(Self { values: args.iter().map(lift).collect::<Result<_>>()?, input, output })
    }

    pub(super) fn first(&self) -> &[f64] {
        &self.values[0].data
    }

    /// Each argument's values, with the first in place of those that the function lacks.
    pub(super) fn three(&self) -> [&[f64]; 3] {
        std::array::from_fn(|arg| self.values.get(arg).map_or(self.first(), |values| &values.data))
    }
}

/// For each group, the position in the batch of the sample that `nth(x, index)` picks.
pub(super) fn picked_samples(index: &Values, rows: &Rows) -> Result<Vec<Option<usize>>> {
    let position = nth_position((index.level == Level::Step).then(|| index.data[0]))?;
    let groups = rows.spans(Level::Prompt, Level::Sample)?;
    Ok(groups.into_iter().map(|mut group| group.nth(position)).collect())
}

/// For each sample, the position in the batch of its last token.
pub(super) fn last_tokens(rows: &Rows) -> Result<Vec<Option<usize>>> {
    Ok(rows.spans(Level::Sample, Level::Token)?.into_iter().map(Iterator::last).collect())
}

pub(super) fn gather(xs: &[f64], positions: &[Option<usize>], missing: f64) -> Vec<f64> {
    positions.iter().map(|position| position.map_or(missing, |i| xs[i])).collect()
}

pub(super) fn scatter(xs: &[f64], positions: &[Option<usize>], len: usize) -> Vec<f64> {
    let mut data = vec![0.0; len];
    for (&x, position) in xs.iter().zip(positions) {
        if let Some(i) = *position {
            data[i] = x;
        }
    }
    data
}

fn apply(func: Func, args: &[&Values], rows: &Rows) -> Result<Values> {
    let operands = Operands::new(func, args, rows)?;
    let xs = operands.first();
    let data = match func {
        Func::Pointwise(func) => pointwise::values(func, operands.three()),
        Func::Reduce(reducer, level) => {
            let spans = rows.spans(level, operands.input)?;
            spans.into_iter().map(|span| reducer.apply(&xs[span])).collect()
        }
        Func::Quantile(level) => {
            check_quantile(args[1].level, None)?;
            let spans = rows.spans(level, operands.input)?;
            spans.into_iter().map(|span| quantile(&xs[span], args[1].data[0])).collect()
        }
        Func::Along(along, level) => {
            let spans = rows.spans(level, operands.input)?;
            spans.into_iter().flat_map(|span| along.apply(&xs[span])).collect()
        }
        Func::Nth => gather(xs, &picked_samples(args[1], rows)?, f64::NAN),
        Func::AtEnd => scatter(xs, &last_tokens(rows)?, rows.len(Level::Token)),
        Func::Whiten => whiten(xs),
    };
    Ok(Values { level: operands.output, data })
}
