//! The spellings of a tool call that model families are trained to write.

use std::ops::Range;

use serde_json::{Map, Value};

use super::literal;
use super::schema::{name, named, required, typed};

/// A tool's name and arguments, or what is wrong with the attempt.
pub(crate) type ToolCall = Result<(String, Map<String, Value>), String>;

/// Every call starts with one of these, or with a tool's name just before one.
pub(super) const CALL_STARTS: [char; 3] = ['{', '<', '['];

/// Calls that stand together, and the bytes of the text that they take.
pub(super) struct Found {
    pub(super) calls: Vec<ToolCall>,
    pub(super) span: Range<usize>,
}

/// The calls in `text`, in order.
pub(super) fn scan(text: &str, tools: &[Value]) -> Vec<Found> {
    let mut all: Vec<Found> = Vec::new();
    let mut at = 0;
    while let Some(skipped) = text[at..].find(CALL_STARTS).filter(|_| !tools.is_empty()) {
        let start = at + skipped;
        let free = all.last().map_or(0, |found| found.span.end);
        let rest = &text[start..];
        let one = |(call, after)| (vec![call], after);
        let prefix = name_prefix(&text[free..start], tools).filter(|_| rest.starts_with('{'));
        let found = match prefix {
            Some((called, _)) => literal::json(rest)
                .map(|(arguments, after)| (Ok((called.into(), arguments)), after)),
            None => json(rest, tools)
                .or_else(|| function_tag(rest, tools))
                .or_else(|| gemma(rest))
                .or_else(|| named_tag(start == 0, rest, tools)),
        };
        at = start + 1;
        if let Some((calls, after)) = found.map(one).or_else(|| pythonic(rest, tools)) {
            at = text.len() - after.len();
            all.push(Found { calls, span: start - prefix.map_or(0, |(_, len)| len)..at });
        }
    }
    all
}

/// The tool whose name `before` ends with, as in `f{…}`, `f({…})` or Mistral's `f[ARGS]{…}`, and the
/// length of that end.
fn name_prefix<'a>(before: &'a str, tools: &[Value]) -> Option<(&'a str, usize)> {
    let text = before.trim_end_matches("[ARGS]").trim_end_matches('(');
    let text =
        text.trim_end_matches(char::is_alphanumeric).strip_suffix("[CALL_ID]").unwrap_or(text);
    let word = text.rsplit(|c| !literal::is_in_identifier(c)).next()?;
    // A full stop may end the sentence before, or a namespace.
    let known =
        [word, word.rsplit('.').next()?].into_iter().find(|it| named(tools, it).is_some())?;
    Some((known, before.len() - text.len() + known.len()))
}

/// `{"name": …, "arguments": {…}}`, or with `parameters`.
fn json<'a>(text: &'a str, tools: &[Value]) -> Option<(ToolCall, &'a str)> {
    let (object, after) = literal::json::<Map<String, Value>>(text)?;
    let called = object.get("name")?.as_str()?.to_owned();
    let arguments = match object.get("arguments").or(object.get("parameters")) {
        Some(Value::String(encoded)) => serde_json::from_str(encoded).ok(),
        Some(arguments) => arguments.as_object().cloned(),
        None => named(tools, &called).map(|_| Some(Map::new()))?,
    };
    Some((with_arguments(&called, arguments), after))
}

/// A call of `called`, if its `arguments` could be read.
pub(super) fn with_arguments(called: &str, arguments: Option<Map<String, Value>>) -> ToolCall {
    let call = arguments.map(|arguments| (called.to_owned(), arguments));
    call.ok_or_else(|| "the arguments must be a JSON object".into())
}

/// `<function=NAME><parameter=KEY>value</parameter></function>`.
fn function_tag<'a>(text: &'a str, tools: &[Value]) -> Option<(ToolCall, &'a str)> {
    let (inside, after) = text.strip_prefix("<function=")?.split_once("</function>")?;
    let (called, body) = inside.split_once('>')?;
    let tool = named(tools, called).unwrap_or(&Value::Null);
    let mut arguments: Map<_, _> = serde_json::from_str(body).unwrap_or_default();
    for parameter in body.split("<parameter=").skip(1) {
        let (key, value) = parameter.split_once("</parameter>")?.0.split_once('>')?;
        // Templates put one line break on each side. Any more are the value's, as a file's last is.
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), typed(tool, key, value));
    }
    Some((Ok((called.to_owned(), arguments)), after))
}

/// Gemma 4's `<|tool_call>call:NAME{key:value}`.
fn gemma(text: &str) -> Option<(ToolCall, &str)> {
    let (called, rest) = literal::identifier(text.strip_prefix("<|tool_call>call:")?);
    let (arguments, after) = literal::members(rest.strip_prefix('{')?, '}')?;
    Some((Ok((called.to_owned(), arguments)), after))
}

/// Llama's `[f(key=value), …]` of known tools, or OLMo's `<function_calls>` with a call on each line.
fn pythonic<'a>(text: &'a str, tools: &[Value]) -> Option<(Vec<ToolCall>, &'a str)> {
    let call = |text: &'a str| {
        let (called, rest) = literal::identifier(text);
        let (arguments, after) = literal::members(rest.strip_prefix('(')?, ')')?;
        Some(((called.to_owned(), arguments), after))
    };
    let (calls, after) = if let Some(list) = text.strip_prefix('[') {
        let known = |text| call(text).filter(|((called, _), _)| named(tools, called).is_some());
        literal::separated(list, ']', known)?
    } else {
        let mut rest = text.strip_prefix("<function_calls>")?;
        let mut calls = Vec::new();
        while let Some((found, after)) = call(rest.trim_start()) {
            calls.push(found);
            rest = after;
        }
        (calls, rest)
    };
    (!calls.is_empty()).then(|| (calls.into_iter().map(Ok).collect(), after))
}

/// `<NAME>value</NAME>`, for a tool with one required argument. A tag that opens the turn may be
/// left unclosed, since it can have been written for a model that has yet to learn the form.
fn named_tag<'a>(opens_turn: bool, text: &'a str, tools: &[Value]) -> Option<(ToolCall, &'a str)> {
    tools.iter().find_map(|tool| {
        let called = name(tool);
        let rest = text.strip_prefix('<')?.strip_prefix(called)?.strip_prefix('>')?;
        let [key] = required(tool).try_into().ok()?;
        let (value, after) =
            rest.split_once(&format!("</{called}>")).or(opens_turn.then_some((rest, "")))?;
        let arguments = Map::from_iter([(key.to_owned(), typed(tool, key, value.trim()))]);
        Some((Ok((called.to_owned(), arguments)), after))
    })
}
