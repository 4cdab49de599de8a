//! The shapes that an answer can have, and when two are the same.

use num_traits::Signed;

use super::algebra::{Algebra, Value};
use super::token::Token;

pub(super) enum Answer {
    Amount(Amount),
    Infinity {
        negative: bool,
    },
    Text(String),
    /// Items without brackets, in an order that may or may not matter.
    List(Vec<Answer>),
    /// Items in set braces, or the parts of a union.
    Set(Vec<Answer>),
    /// A point, a vector or an interval, with its brackets.
    Tuple([char; 2], Vec<Answer>),
    /// The rows of a matrix that has several rows and columns.
    Matrix(Vec<Answer>),
    /// `3:4`, which may also be a time of day.
    Ratio(Vec<Answer>),
    Equation(Equation),
    /// `excess > 0`, or `excess >= 0` unless `strict`.
    Inequality {
        excess: Value,
        strict: bool,
    },
    /// A choice's letter and, where readable, what it stands for.
    Choice(Vec<Answer>),
}

pub(super) struct Amount {
    pub value: Value,
    /// The power of ten that a word such as "percent" or "million" stands for.
    pub scale: i64,
    pub units: Vec<String>,
}

pub(super) struct Equation {
    /// The left side, if it only names the right.
    pub name: Option<Vec<Token>>,
    pub right: Box<Answer>,
    /// Left minus right, if both are expressions.
    pub difference: Option<Value>,
}

impl Equation {
    /// Whether this is like `x + y = 0`, which describes a line and does not answer "0".
    fn is_locus(&self) -> bool {
        self.name.is_none()
            && self.difference.as_ref().is_some_and(|left| left.as_rational().is_none())
            && matches!(&*self.right, Answer::Amount(right) if right.value.as_integer() == Some(0))
    }
}

impl From<Value> for Answer {
    fn from(value: Value) -> Self {
        Self::Amount(Amount { value, scale: 0, units: Vec::new() })
    }
}

pub(super) fn equal(algebra: &Algebra, given: &Answer, wanted: &Answer) -> bool {
    use Answer::{Choice, Inequality, Infinity, List, Matrix, Ratio, Set, Text, Tuple};
    let same = |a, b| equal(algebra, a, b);
    let in_order = |a: &[Answer], b: &[Answer]| {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(algebra, a, b))
    };
    if algebra.spend(1).is_none() {
        return false;
    }
    match (given, wanted) {
        (Choice(a), Choice(b)) => same(&a[0], &b[0]),
        (Choice(forms), _) => forms.iter().any(|form| same(form, wanted)),
        (_, Choice(forms)) => forms.iter().any(|form| same(given, form)),
        (Answer::Equation(a), Answer::Equation(b)) => equal_equations(algebra, a, b),
        (Answer::Equation(a), _) => !a.is_locus() && same(&a.right, wanted),
        (_, Answer::Equation(b)) => b.name.is_some() && same(given, &b.right),
        (Answer::Amount(a), Answer::Amount(b)) => equal_amounts(algebra, a, b) == Some(true),
        (Infinity { negative: a }, Infinity { negative: b }) => a == b,
        (Text(a), Text(b)) => a == b,
        (List(a) | Set(a), List(b) | Set(b)) => in_any_order(algebra, a, b),
        (Tuple(ours, a), Tuple(theirs, b)) => {
            // Only a pair can be an interval, whose brackets matter.
            (ours == theirs || a.len() > 2) && in_order(a, b)
        }
        (List(a), Tuple(['(', ')'], b)) | (Matrix(a), Matrix(b)) | (Ratio(a), Ratio(b)) => {
            in_order(a, b)
        }
        (Tuple(['(', ')'], a), List(b)) => in_order(a, b),
        (Ratio(parts), Answer::Amount(_)) => {
            quotient(algebra, parts).is_some_and(|q| equal(algebra, &q, wanted))
        }
        (Answer::Amount(_), Ratio(parts)) => {
            quotient(algebra, parts).is_some_and(|q| equal(algebra, given, &q))
        }
        (Inequality { excess: a, strict: ours }, Inequality { excess: b, strict: theirs }) => {
            ours == theirs && algebra.ratio(a, b).is_some_and(|ratio| ratio.is_positive())
        }
        _ => false,
    }
}

/// A unit or a scale that only one side states is implied by the question: 25% is 25, and 0.25.
fn equal_amounts(algebra: &Algebra, a: &Amount, b: &Amount) -> Option<bool> {
    let both_have_units = !a.units.is_empty() && !b.units.is_empty();
    if both_have_units && !a.units.iter().any(|unit| b.units.contains(unit)) {
        return Some(false);
    }
    let shift = algebra.power(&Value::integer(10), &Value::integer(a.scale - b.scale))?;
    let is_implied = (a.scale == 0) != (b.scale == 0) && algebra.equal(&a.value, &b.value)?;
    Some(is_implied || algebra.equal(&algebra.multiply(&a.value, &shift)?, &b.value)?)
}

fn equal_equations(algebra: &Algebra, given: &Equation, wanted: &Equation) -> bool {
    if wanted.name.is_some() && given.name == wanted.name {
        return equal(algebra, &given.right, &wanted.right);
    }
    // `2x = 10` restates the problem that `x = 5` solves.
    let is_solved = wanted.name.is_some()
        && matches!(&*wanted.right, Answer::Amount(right) if right.value.as_rational().is_some());
    let differences = given.difference.as_ref().zip(wanted.difference.as_ref());
    !is_solved && differences.is_some_and(|(a, b)| algebra.ratio(a, b).is_some())
}

fn in_any_order(algebra: &Algebra, given: &[Answer], wanted: &[Answer]) -> bool {
    let mut unmatched: Vec<&Answer> = given.iter().collect();
    given.len() == wanted.len()
        && wanted.iter().all(|item| {
            let found = unmatched.iter().position(|candidate| equal(algebra, candidate, item));
            found.map(|index| unmatched.swap_remove(index)).is_some()
        })
}

fn quotient(algebra: &Algebra, parts: &[Answer]) -> Option<Answer> {
    let [Answer::Amount(over), Answer::Amount(under)] = parts else { return None };
    algebra.divide(&over.value, &under.value).map(Answer::from)
}
