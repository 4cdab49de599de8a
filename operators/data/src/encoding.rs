//! Turns the encodings that people save text in into UTF-8.

use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use rollgraph_error::{Error, Result};

use crate::cursor::{Cursor, Position};
use crate::store::{Spool, Store};

/// Western text seldom has this many accents in a row; in other scripts nearly every word does.
const FOREIGN_RUN_BYTES: usize = 4;

/// The same text as valid UTF-8. `head` is its first bytes.
pub(crate) fn to_utf8(name: &str, store: Store, head: &[u8]) -> Result<Store> {
    let encoding = match utf16(head) {
        Some(encoding) => encoding,
        None => match decode(&store, UTF_8, |_| Ok(()))? {
            None => return Ok(store),
            Some(_) if is_windows_1252(&store)? => WINDOWS_1252,
            Some(offset) => return Err(not_utf8(name, &store, offset)?),
        },
    };
    let mut spool = Spool::new()?;
    if let Some(offset) = decode(&store, encoding, |text| spool.append(text))? {
        return Err(Error::input(format!("this UTF-16 text is damaged near byte {offset}"))
            .hint("save the file again, as UTF-8"));
    }
    Ok(Store::file(spool.finish()?))
}

/// UTF-16 by its byte-order mark, or by the zero byte beside each ASCII letter.
pub(crate) fn utf16(head: &[u8]) -> Option<&'static Encoding> {
    let mostly =
        |is: fn(&[u8]) -> bool| head.chunks_exact(2).filter(|p| is(p)).count() * 4 > head.len();
    if head.starts_with(b"\xFF\xFE") || mostly(|pair| pair[0] >= b'\t' && pair[1] == 0) {
        Some(UTF_16LE)
    } else if head.starts_with(b"\xFE\xFF") || mostly(|pair| pair[0] == 0 && pair[1] >= b'\t') {
        Some(UTF_16BE)
    } else {
        None
    }
}

/// Feeds the text to `sink` as UTF-8. Returns the offset of the first malformed bytes, if any.
fn decode(
    store: &Store,
    encoding: &'static Encoding,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Option<u64>> {
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let mut text = Vec::new();
    let mut offset = 0;
    loop {
        let chunk = store.chunk(offset)?;
        // A byte becomes at most three, and a few may be left over from the chunk before.
        text.resize(3 * chunk.len() + 16, 0);
        let is_last = chunk.is_empty();
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(&chunk, &mut text, is_last);
        offset += read as u64;
        if let DecoderResult::Malformed(bad, after) = result {
            return Ok(Some(offset.saturating_sub(u64::from(bad + after))));
        }
        sink(&text[..written])?;
        if is_last {
            return Ok(None);
        }
    }
}

/// Any bytes decode as Windows-1252, so this looks for signs that they are something else:
/// damaged UTF-8, or the legacy encoding of another script.
fn is_windows_1252(store: &Store) -> Result<bool> {
    let mut plausible = true;
    let mut run = Vec::new();
    store.each_chunk(|chunk| {
        for &byte in chunk {
            if byte.is_ascii() || !plausible {
                run.clear();
                continue;
            }
            run.push(byte);
            plausible = run.len() < FOREIGN_RUN_BYTES
                && !matches!(byte, 0x81 | 0x8D | 0x8F | 0x90 | 0x9D)
                && run.utf8_chunks().all(|piece| piece.valid().is_empty());
        }
        Ok(())
    })?;
    Ok(plausible)
}

fn not_utf8(name: &str, store: &Store, offset: u64) -> Result<Error> {
    let mut cursor = Cursor::new(name, store, Position::START);
    while cursor.position().offset < offset && cursor.bump()?.is_some() {}
    let error = Error::input("this line is not UTF-8: the file is damaged or in another encoding")
        .hint("save it as UTF-8, or convert it with `iconv -f ENCODING -t UTF-8`");
    Ok(cursor.blame(cursor.position().line, error))
}
