//! The table of operators and functions.

use rollgraph_error::{Error, Result};

use super::order::Along as A;
use super::pointwise::Pointwise as P;
use super::reduce::Reducer as R;
use crate::rows::Level::{self, Prompt, Sample, Step, Token};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Func {
    Pointwise(P),
    /// Gives one value for each row of the level.
    Reduce(R, Level),
    /// Gives one quantile for each row of the level. The second argument says which.
    Quantile(Level),
    /// Works on the values within each row of the level, and gives one for each of them.
    Along(A, Level),
    Nth,
    AtEnd,
    Whiten,
}

/// How tightly an operator binds, from the loosest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Binding {
    Or,
    And,
    Not,
    Compare,
    Sum,
    Product,
    Sign,
    Power,
    Atom,
}

impl Binding {
    /// The loosest left and right operands that an infix operator takes without parentheses.
    pub(super) fn operands(self) -> (Self, Self) {
        match self {
            Self::Or => (Self::Or, Self::And),
            Self::And => (Self::And, Self::Not),
            Self::Compare => (Self::Sum, Self::Sum),
            Self::Sum => (Self::Sum, Self::Product),
            Self::Product => (Self::Product, Self::Sign),
            Self::Power => (Self::Atom, Self::Sign),
            Self::Not | Self::Sign | Self::Atom => (self, self),
        }
    }
}

/// Name, number of arguments, binding and meaning.
const TABLE: &[(&str, usize, Binding, Func)] = &[
    ("or", 2, Binding::Or, Func::Pointwise(P::Or)),
    ("and", 2, Binding::And, Func::Pointwise(P::And)),
    ("not", 1, Binding::Not, Func::NOT),
    ("<", 2, Binding::Compare, Func::Pointwise(P::Less)),
    ("<=", 2, Binding::Compare, Func::Pointwise(P::AtMost)),
    (">", 2, Binding::Compare, Func::Pointwise(P::Greater)),
    (">=", 2, Binding::Compare, Func::Pointwise(P::AtLeast)),
    ("==", 2, Binding::Compare, Func::Pointwise(P::Equal)),
    ("!=", 2, Binding::Compare, Func::Pointwise(P::Unequal)),
    ("+", 2, Binding::Sum, Func::Pointwise(P::Add)),
    ("-", 2, Binding::Sum, Func::Pointwise(P::Sub)),
    ("*", 2, Binding::Product, Func::Pointwise(P::Mul)),
    ("/", 2, Binding::Product, Func::Pointwise(P::Div)),
    ("-", 1, Binding::Sign, Func::NEG),
    ("^", 2, Binding::Power, Func::Pointwise(P::Pow)),
    ("exp", 1, Binding::Atom, Func::Pointwise(P::Exp)),
    ("log", 1, Binding::Atom, Func::Pointwise(P::Log)),
    ("sqrt", 1, Binding::Atom, Func::Pointwise(P::Sqrt)),
    ("abs", 1, Binding::Atom, Func::Pointwise(P::Abs)),
    ("floor", 1, Binding::Atom, Func::Pointwise(P::Floor)),
    ("cos", 1, Binding::Atom, Func::Pointwise(P::Cos)),
    ("tanh", 1, Binding::Atom, Func::Pointwise(P::Tanh)),
    ("sigmoid", 1, Binding::Atom, Func::Pointwise(P::Sigmoid)),
    ("logsigmoid", 1, Binding::Atom, Func::Pointwise(P::LogSigmoid)),
    ("min", 2, Binding::Atom, Func::Pointwise(P::Min)),
    ("max", 2, Binding::Atom, Func::Pointwise(P::Max)),
    ("clip", 3, Binding::Atom, Func::Pointwise(P::Clip)),
    ("where", 3, Binding::Atom, Func::Pointwise(P::Where)),
    ("detach", 1, Binding::Atom, Func::Pointwise(P::Detach)),
    ("known", 1, Binding::Atom, Func::Pointwise(P::Known)),
    ("fill", 2, Binding::Atom, Func::Pointwise(P::Fill)),
    ("sum", 1, Binding::Atom, Func::Reduce(R::Sum, Sample)),
    ("mean", 1, Binding::Atom, Func::Reduce(R::Mean, Sample)),
    ("count", 1, Binding::Atom, Func::Reduce(R::Count, Sample)),
    ("last", 1, Binding::Atom, Func::Reduce(R::Last, Sample)),
    ("first", 1, Binding::Atom, Func::Reduce(R::First, Sample)),
    ("std", 1, Binding::Atom, Func::Reduce(R::Std, Sample)),
    ("token_min", 1, Binding::Atom, Func::Reduce(R::Min, Sample)),
    ("token_max", 1, Binding::Atom, Func::Reduce(R::Max, Sample)),
    ("exceeds_rounding", 1, Binding::Atom, Func::Reduce(R::ExceedsRounding, Sample)),
    ("quantile", 2, Binding::Atom, Func::Quantile(Sample)),
    ("position", 1, Binding::Atom, Func::Along(A::Position, Sample)),
    ("tail", 1, Binding::Atom, Func::Along(A::Tail, Sample)),
    ("at_end", 1, Binding::Atom, Func::AtEnd),
    ("group_sum", 1, Binding::Atom, Func::Reduce(R::Sum, Prompt)),
    ("group_mean", 1, Binding::Atom, Func::Reduce(R::Mean, Prompt)),
    ("group_std", 1, Binding::Atom, Func::Reduce(R::Std, Prompt)),
    ("group_min", 1, Binding::Atom, Func::Reduce(R::Min, Prompt)),
    ("group_max", 1, Binding::Atom, Func::Reduce(R::Max, Prompt)),
    ("group_count", 1, Binding::Atom, Func::Reduce(R::Count, Prompt)),
    ("group_quantile", 2, Binding::Atom, Func::Quantile(Prompt)),
    ("group_position", 1, Binding::Atom, Func::Along(A::Position, Prompt)),
    ("group_rank", 1, Binding::Atom, Func::Along(A::Rank, Prompt)),
    ("group_tail", 1, Binding::Atom, Func::Along(A::Tail, Prompt)),
    ("nth", 2, Binding::Atom, Func::Nth),
    ("batch_sum", 1, Binding::Atom, Func::Reduce(R::Sum, Step)),
    ("batch_mean", 1, Binding::Atom, Func::Reduce(R::Mean, Step)),
    ("batch_std", 1, Binding::Atom, Func::Reduce(R::Std, Step)),
    ("batch_min", 1, Binding::Atom, Func::Reduce(R::Min, Step)),
    ("batch_max", 1, Binding::Atom, Func::Reduce(R::Max, Step)),
    ("batch_count", 1, Binding::Atom, Func::Reduce(R::Count, Step)),
    ("batch_quantile", 2, Binding::Atom, Func::Quantile(Step)),
    ("batch_rank", 1, Binding::Atom, Func::Along(A::Rank, Step)),
    ("whiten", 1, Binding::Atom, Func::Whiten),
];

