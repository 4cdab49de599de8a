//! Reads the shape of an answer from its tokens.

use super::algebra::{Algebra, Value};
use super::answer::{Amount, Answer, Equation};
use super::expression::{DEPTH_MAX, evaluate};
use super::token::Token::{self, Command, Letter, Number, Sign, Word};
use super::words;

/// Reads a reference, in which every word counts: "June 20" is not 20.
pub(super) fn reference(algebra: &Algebra, tokens: &[Token]) -> Option<Answer> {
    Reader { algebra, depth: 0 }.whole(tokens)
}

/// Reads a reply, skipping words that lead up to its answer.
pub(super) fn reply(algebra: &Algebra, tokens: &[Token]) -> Option<Answer> {
    let is_lead = |token: &Token| match token {
        Word(word) => !words::is_hedge(word) && !words::is_connective(word),
        _ => matches!(token, Sign(':' | '≈' | '=')),
    };
    let start = tokens.iter().position(|token| !is_lead(token));
    let rest = start.map(|start| &tokens[start..]);
    let rest = rest.filter(|rest| !matches!(rest, [Sign(',') | Word(_), ..]));
    reference(algebra, rest.unwrap_or(tokens))
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    algebra: &'a Algebra,
    depth: usize,
}

impl Reader<'_> {
    fn whole(self, tokens: &[Token]) -> Option<Answer> {
        let is_label = |token: &Token| matches!(token, Letter('A'..='E'));
        match tokens {
            [Sign('('), label, Sign(')'), rest @ ..]
            | [label, Sign(')' | '.' | ':'), rest @ ..]
                if is_label(label) && !rest.iter().any(is_label) =>
            {
                let letter = self.item(std::slice::from_ref(label))?;
                Some(Answer::Choice(std::iter::once(letter).chain(self.list(rest)).collect()))
            }
            _ => self.list(tokens),
        }
    }

    fn list(self, tokens: &[Token]) -> Option<Answer> {
        let mut items = self.members(tokens)?;
        if items.len() > 1 { Some(Answer::List(items)) } else { items.pop() }
    }

    /// Items between commas and connectives. One with `±` counts as two.
    fn members(self, tokens: &[Token]) -> Option<Vec<Answer>> {
        let separates = |token: &Token| match token {
            Word(word) => words::is_connective(word),
            _ => *token == Sign(','),
        };
        let mut members = Vec::new();
        for part in parts(tokens, separates).into_iter().filter(|part| !part.is_empty()) {
            let is_double = part.iter().any(|token| matches!(token, Sign('±' | '∓')));
            if !is_double || part.contains(&Sign('⦃')) {
                members.push(self.item(part)?);
                continue;
            }
            for (upper, lower) in [('+', '-'), ('-', '+')] {
                let choose = |token: &Token| match token {
                    Sign('±') => Sign(upper),
                    Sign('∓') => Sign(lower),
                    _ => token.clone(),
                };
                members.push(self.item(&part.iter().map(choose).collect::<Vec<_>>())?);
            }
        }
        Some(members)
    }

    fn items(self, parts: &[&[Token]]) -> Option<Vec<Answer>> {
        parts.iter().map(|part| self.item(part)).collect()
    }

    fn item(mut self, tokens: &[Token]) -> Option<Answer> {
        self.depth += 1;
        self.algebra.spend(1).filter(|()| self.depth <= DEPTH_MAX)?;
        let split =
            |signs: &str| parts(tokens, |token| matches!(token, Sign(s) if signs.contains(*s)));
        if let [exact, _] = split("≈")[..] {
            // The rounded value is a remark, unless it is all there is.
            let rounded = &tokens[exact.len() + 1..];
            return self.item(if is_name(exact) { rounded } else { exact });
        }
        if let [left, .., right] = split("=∈")[..] {
            return self.equation(left, right);
        }
        if let sides @ [_, _, ..] = &split("<>≤≥")[..] {
            return self.inequality(tokens, sides);
        }
        if let sets @ [_, _, ..] = &split("∪")[..] {
            return self.items(sets).map(Answer::Set);
        }
        if let terms @ [_, _, ..] = &split(":")[..] {
            return self.items(terms).map(Answer::Ratio);
        }
        match tokens {
            [Sign('∞')] | [Sign('+'), Sign('∞')] => Some(Answer::Infinity { negative: false }),
            [Sign('-'), Sign('∞')] => Some(Answer::Infinity { negative: true }),
            [Sign('∅')] => Some(Answer::Set(Vec::new())),
            [Word(_), ..] => text(tokens),
            [Sign(open), inside @ .., Sign(close)] if is_enclosed(tokens) => {
                self.bracketed([*open, *close], inside)
            }
            _ => self.amount(tokens),
        }
    }

    fn bracketed(self, brackets: [char; 2], inside: &[Token]) -> Option<Answer> {
        match (brackets, &parts(inside, |token| *token == Sign(','))[..]) {
            (['⟦', '⟧'], _) => self.matrix(inside),
            (['⦃', '⦄'], _) | (['{', '}'], [_, _, ..]) => {
                let mut members = self.members(inside)?;
                if members.len() == 1 { members.pop() } else { Some(Answer::Set(members)) }
            }
            (['(', ')'] | ['[', ']'] | ['{', '}'], [only]) => self.item(only),
            (_, items @ [_, _, ..]) => Some(Answer::Tuple(brackets, self.items(items)?)),
            _ => None,
        }
    }

    fn matrix(self, inside: &[Token]) -> Option<Answer> {
        let rows = parts(inside, |token| *token == Sign('⏎'));
        let rows: Vec<_> = rows.iter().map(|row| parts(row, |token| *token == Sign('&'))).collect();
        let vector = |cells: &[&[Token]]| Some(Answer::Tuple(['(', ')'], self.items(cells)?));
        if rows.len() == 1 || rows.iter().all(|row| row.len() == 1) {
            return vector(&rows.concat());
        }
        rows.iter().map(|row| vector(row)).collect::<Option<_>>().map(Answer::Matrix)
    }

    fn equation(self, left: &[Token], right: &[Token]) -> Option<Answer> {
        let is_reversed = matches!(right, [Letter(_)])
            && !left.iter().any(|t| matches!(t, Letter(_) | Word(_) | Command(_)));
        let (left, right) = if is_reversed { (right, left) } else { (left, right) };
        let right = self.item(right)?;
        let difference = match (evaluate(self.algebra, left), &right) {
            (Some(left), Answer::Amount(right)) => self.difference(&left, &right.value),
            _ => None,
        };
        let name = is_name(left).then(|| left.to_vec());
        Some(Answer::Equation(Equation { name, right: Box::new(right), difference }))
    }

    /// Bounds on one variable are an interval.
    fn inequality(self, tokens: &[Token], sides: &[&[Token]]) -> Option<Answer> {
        let mut sides = sides.to_vec();
        let mut signs = Vec::new();
        let mut position = 0;
        for side in &sides[..sides.len() - 1] {
            position += side.len() + 1;
            signs.push(&tokens[position - 1]);
        }
        if signs.iter().all(|sign| matches!(sign, Sign('>' | '≥'))) {
            sides.reverse();
            signs.reverse();
        } else if signs.iter().any(|sign| matches!(sign, Sign('>' | '≥'))) {
            return None;
        }
        let strict: Vec<bool> = signs.iter().map(|sign| matches!(sign, Sign('<' | '>'))).collect();
        let interval = |low_open: bool, low, high, high_open: bool| {
            let brackets = [if low_open { '(' } else { '[' }, if high_open { ')' } else { ']' }];
            Some(Answer::Tuple(brackets, vec![low, high]))
        };
        let is_bound = |side: &[Token]| !side.iter().any(|token| matches!(token, Letter(_)));
        let endless = |negative| Answer::Infinity { negative };
        match sides[..] {
            [low, [Letter(_)], high] => {
                interval(strict[0], self.item(low)?, self.item(high)?, strict[1])
            }
            [low, [Letter(_)]] if is_bound(low) => {
                interval(strict[0], self.item(low)?, endless(false), true)
            }
            [[Letter(_)], high] if is_bound(high) => {
                interval(true, endless(true), self.item(high)?, strict[0])
            }
            [low, high] => {
                let (low, high) = (evaluate(self.algebra, low)?, evaluate(self.algebra, high)?);
                Some(Answer::Inequality {
                    excess: self.difference(&high, &low)?,
                    strict: strict[0],
                })
            }
            _ => None,
        }
    }

    fn difference(self, a: &Value, b: &Value) -> Option<Value> {
        self.algebra.add(a, &b.clone().negated())
    }

    /// An expression, and the words after it.
    fn amount(self, tokens: &[Token]) -> Option<Answer> {
        // The base of `52_8` is kept as its unit: the digits are the answer.
        if let [digits @ Number(_), Sign('_'), Number(base)]
        | [digits @ Number(_), Sign('_'), Sign('{'), Number(base), Sign('}')] = tokens
        {
            let value = evaluate(self.algebra, std::slice::from_ref(digits))?;
            return Some(Answer::Amount(Amount { value, scale: 0, units: vec![base.clone()] }));
        }
        let end = tokens.iter().position(|token| matches!(token, Word(_)));
        let (mut expression, tail) = tokens.split_at(end.unwrap_or(tokens.len()));
        if let ([rest @ .., Sign('/' | '(' | '-')], [_, ..]) = (expression, tail) {
            expression = rest;
        }
        let mut amount =
            Amount { value: evaluate(self.algebra, expression)?, scale: 0, units: Vec::new() };
        for (index, token) in tail.iter().enumerate() {
            match token {
                // "10 more than Tom" is still 10.
                Word(word) if word == "than" && matches!(tail[index + 1..], [Word(_), ..]) => {}
                Word(word) if words::is_hedge(word) => return None,
                Word(word) => match words::scale(word) {
                    Some(scale) => amount.scale += scale,
                    None => amount.units.extend(words::unit(word).map(str::to_owned)),
                },
                Number(_)
                    if matches!(tail[..index], [.., Sign('^')] | [.., Sign('^'), Sign('{')]) => {}
                Letter(_) | Sign('^' | '{' | '}' | '/' | '.' | '(' | ')' | '-') => {}
                _ => return None,
            }
        }
        Some(Answer::Amount(amount))
    }
}

