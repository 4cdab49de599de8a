//! A JSON file that is one object: a wrapper around the rows, or one of pandas' layouts.

use std::sync::Arc;

use rollgraph_error::{Error, Result};
use serde_json::Value;

use super::{Codec, json, json_value};
use crate::Fields;
use crate::columns::{is_among, is_usual, listed};
use crate::cursor::{Cursor, Position};
use crate::messages::is_message;
use crate::part::{Part, Span, Transposer};
use crate::store::Store;

const WRAPPERS: &[&str] = &["data", "rows", "records", "examples", "instances", "items"];

/// A key of the outer object, with an index of what it holds.
struct Member {
    name: String,
    start: Position,
    /// `[`, `{`, or the first byte of a scalar.
    opener: u8,
    items: Vec<Span>,
    /// The first item, which shows what kind the others are.
    first: Value,
    /// A checksum of an object's keys: pandas' columns all have the same row labels.
    labels: u32,
}

impl Member {
    fn is_list_of_rows(&self) -> bool {
        self.opener == b'[' && self.first.is_object() && !is_message(&self.first)
    }

    fn is_container(&self) -> bool {
        matches!(self.opener, b'[' | b'{') && !is_message(&self.first)
    }
}

/// The rows that the object holds, or `None` if the file is not one such object.
pub(super) fn read(name: &str, store: &Arc<Store>) -> Result<Option<Part>> {
    let mut cursor = Cursor::new(name, store, Position::START);
    if cursor.skip_space()? != Some(b'{') {
        return Ok(None);
    }
    let members = members(&mut cursor)?;
    if cursor.skip_space()?.is_some() {
        return Ok(None);
    }
    let in_place =
        |spans| Part { name: name.to_owned(), store: store.clone(), codec: Codec::Json, spans };
    let listed_in = |member: &Member| {
        json::list(&mut Cursor::new(name, store, member.start)).map(|spans| Some(in_place(spans)))
    };
    let named = |name: &str| members.iter().find(|member| member.name == name);
    let has_columns = members.iter().any(|member| is_usual(&member.name));
    let lists: Vec<&Member> = members.iter().filter(|member| member.is_list_of_rows()).collect();

    if has_columns {
        // A single row has a text or a conversation where a table has a column of them.
        let is_table = members.iter().filter(|m| is_usual(&m.name)).all(Member::is_container);
        let holds_rows =
            |list: &&&Member| !is_usual(&list.name) && holds_usual_columns(&list.first);
        return match lists.iter().filter(holds_rows).collect::<Vec<_>>()[..] {
            [list] if !is_table => listed_in(list),
            _ if is_table => from_columns(name, store, &members).map(Some),
            _ => Ok(None),
        };
    }
    if let (Some(columns), Some(data)) = (named("columns"), named("data"))
        && data.first.is_array()
    {
        return from_split(name, store, columns, data).map(Some);
    }
    let wrappers: Vec<_> = lists.iter().filter(|list| is_among(&list.name, WRAPPERS)).collect();
    match (&wrappers[..], &lists[..]) {
        (&[&list], _) | (_, &[list]) => listed_in(list),
        (_, [_, _, ..]) => {
            let names = listed(lists.iter().map(|list| &list.name));
            Err(Error::input(format!("this file holds several lists of rows: {names}"))
                .hint("save the one to use in a file of its own"))
        }
        _ if members.is_empty() => Ok(Some(in_place(Vec::new()))),
        _ if members.iter().all(|m| m.opener == b'{' && m.name.parse::<u64>().is_ok()) => {
            let row = |member: &Member| json::row(&mut Cursor::new(name, store, member.start));
            Ok(Some(in_place(members.iter().map(row).collect::<Result<_>>()?)))
        }
        _ => match &members[..] {
            [only] if only.opener == b'[' && only.is_container() => listed_in(only),
            all if all.iter().all(Member::is_container) => from_columns(name, store, all).map(Some),
            _ => Ok(None),
        },
    }
}

