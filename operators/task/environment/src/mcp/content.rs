//! MCP's tools and results as a model reads them. OpenEnv spells the same keys in snake case.

use std::sync::Once;

use rollgraph_error::warn;
use serde_json::{Value, json};

use crate::Outcome;
use crate::play::failure;

/// An MCP tool in the form that chat templates take.
pub(crate) fn declared(tool: &Value) -> Value {
    let function = json!({
        "name": tool["name"],
        "description": tool["description"].as_str().unwrap_or_default(),
        "parameters": either(tool, "inputSchema", "input_schema"),
    });
    json!({"type": "function", "function": function})
}

/// The observation of a tool's `result`.
pub(crate) fn outcome(result: &Value) -> Outcome {
    let blocks = result["content"].as_array().map_or(&[][..], Vec::as_slice);
    let text = match either(result, "structuredContent", "structured_content") {
        structured if blocks.is_empty() && !structured.is_null() => structured.to_string(),
        _ => blocks.iter().map(block_text).collect::<Vec<_>>().join("\n"),
    };
    if either(result, "isError", "is_error") == true { failure(&text) } else { Outcome::new(text) }
}

fn block_text(block: &Value) -> String {
    static WARNED: Once = Once::new();
    let text = [&block["text"], &block["resource"]["text"], &block["uri"]];
    text.into_iter().find_map(Value::as_str).map(str::to_owned).unwrap_or_else(|| {
        let kind = block["type"].as_str().unwrap_or("data");
        WARNED.call_once(|| {
            warn!("a tool answered with `{kind}`, of which the model reads only that word")
        });
        format!("[{kind}]")
    })
}

fn either<'a>(object: &'a Value, camel_case: &str, snake_case: &str) -> &'a Value {
    object.get(camel_case).unwrap_or(&object[snake_case])
}
