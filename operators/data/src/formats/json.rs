//! JSON Lines, and JSON that lists its rows.

use std::sync::Arc;

use rollgraph_error::{Error, Result};
use serde_json::Value;

use super::{Codec, json_document, json_value};
use crate::Fields;
use crate::cursor::{Cursor, Position};
use crate::part::{Part, Span};
use crate::store::Store;

/// Reads a file that may also be one object that holds all the rows.
pub(crate) fn read(name: &str, store: Arc<Store>) -> Result<Part> {
    match json_document::read(name, &store)? {
        Some(part) => Ok(part),
        None => read_lines(name, store),
    }
}

/// Reads rows that follow each other, on one line each or on several, or one array of rows.
pub(crate) fn read_lines(name: &str, store: Arc<Store>) -> Result<Part> {
    let mut cursor = Cursor::new(name, &store, Position::START);
    let mut spans = Vec::new();
    if cursor.skip_space()? == Some(b'[') {
        spans = list(&mut cursor)?;
        if cursor.skip_space()?.is_some() {
            let error = Error::input("more follows the list of rows")
                .hint(r#"keep one list, or one object a line, such as {"messages": [...]}"#);
            return Err(cursor.blame(cursor.position().line, error));
        }
    }
    while cursor.skip_space()?.is_some() {
        spans.push(row(&mut cursor)?);
        // Rows pasted from an array keep their commas.
        cursor.eat(b',')?;
    }
    Ok(Part { name: name.to_owned(), store, codec: Codec::Json, spans })
}

/// Checks the array of rows at the cursor.
pub(crate) fn list(cursor: &mut Cursor) -> Result<Vec<Span>> {
    let mut spans = Vec::new();
    each_item(cursor, b']', |cursor| row(cursor).map(|span| spans.push(span)))?;
    Ok(spans)
}

/// Lets `item` take each item of the array or object at the cursor, up to the `closer`.
pub(crate) fn each_item(
    cursor: &mut Cursor,
    closer: u8,
    mut item: impl FnMut(&mut Cursor) -> Result<()>,
) -> Result<()> {
    cursor.bump()?;
    let mut separated = true;
    let error = loop {
        match cursor.skip_space()? {
            Some(byte) if byte == closer => return cursor.bump().map(drop),
            Some(_) if separated => item(cursor)?,
            Some(_) => {
                break Error::input("a comma is missing before this item")
                    .hint("put a comma between the items of a list");
            }
            None => {
                break Error::input(format!(
                    "the file ends before its closing `{}`",
                    closer as char
                ))
                .hint("it is cut short: export or download it again");
            }
        }
        cursor.skip_space()?;
        separated = cursor.eat(b',')?;
    };
    Err(cursor.blame(cursor.position().line, error))
}

/// Checks the row at the cursor.
pub(crate) fn row(cursor: &mut Cursor) -> Result<Span> {
    let start = cursor.position();
    let checked = json_value::take(cursor).and_then(|bytes| decode(&bytes).map(|_| bytes));
    Ok(Span::new(start, &checked.map_err(|e| cursor.blame(start.line, e))?))
}

/// A row is an object, or a string that stands for the column `text`.
pub(crate) fn decode(bytes: &[u8]) -> Result<Fields> {
    let kind = match json_value::parse(bytes)? {
        Value::Object(fields) => return Ok(fields),
        text @ Value::String(_) => return Ok(Fields::from_iter([("text".to_owned(), text)])),
        Value::Array(_) => "a list",
        Value::Null => "null",
        Value::Number(_) => "a number",
        Value::Bool(_) => "true or false",
    };
    Err(Error::input(format!("this row is {kind}, not an object with columns"))
        .hint(r#"write each row as an object, such as {"prompt": "Hello"} or {"messages": [...]}"#))
}
