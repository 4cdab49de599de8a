//! What a tool's JSON schema says of its name and its arguments.

use serde_json::Value;

use super::literal;

/// The `function` part of a tool's schema.
fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

pub(crate) fn name(tool: &Value) -> &str {
    function(tool)["name"].as_str().unwrap_or_default()
}

pub(crate) fn required(tool: &Value) -> Vec<&str> {
    let names = function(tool)["parameters"]["required"].as_array();
    names.into_iter().flatten().filter_map(Value::as_str).collect()
}

/// The tool of this name.
pub(super) fn named<'a>(tools: &'a [Value], called: &str) -> Option<&'a Value> {
    tools.iter().find(|tool| name(tool) == called)
}

/// Bare text as the type that the schema gives the argument `key`.
pub(super) fn typed(tool: &Value, key: &str, text: &str) -> Value {
    let schema = &function(tool)["parameters"]["properties"][key];
    // Pydantic writes an optional argument as `anyOf`.
    let choices = schema["anyOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice);
    let may_be_text = |choice: &Value| match &choice["type"] {
        Value::Null => choice.get("$ref").is_none(),
        Value::Array(kinds) => kinds.iter().any(|kind| kind == "string"),
        kind => kind == "string",
    };
    let parsed = literal::value(text).filter(|(_, rest)| rest.trim().is_empty());
    match parsed {
        Some((value, _)) if !choices.iter().any(may_be_text) => value,
        _ => text.into(),
    }
}
