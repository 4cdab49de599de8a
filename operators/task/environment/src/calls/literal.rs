//! Values as Python and Gemma 4 write them, which JSON is a special case of.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Gemma 4 puts this token on both sides of a string, and escapes nothing.
const GEMMA_QUOTE: &str = "<|\"|>";
/// Lists and objects may nest this deeply.
const DEPTH_MAX: usize = 64;

/// The value that `text` starts with, and the text after it.
pub(super) fn value(text: &str) -> Option<(Value, &str)> {
    nested(text, 0)
}

/// Comma-separated `key: value` or `key=value` pairs up to `close`, and the text after that.
pub(super) fn members(text: &str, close: char) -> Option<(Map<String, Value>, &str)> {
    nested_members(text, close, 0)
}

/// The JSON value that `text` starts with, and the text after it.
pub(super) fn json<T: DeserializeOwned>(text: &str) -> Option<(T, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

/// Splits `text` after the characters that a tool's or an argument's name may have.
pub(super) fn identifier(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_in_identifier(c)).unwrap_or(text.len()))
}

pub(super) fn is_in_identifier(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
}

fn nested(text: &str, depth: usize) -> Option<(Value, &str)> {
    let text = text.trim_start();
    if depth == DEPTH_MAX {
        return None;
    }
    if let Some((string, rest)) = string(text) {
        return Some((string.into(), rest));
    }
    if let Some(inside) = text.strip_prefix('{') {
        return nested_members(inside, '}', depth + 1).map(|(object, rest)| (object.into(), rest));
    }
    if let Some(inside) = text.strip_prefix('[') {
        let (items, rest) = separated(inside, ']', |text| nested(text, depth + 1))?;
        return Some((Value::Array(items), rest));
    }
    let end = text.find(|c| !is_in_identifier(c) && c != '+').unwrap_or(text.len());
    let value = match &text[..end] {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        word => serde_json::from_str(word).ok()?,
    };
    Some((value, &text[end..]))
}

fn nested_members(text: &str, close: char, depth: usize) -> Option<(Map<String, Value>, &str)> {
    let (pairs, rest) = separated(text, close, |text| {
        let (bare, after_bare) = identifier(text);
        let (key, rest) = if bare.is_empty() { string(text)? } else { (bare.into(), after_bare) };
        let (value, rest) = nested(rest.trim_start().strip_prefix([':', '='])?, depth)?;
        Some(((key, value), rest))
    })?;
    Some((pairs.into_iter().collect(), rest))
}

/// Comma-separated items up to `close`, and the text after that.
pub(super) fn separated<'a, T>(
    mut text: &'a str,
    close: char,
    item: impl Fn(&'a str) -> Option<(T, &'a str)>,
) -> Option<(Vec<T>, &'a str)> {
    let mut items = Vec::new();
    loop {
        text = text.trim_start();
        if let Some(rest) = text.strip_prefix(close) {
            return Some((items, rest));
        }
        let (found, rest) = item(text)?;
        items.push(found);
        let rest = rest.trim_start();
        text = if rest.starts_with(close) { rest } else { rest.strip_prefix(',')? };
    }
}

fn string(text: &str) -> Option<(String, &str)> {
    if let Some(inside) = text.strip_prefix(GEMMA_QUOTE) {
        return inside.split_once(GEMMA_QUOTE).map(|(string, rest)| (string.into(), rest));
    }
    if text.starts_with('"') {
        return json(text);
    }
    let mut chars = text.strip_prefix('\'')?.chars();
    let mut string = String::new();
    loop {
        match chars.next()? {
            '\'' => return Some((string, chars.as_str())),
            '\\' => match chars.next()? {
                'n' => string.push('\n'),
                't' => string.push('\t'),
                'r' => string.push('\r'),
                quoted @ ('\\' | '\'' | '"') => string.push(quoted),
                other => string.extend(['\\', other]),
            },
            other => string.push(other),
        }
    }
}
