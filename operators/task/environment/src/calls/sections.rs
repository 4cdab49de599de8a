//! Divides a turn into the model's reasoning and what it says.

/// The tokens that mark reasoning and tool calls. A tokenizer that counts them as special must keep
/// them when it decodes a turn for [`AssistantMessage::parse`](crate::AssistantMessage::parse).
pub const MARKERS: &[&str] = &[
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function_calls>",
    "</function_calls>",
    // Mistral
    "[THINK]",
    "[/THINK]",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    // Gemma 4
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    // Harmony, the format of gpt-oss
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
];

/// What opens and closes reasoning.
const REASONING_TAGS: [(&str, &str); 3] =
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")];

/// A turn, without the markers between its parts.
#[derive(Default)]
pub(super) struct Sections<'a> {
    pub(super) reasoning: String,
    /// What is not reasoning. Outside Harmony, the calls are within it.
    pub(super) said: String,
    /// In Harmony, each message to a tool: the tool's name, and the text of its arguments.
    pub(super) addressed: Option<Vec<(&'a str, &'a str)>>,
}

impl<'a> Sections<'a> {
    pub(super) fn of(text: &'a str, has_tools: bool) -> Self {
        let opening = text.trim_start();
        let to_tool = opening.strip_prefix("to=").filter(|_| has_tools);
        let after_recipient =
            to_tool.map_or(opening, |rest| rest.trim_start_matches(is_in_recipient));
        if after_recipient.starts_with("<|channel|>") {
            return Self::harmony(opening);
        }
        let tagged = |(open, close): (&str, &str)| {
            let inside = opening.strip_prefix(open)?;
            Some(inside.split_once(close).unwrap_or((inside, "")))
        };
        match REASONING_TAGS.into_iter().find_map(tagged) {
            Some((reasoning, said)) => Self {
                reasoning: reasoning.trim().into(),
                said: said.trim_start().into(),
                addressed: None,
            },
            None => Self { said: text.into(), ..Self::default() },
        }
    }

    /// Each message is a header with a channel and perhaps a recipient, `<|message|>` and a body.
    fn harmony(text: &'a str) -> Self {
        let mut reasoning = Vec::new();
        let mut said = Vec::new();
        let mut addressed = Vec::new();
        for (header, body) in text.split("<|start|>").filter_map(|it| it.split_once("<|message|>"))
        {
            let body = body.trim();
            if let Some((_, rest)) = header.split_once("to=") {
                let recipient = rest.split(|c| !is_in_recipient(c)).next().unwrap_or_default();
                addressed.push((recipient.strip_prefix("functions.").unwrap_or(recipient), body));
            } else if header.contains("<|channel|>analysis") {
                reasoning.push(body);
            } else {
                said.push(body);
            }
        }
        let joined = |bodies: Vec<&str>| bodies.join("\n").trim().to_owned();
        Self { reasoning: joined(reasoning), said: joined(said), addressed: Some(addressed) }
    }
}

fn is_in_recipient(c: char) -> bool {
    c.is_ascii_graphic() && c != '<'
}

/// `text` without an end that may yet grow into a marker or into the opening of reasoning.
pub(super) fn without_open_marker(text: &str) -> &str {
    let openings = REASONING_TAGS.iter().map(|(open, _)| open);
    let begun = |marker: &&str| (1..marker.len()).rev().find(|len| text.ends_with(&marker[..*len]));
    &text[..text.len() - MARKERS.iter().chain(openings).filter_map(begun).max().unwrap_or(0)]
}
