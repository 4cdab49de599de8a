//! The `math` reward: find the final answers, read them, and compare them exactly.
//!
//! Text becomes tokens (`extract`, `token`), tokens become an answer (`read`, `expression`), and
//! answers are compared (`answer`) with exact arithmetic (`algebra`, `functions`). Limits count
//! work and never time, so a reply gets the same score on every machine.

mod algebra;
mod answer;
mod expression;
mod extract;
mod functions;
mod read;
mod token;
mod words;

use algebra::Algebra;
pub(crate) use extract::{last_box, offered};
use token::Token;

/// 1 if the final answer of `response` equals that of `reference`, else 0.
pub(crate) fn grade(response: &str, reference: &str) -> f64 {
    let equal = equal(extract::from_reply(response), extract::from_reference(reference));
    f64::from(equal == Some(true))
}

/// Whether two final answers are equal.
pub(crate) fn same(given: &str, other: &str) -> bool {
    given == other || equal(given, other) == Some(true)
}

/// `None` if either text is unreadable or too costly.
fn equal(given: &str, wanted: &str) -> Option<bool> {
    let (given, wanted) = (token::split(given)?, token::split(wanted)?);
    if given == wanted || spelling(&given).is_some_and(|word| Some(word) == spelling(&wanted)) {
        return Some(true);
    }
    let algebra = Algebra::default();
    let wanted = read::reference(&algebra, &wanted)?;
    let given = read::reply(&algebra, &given)?;
    Some(answer::equal(&algebra, &given, &wanted))
}

/// The letters of an answer that has nothing else, such as "(c)" or "East".
fn spelling(tokens: &[Token]) -> Option<String> {
    let letters = |token: &Token| match token {
        Token::Letter(letter) => Some(letter.to_lowercase().to_string()),
        Token::Word(word) => Some(word.clone()),
        _ => None,
    };
    match tokens {
        [Token::Sign('('), inside @ .., Token::Sign(')')] => inside.iter().map(letters).collect(),
        _ => tokens.iter().map(letters).collect(),
    }
}
