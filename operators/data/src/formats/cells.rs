//! Splits delimited text into records.
//!
//! The `csv` crate accepts any input by design: an unclosed quote silently takes in the rows after
//! it. Here that must be an error with its line.

use rollgraph_error::{Error, Result};

use crate::cursor::{Cursor, Position};
use crate::limits::{COLUMNS_MAX, ROW_BYTES_MAX, too_long, too_wide};

#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    pub separator: u8,
    /// Whether a space follows each separator.
    pub padded: bool,
    /// Whether a quote at the start of a cell opens a quoted cell.
    pub quoted: bool,
}

pub(crate) struct Record {
    pub start: Position,
    /// As in the file, without the line end.
    pub bytes: Vec<u8>,
    pub cells: Vec<String>,
    /// Whether a quoted cell has text after its closing quote.
    pub has_stray_quote: bool,
}

impl Record {
    /// The number of cells that are not blank.
    pub(crate) fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }
}

impl Dialect {
    /// The next record that is not blank.
    pub(crate) fn next_filled(self, cursor: &mut Cursor) -> Result<Option<Record>> {
        while cursor.peek()?.is_some() {
            cursor.eat_byte_order_mark()?;
            let line = cursor.position().line;
            let record = self.record(cursor).map_err(|e| cursor.blame(line, e))?;
            if record.filled() > 0 {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    pub(crate) fn record(self, cursor: &mut Cursor) -> Result<Record> {
        let start = cursor.position();
        let mut record =
            Record { start, bytes: Vec::new(), cells: Vec::new(), has_stray_quote: false };
        loop {
            let cell = self.cell(cursor, &mut record)?;
            record.cells.push(cell);
            if record.cells.len() > COLUMNS_MAX {
                return Err(too_wide());
            }
            if !cursor.eat(self.separator)? {
                cursor.eat_line_end()?;
                return Ok(record);
            }
            record.bytes.push(self.separator);
            if self.padded && cursor.eat(b' ')? {
                record.bytes.push(b' ');
            }
        }
    }

    fn cell(self, cursor: &mut Cursor, record: &mut Record) -> Result<String> {
        let bytes = &mut record.bytes;
        let quoted =
            if self.quoted && cursor.eat(b'"')? { Some(take_quoted(cursor, bytes)?) } else { None };
        let from = bytes.len();
        cursor.take_until([self.separator; 2], bytes)?;
        let rest = String::from_utf8_lossy(&bytes[from..]);
        record.has_stray_quote |= quoted.is_some() && !rest.trim().is_empty();
        Ok(quoted.unwrap_or_else(|| rest.into_owned()))
    }
}

/// The text of a cell whose opening quote the cursor has just passed.
fn take_quoted(cursor: &mut Cursor, bytes: &mut Vec<u8>) -> Result<String> {
    bytes.push(b'"');
    let from = bytes.len();
    loop {
        cursor.take_until([b'"'; 2], bytes)?;
        let Some(byte) = cursor.bump()? else {
            return Err(Error::input("a quote in this row is never closed")
                .hint("close it, and double each quote inside a quoted cell"));
        };
        bytes.push(byte);
        if bytes.len() > ROW_BYTES_MAX {
            return Err(too_long());
        }
        if byte == b'"' {
            if !cursor.eat(b'"')? {
                let text = String::from_utf8_lossy(&bytes[from..bytes.len() - 1]);
                // A text reads the same whichever system saved the file.
                return Ok(text.replace("\"\"", "\"").replace("\r\n", "\n"));
            }
            bytes.push(b'"');
        }
    }
}