fn holds_usual_columns(row: &Value) -> bool {
    row.as_object().is_some_and(|fields| fields.keys().any(|key| is_usual(key)))
}

fn members(cursor: &mut Cursor) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    json::each_item(cursor, b'}', |cursor| {
        let name = key(cursor)?;
        let opener = cursor.skip_space()?.unwrap_or_default();
        let start = cursor.position();
        let (mut items, mut first, mut labels) = (Vec::new(), None, crc32fast::Hasher::new());
        let mut item = |cursor: &mut Cursor| {
            if opener == b'{' {
                labels.update(key(cursor)?.as_bytes());
                labels.update(b"\0");
            }
            let (span, value) = value(cursor)?;
            items.push(span);
            first.get_or_insert(value);
            Ok(())
        };
        match opener {
            b'[' => json::each_item(cursor, b']', item)?,
            b'{' => json::each_item(cursor, b'}', item)?,
            _ => item(cursor)?,
        }
        // Only a list's first item is looked at, and a file keyed by row has many members.
        let first = first.filter(|_| opener == b'[').unwrap_or_default();
        members.push(Member { name, start, opener, items, first, labels: labels.finalize() });
        Ok(())
    })?;
    Ok(members)
}

fn key(cursor: &mut Cursor) -> Result<String> {
    if cursor.peek()? == Some(b'"')
        && let (_, Value::String(key)) = value(cursor)?
        && cursor.skip_space()?.is_some()
        && cursor.eat(b':')?
    {
        return Ok(key);
    }
    let error = Error::input("this is not valid JSON: expected a key in double quotes and a colon")
        .hint("write the file with a JSON library, such as Python's `json.dump`");
    Err(cursor.blame(cursor.position().line, error))
}

fn value(cursor: &mut Cursor) -> Result<(Span, Value)> {
    cursor.skip_space()?;
    let start = cursor.position();
    json_value::take(cursor)
        .and_then(|bytes| Ok((Span::new(start, &bytes), json_value::parse(&bytes)?)))
        .map_err(|e| cursor.blame(start.line, e))
}

fn cell(store: &Store, span: &Span) -> Result<Value> {
    json_value::parse(&span.read(store)?)
}

/// `{"prompt": {"0": …, "1": …}}`, or `{"prompt": […, …]}`.
fn from_columns(name: &str, store: &Store, columns: &[Member]) -> Result<Part> {
    let mut rows = Transposer::new(name)?;
    let Some(model) = columns.first() else { return rows.finish() };
    let shape = |column: &Member| (column.opener, column.items.len(), column.labels);
    if let Some(odd) = columns.iter().find(|column| shape(column) != shape(model)) {
        let names = listed([&model.name, &odd.name]);
        return Err(Error::input(format!("the columns {names} do not have the same rows"))
            .at(format_args!("{name}:{}", odd.start.line))
            .hint("give every column one value a row, or save the rows as a list of objects"));
    }
    for row in 0..model.items.len() {
        let field = |column: &Member| Ok((column.name.clone(), cell(store, &column.items[row])?));
        rows.push(columns.iter().map(field).collect())?;
    }
    rows.finish()
}

/// `{"columns": […], "data": [[…], […]]}`.
fn from_split(name: &str, store: &Store, columns: &Member, data: &Member) -> Result<Part> {
    let label = |span| cell(store, span).map(|v| v.as_str().map_or(v.to_string(), str::to_owned));
    let names: Vec<String> = columns.items.iter().map(label).collect::<Result<_>>()?;
    let mut rows = Transposer::new(name)?;
    for span in &data.items {
        rows.push(match cell(store, span)? {
            Value::Array(cells) if cells.len() == names.len() => {
                Ok(Fields::from_iter(names.iter().cloned().zip(cells)))
            }
            _ => Err(Error::input(format!("this row is not a list of {} values", names.len()))
                .hint("give each row one value for each name in `columns`")),
        })?;
    }
    rows.finish()
}