impl Func {
    pub(super) const NEG: Self = Self::Pointwise(P::Neg);
    pub(super) const NOT: Self = Self::Pointwise(P::Not);

    pub(super) fn find(name: &str, arity: usize) -> Result<Self> {
        let named = || TABLE.iter().filter(|row| row.0 == name);
        if let Some(row) = named().find(|row| row.1 == arity) {
            return Ok(row.3);
        }
        let Some(&(_, expected, ..)) = named().next() else {
            let functions = TABLE.iter().filter(|row| row.2 == Binding::Atom);
            return Err(Error::unknown("function", name, functions.map(|row| row.0)));
        };
        let noun = if expected == 1 { "argument" } else { "arguments" };
        let hint = match (name, arity) {
            ("min" | "max", 1) => {
                format!("to reduce, use `token_{name}`, `group_{name}` or `batch_{name}`")
            }
            _ => format!("write `{name}({})`", ["a", "b", "c"][..expected].join(", ")),
        };
        Err(Error::input(format!("`{name}` takes {expected} {noun}, not {arity}")).hint(hint))
    }

    pub(super) fn infix(symbol: &str) -> Option<Self> {
        let row = TABLE.iter().find(|row| row.0 == symbol && row.1 == 2 && row.2 != Binding::Atom);
        row.map(|row| row.3)
    }

    fn row(self) -> &'static (&'static str, usize, Binding, Func) {
        TABLE.iter().find(|row| row.3 == self).expect("every function comes from the table")
    }

    pub(super) fn name(self) -> &'static str {
        self.row().0
    }

    pub(super) fn arity(self) -> usize {
        self.row().1
    }

    pub(super) fn binding(self) -> Binding {
        self.row().2
    }

    /// The level whose rows the function must see whole, unless it is elementwise.
    pub(super) fn scope(self) -> Option<Level> {
        match self {
            Self::Pointwise(_) => None,
            Self::Reduce(_, level) | Self::Quantile(level) | Self::Along(_, level) => Some(level),
            Self::AtEnd => Some(Sample),
            Self::Nth => Some(Prompt),
            Self::Whiten => Some(Step),
        }
    }

    /// The level at which the function reads its arguments and the level of its result, given
    /// the `finest` level among the arguments.
    pub(super) fn levels(self, finest: Level) -> Result<(Level, Level)> {
        let (input, output) = match self {
            Self::Pointwise(_) | Self::Whiten => (finest, finest),
            Self::Reduce(_, Sample) | Self::Quantile(Sample) => (Token, Sample),
            Self::Reduce(_, Prompt) | Self::Quantile(Prompt) | Self::Nth => (Sample, Prompt),
            Self::Reduce(_, output) | Self::Quantile(output) => (finest, output),
            Self::Along(_, Sample) => (Token, Token),
            Self::Along(_, Prompt) => (Sample, Sample),
            Self::Along(..) => (finest, finest),
            Self::AtEnd => (Sample, Token),
        };
        if finest > input {
            let cause = format!("`{}` takes a value per {input}, not per {finest}", self.name());
            return Err(Error::input(cause).hint("reduce it first with `sum`, `mean` or `last`"));
        }
        Ok((input, output))
    }
}

/// The position in a group that the second argument of `nth` gives, if it is a constant.
pub(super) fn nth_position(index: Option<f64>) -> Result<usize> {
    let position = index.filter(|i| *i >= 0.0 && i.fract() == 0.0).map(|i| i as usize);
    position.ok_or_else(|| {
        Error::input("the second argument of `nth` must be a constant whole number from 0 up")
            .hint("`nth(x, 0)` is the first sample of each group")
    })
}

/// Refuses a second argument of a quantile that is not one number from 0 to 1. `value` is given if
/// it is a constant.
pub(super) fn check_quantile(level: Level, value: Option<f64>) -> Result<()> {
    if level == Step && value.is_none_or(|q| (0.0..=1.0).contains(&q)) {
        return Ok(());
    }
    Err(Error::input("the second argument of a quantile must be one number from 0 to 1")
        .hint("`batch_quantile(x, 0.5)` is the median"))
}