fn text(tokens: &[Token]) -> Option<Answer> {
    let word = |token: &Token| if let Word(word) = token { Some(word.clone()) } else { None };
    tokens.iter().map(word).collect::<Option<_>>().map(Answer::Text)
}

/// `x`, `AB`, `\theta`, `a_n`, `f(x)`, `(x, y)` or words.
fn is_name(tokens: &[Token]) -> bool {
    match tokens {
        [Letter(_) | Command(_)] | [Letter(_) | Command(_), Sign('_'), _] => true,
        [Letter(_), Sign('_'), rest @ ..] | [Letter(_), rest @ ..] if is_enclosed(rest) => true,
        _ => {
            tokens.iter().all(|t| matches!(t, Letter('A'..='Z') | Word(_)))
                || (is_enclosed(tokens)
                    && tokens.iter().all(|t| matches!(t, Letter(_) | Sign('(' | ',' | ')'))))
        }
    }
}

/// `tokens`, cut at the separators that are outside all brackets.
fn parts(tokens: &[Token], separates: impl Fn(&Token) -> bool) -> Vec<&[Token]> {
    let mut depth = 0;
    let is_cut = |token: &Token| {
        depth += nesting(token);
        depth == 0 && separates(token)
    };
    tokens.split(is_cut).collect()
}

/// Whether the first token opens a bracket that the last one closes.
fn is_enclosed(tokens: &[Token]) -> bool {
    let mut depth = 0;
    let closes = |token| {
        depth += nesting(token);
        depth <= 0
    };
    tokens.len() >= 2 && tokens.iter().position(closes) == Some(tokens.len() - 1)
}

fn nesting(token: &Token) -> i32 {
    match token {
        Sign('(' | '[' | '{' | '⦃' | '⟦') => 1,
        Sign(')' | ']' | '}' | '⦄' | '⟧') => -1,
        _ => 0,
    }
}
