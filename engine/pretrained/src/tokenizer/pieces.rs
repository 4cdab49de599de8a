//! The text of tokens, one by one.

use super::Tokenizer;

impl Tokenizer {
    /// The text that each of `ids` adds; for special tokens, only `with_special`. Where a character
    /// takes several tokens, the last of them has it and the others are empty.
    pub fn pieces(&self, ids: &[u32], with_special: bool) -> Vec<String> {
        let mut stream = self.inner.decode_stream(!with_special);
        let mut piece = |id: &u32| {
            stream.step(*id).map(Option::unwrap_or_default).unwrap_or_else(|_| {
                // The token has changed the text before it, so decoding starts afresh.
                stream = self.inner.decode_stream(!with_special);
                self.inner.decode(&[*id], !with_special).unwrap_or_default()
            })
        };
        ids.iter().map(&mut piece).collect()
    }
}
