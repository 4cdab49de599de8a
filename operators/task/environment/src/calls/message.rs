//! A turn as a chat message, whole or while it is streamed.

use serde_json::{Map, Value};

use super::sections::{Sections, without_open_marker};
use super::syntax::{CALL_STARTS, Found, ToolCall, scan, with_arguments};

/// What families write around and between their calls.
const WRAPPERS: [&str; 12] = [
    "<tool_call>",
    "</tool_call>",
    "<tool_call|>",
    "<|tool_call|>",
    "<|/tool_call|>",
    "<|python_tag|>",
    "</function_calls>",
    "[TOOL_CALLS]",
    "[",
    "]",
    ")",
    ",",
];

/// A model's turn, in the parts that OpenAI's API has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AssistantMessage {
    /// What the model thought before it answered.
    pub reasoning: String,
    /// What the model says, which includes any call that cannot be read.
    pub content: String,
    /// The name and the arguments of each call.
    pub tool_calls: Vec<(String, Map<String, Value>)>,
}

impl AssistantMessage {
    /// Reads a whole turn that was decoded with its [`MARKERS`](crate::MARKERS). Without `tools`,
    /// nothing is a call.
    pub fn parse(text: &str, tools: &[Value]) -> Self {
        let Sections { reasoning, mut said, addressed } = Sections::of(text, !tools.is_empty());
        let mut tool_calls = Vec::new();
        if let Some(addressed) = addressed {
            for (called, arguments) in addressed {
                match harmony_call(called, arguments) {
                    Ok(call) if !tools.is_empty() => tool_calls.push(call),
                    _ => said = format!("{said}\n{arguments}").trim().into(),
                }
            }
            return Self { reasoning, content: said, tool_calls };
        }
        let mut found = scan_spoken(&said, tools);
        found.retain(|found| found.calls.iter().all(Result::is_ok));
        let Some(first) = found.first() else {
            return Self { reasoning, content: said, tool_calls };
        };
        let mut pieces = vec![before_call(&said[..first.span.start])];
        let starts = found.iter().skip(1).map(|next| next.span.start).chain([said.len()]);
        for (found, next) in found.iter().zip(starts) {
            pieces.push(before_call(after_call(&said[found.span.end..next])));
        }
        pieces.retain(|piece| !piece.is_empty());
        tool_calls.extend(found.into_iter().flat_map(|found| found.calls).flatten());
        Self { reasoning, content: pieces.join("\n"), tool_calls }
    }

    /// Reads the start of a turn. The reasoning and the content are prefixes of those of the whole
    /// turn, however it goes on, so they can be streamed. There are no calls yet.
    pub fn parse_partial(text: &str, tools: &[Value]) -> Self {
        let sections = Sections::of(without_open_marker(text), !tools.is_empty());
        let mut content = &sections.said[..];
        if !tools.is_empty() && sections.addressed.is_none() {
            content = content.split(CALL_STARTS).next().unwrap_or_default();
            // The last word may be a tool's name.
            content = content.trim_end_matches(|c: char| c.is_ascii_graphic());
        }
        Self {
            content: content.trim_end().into(),
            reasoning: sections.reasoning,
            ..Self::default()
        }
    }
}

/// The attempts at a call in a turn, in order. What the model only thought is not a call.
pub(crate) fn find(text: &str, tools: &[Value]) -> Vec<ToolCall> {
    if tools.is_empty() {
        return Vec::new();
    }
    let Sections { said, addressed, .. } = Sections::of(text, true);
    if let Some(addressed) = addressed {
        return addressed.into_iter().map(|(called, text)| harmony_call(called, text)).collect();
    }
    let calls: Vec<_> = scan_spoken(&said, tools).into_iter().flat_map(|it| it.calls).collect();
    let spoken = spoken(&said).1;
    if calls.is_empty() && spoken.contains("<tool_call>") {
        return vec![Err(r#"a call must be JSON such as {"name": "…", "arguments": {…}}"#.into())];
    }
    if calls.is_empty() && ["<|tool_call>", "<function_calls>"].iter().any(|it| spoken.contains(it))
    {
        return vec![Err("the call cannot be read".into())];
    }
    calls
}

fn harmony_call(called: &str, arguments: &str) -> ToolCall {
    with_arguments(called, serde_json::from_str(arguments).ok())
}

/// The part of `said` outside any further `<think>` tags, and where it starts.
fn spoken(said: &str) -> (usize, &str) {
    let rest = said.rsplit_once("</think>").map_or(said, |(_, rest)| rest);
    (said.len() - rest.len(), rest.split_once("<think>").map_or(rest, |(spoken, _)| spoken))
}

fn scan_spoken(said: &str, tools: &[Value]) -> Vec<Found> {
    let (start, spoken) = spoken(said);
    let moved = |Found { calls, span }| Found { calls, span: start + span.start..start + span.end };
    scan(spoken, tools).into_iter().map(moved).collect()
}

/// `text` without the wrappers that open a call after it.
fn before_call(mut text: &str) -> &str {
    let opening = || WRAPPERS.iter().filter(|wrapper| wrapper.starts_with(CALL_STARTS));
    while let Some(rest) = opening().find_map(|wrapper| text.trim_end().strip_suffix(wrapper)) {
        text = rest;
    }
    text.trim_end()
}

/// `text` without the wrappers that close a call before it.
fn after_call(mut text: &str) -> &str {
    while let Some(rest) = WRAPPERS.iter().find_map(|it| text.trim_start().strip_prefix(it)) {
        text = rest;
    }
    text.trim_start()
}
