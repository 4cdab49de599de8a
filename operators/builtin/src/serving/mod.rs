//! An endpoint's requests on a decoder: for the `serve` operator, and for an agent's episodes.

mod operator;
mod requests;

pub use self::operator::{Listening, add_server};
pub(crate) use self::requests::{Order, Requests, filters};
