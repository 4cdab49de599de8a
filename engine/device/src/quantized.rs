//! What a device does with quantised weights besides computing with them.

use crate::buffer::{Buffer, View};

/// Moves quantised weights as they are. [`Buffer::from_words`] is the way back.
pub trait QuantizedWeights {
    /// A scratch copy of the words of `blocks`, whose rows are whole blocks, as an f32 buffer that
    /// copies, collectives and offloading take. Nothing may compute with it.
    fn words_of(&self, blocks: View) -> Buffer;
}
