//! Frees the sliding-window layers' part of the pages that no sequence will attend to again.

use rollgraph_device::PAGE_TOKENS;

use super::Decoder;
use crate::kv_cache::first_tokens;

impl Decoder {
    /// Frees what is outside every window. All the tokens that have pages must have been computed.
    ///
    /// A prompt that began with another's pages also keeps the window at which it branched off, so
    /// that later prompts can still share such a beginning, as they do a system message.
    pub(super) fn free_outside_windows(&mut self) {
        let Some(mut windows) = self.cache.windows() else { return };
        for cached in self.sequences.values().filter_map(|sequence| sequence.cached.as_ref()) {
            windows.keep_end_of(cached.prefix.spans.iter().chain(&cached.spans));
            windows.keep_end_of(
                first_tokens(&cached.prefix.spans, cached.prefix.reused_tokens).iter(),
            );
        }
        let partial =
            self.slots.iter().filter_map(|slot| Some(slot.partial.as_ref()?.prefilled().1));
        for prompt in partial.chain(self.prefix_cache.prompts()) {
            windows.keep_end_of(prompt.spans.iter());
        }
        self.cache.free_outside(&windows);
    }

    /// The most tokens that a pass may add to one sequence, leaving `spare_pages` free. With windows, a
    /// sequence may be longer than the free pages, and fits only if it is computed in chunks.
    pub(super) fn chunk_limit(&self, spare_pages: usize) -> usize {
        match self.cache.has_windows() {
            true => {
                self.free_pages().saturating_sub(spare_pages).max(1).saturating_mul(PAGE_TOKENS)
            }
            false => usize::MAX,
        }
    }
}
