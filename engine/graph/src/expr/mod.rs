//! Arithmetic over columns.

mod eval;
mod func;
mod gradient;
pub(crate) mod levels;
mod order;
mod parse;
mod pointwise;
mod print;
mod reduce;

use crate::rows::Level;
use func::Func;

/// Arithmetic over named columns of numbers. `Display` prints text that [`Expr::parse`] reads.
///
/// Operators, from the loosest: `or`, `and`, `not`, comparisons (which give 0 or 1), `+ -`, `* /`,
/// unary `-`, `^`. Besides numbers, the literals are `true`, `false`, `inf` and `nan`. Where
/// [levels](Level) meet, the coarser is repeated over the finer.
///
/// | Level | Functions |
/// |---|---|
/// | unchanged | `exp` `log` `sqrt` `abs` `floor` `cos` `tanh` `sigmoid` `logsigmoid` `min(a, b)` `max(a, b)` `clip(x, lo, hi)` `where(c, a, b)` |
/// | unchanged | `detach(x)` stops the gradient; `known(x)` is 1 where `x` is not NaN; `fill(x, v)` is `v` where it is |
/// | unchanged | `whiten(x)` is `(x - batch_mean(x)) / sqrt(batch_std(x)^2 + 1e-8)` |
/// | unchanged | `position(x)` and `group_position(x)` count a response's tokens and a group's samples, from 0 |
/// | unchanged | `tail(x)` and `group_tail(x)` sum `x` from this token or sample to the last |
/// | unchanged | `group_rank(x)` and `batch_rank(x)` are 0 for the largest; ties go by order |
/// | token to sample | `sum` `mean` `std` `token_min` `token_max` `count` `first` `last` `quantile(x, q)` `exceeds_rounding` |
/// | sample to token | `at_end(x)` is `x` at the last token and 0 elsewhere |
/// | sample to prompt | `group_sum` `group_mean` `group_std` `group_min` `group_max` `group_count` `group_quantile(x, q)` |
/// | sample to prompt | `nth(x, i)` is the group's sample `i`, from 0, or NaN if it has none |
/// | any to step | `batch_sum` `batch_mean` `batch_std` `batch_min` `batch_max` `batch_count` `batch_quantile(x, q)` |
///
/// NaN means "no value". It passes through elementwise functions, except from the branch that
/// `where` does not choose, and reductions skip it. Of no values, the sum and count are 0 and the
/// others are NaN, but that a standard deviation, which is unbiased, is 0 for fewer than two.
///
/// ```
/// use rollgraph_graph::{Expr, Level, Rows, Values};
///
/// let rows = Rows { samples: vec![2, 1], tokens: vec![] };
/// let reward = Values { level: Level::Sample, data: vec![1.0, 3.0, 5.0] };
/// let expr = Expr::parse("reward - group_mean(reward)")?;
/// let centered = expr.eval(&rows, &|name| (name == "reward").then_some(&reward))?;
/// assert_eq!(centered.data, [-1.0, 1.0, 0.0]);
/// # Ok::<(), rollgraph_error::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    /// The ops in postfix order. Being flat, no expression is too deep to walk, compare or drop.
    ops: Vec<ExprOp>,
}

#[derive(Clone, Debug, PartialEq)]
enum ExprOp {
    Number(Number),
    Name(String),
    Call(Func),
    /// A call from the DSL with a wrong name or number of arguments, kept for the check to refuse.
    BadCall(String, usize),
}

/// A literal. Unlike an `f64`, it always equals itself.
#[derive(Clone, Copy, Debug)]
struct Number(f64);

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || (self.0.is_nan() && other.0.is_nan())
    }
}

impl ExprOp {
    fn arity(&self) -> usize {
        match self {
            Self::Number(_) | Self::Name(_) => 0,
            Self::Call(func) => func.arity(),
            Self::BadCall(_, arity) => *arity,
        }
    }
}

impl Expr {
    /// An expression that reads one name.
    pub fn name(name: &str) -> Self {
        Self { ops: vec![ExprOp::Name(name.to_owned())] }
    }

