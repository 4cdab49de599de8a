//! Reads a model's turn: its reasoning, what it says, and its tool calls.

mod literal;
mod message;
mod schema;
mod sections;
mod syntax;

pub use message::AssistantMessage;
pub(crate) use message::find;
pub(crate) use schema::{name, required};
pub use sections::MARKERS;
pub(crate) use syntax::ToolCall;