    /// Applies a function, or an operator such as `"^"`, `"<"` or `"and"`. A wrong name or number
    /// of arguments is reported when the expression is checked or evaluated.
    pub fn call(function: &str, args: impl IntoIterator<Item = Expr>) -> Self {
        let args: Vec<Expr> = args.into_iter().collect();
        let op = match Func::find(function, args.len()) {
            Ok(func) => ExprOp::Call(func),
            Err(_) => ExprOp::BadCall(function.to_owned(), args.len()),
        };
        let mut args = args.into_iter();
        let mut expr = args.next().unwrap_or(Self { ops: vec![] });
        expr.ops.extend(args.flat_map(|arg| arg.ops));
        expr.push(op);
        expr
    }

    /// Replaces names, all at once: what is put in is not searched again.
    #[must_use]
    #[doc(hidden)]
    pub fn substitute(&self, bindings: &[(&str, &Expr)]) -> Expr {
        let mut result = Self { ops: vec![] };
        for op in &self.ops {
            match bindings
                .iter()
                .find(|(bound, _)| matches!(op, ExprOp::Name(name) if name == bound))
            {
                Some((_, expr)) => result.ops.extend_from_slice(&expr.ops),
                None => result.push(op.clone()),
            }
        }
        result
    }

    /// The value, if the expression depends on no name and on no batch.
    pub fn constant(&self) -> Option<f64> {
        self.folded().literal()
    }

    /// The names that the expression reads, once each, in order of appearance.
    pub fn names(&self) -> Vec<&str> {
        let mut names = vec![];
        for op in &self.ops {
            if let ExprOp::Name(name) = op
                && !names.contains(&name.as_str())
            {
                names.push(name.as_str());
            }
        }
        names
    }

    /// Whether the expression has a `group_*` function or `nth`, and so needs all of a prompt's samples.
    #[doc(hidden)]
    pub fn needs_groups(&self) -> bool {
        let is_of_group = |func: &Func| func.scope() == Some(Level::Prompt);
        self.ops.iter().any(|op| matches!(op, ExprOp::Call(func) if is_of_group(func)))
    }

    /// The number, if the expression is nothing more.
    pub(crate) fn literal(&self) -> Option<f64> {
        match self.ops[..] {
            [ExprOp::Number(Number(x))] => Some(x),
            _ => None,
        }
    }

    /// The same expression with elementwise functions of numbers worked out.
    pub(crate) fn folded(&self) -> Expr {
        let mut ops: Vec<ExprOp> = vec![];
        for op in &self.ops {
            let start = ops.len() - op.arity();
            let number =
                |op: &ExprOp| if let ExprOp::Number(Number(x)) = op { Some(*x) } else { None };
            let numbers: Option<Vec<f64>> = ops[start..].iter().map(number).collect();
            if let (ExprOp::Call(Func::Pointwise(func)), Some(numbers)) = (op, numbers) {
                ops.truncate(start);
                let args = std::array::from_fn(|at| numbers.get(at).copied().unwrap_or(0.0));
                ops.push(ExprOp::Number(Number(func.apply(args))));
            } else {
                ops.push(op.clone());
            }
        }
        Self { ops }
    }

    /// Appends an op. A negated number becomes a number, so that `-1` has only one form.
    fn push(&mut self, op: ExprOp) {
        match (&op, self.ops.last_mut()) {
            (&ExprOp::Call(Func::NEG), Some(ExprOp::Number(Number(x)))) => *x = -*x,
            _ => self.ops.push(op),
        }
    }

    /// Each op with the positions of its arguments, which come before it. The last is the result.
    fn walk(&self) -> impl Iterator<Item = (&ExprOp, Vec<usize>)> {
        let mut stack = vec![];
        self.ops.iter().enumerate().map(move |(position, op)| {
            let args = stack.split_off(stack.len() - op.arity());
            stack.push(position);
            (op, args)
        })
    }
}

impl From<f64> for Expr {
    fn from(x: f64) -> Self {
        Self { ops: vec![ExprOp::Number(Number(x))] }
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}
