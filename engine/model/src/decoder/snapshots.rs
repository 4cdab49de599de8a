//! The recurrent states that a cached prompt keeps.
//!
//! Keys and values can be read up to any token, but a recurrent layer can go on only from a token after
//! which its state was kept. A prompt keeps the state at its end, from which its responses fork. Where it
//! begins like a cached prompt that has no state there, it computes that prefix again and keeps a state for
//! the prompts that follow.

use std::ops::Range;

use rollgraph_device::PAGE_TOKENS;

use crate::recurrent_state::{RecurrentState, StateLinks, StatePool};

/// The most states that a prompt's prefill adds: one at its end, and one where it branches off or where its
/// last chunk ended.
pub(super) const PREFILL_STATES: usize = 2;

/// States that no later pass changes, in the order of their tokens. A model with no recurrent layer has none.
#[derive(Clone, Default)]
pub(super) struct Snapshots(Vec<Snapshot>);

#[derive(Clone)]
struct Snapshot {
    /// The number of tokens that the state has seen.
    tokens: usize,
    state: RecurrentState,
    /// Whether it only serves the prompt's next chunk.
    ends_chunk: bool,
}

/// One pass's part of a prompt.
pub(super) struct Prefill {
    /// The tokens that it computes. Those before them are reused.
    pub(super) tokens: Range<usize>,
    /// The row of the first of them in the batch.
    pub(super) first_row: usize,
    /// The most tokens that the prompt has in common with any cached one.
    pub(super) common: usize,
    /// Whether more of the prompt follows.
    pub(super) is_chunk: bool,
}

impl Snapshots {
    /// How many of the `common` first tokens of this prompt another need not compute.
    pub(super) fn reusable(&self, common: usize) -> usize {
        if self.0.is_empty() {
            return common;
        }
        self.0.iter().map(|own| own.tokens).rfind(|tokens| *tokens <= common).unwrap_or(0)
    }

    /// The states of a prompt that reuses a prefix of this one. Its `prefill` goes on from one of these, and
    /// stores the new ones.
    pub(super) fn continued(
        &self,
        prefill: Prefill,
        pool: &StatePool,
        links: &mut StateLinks,
    ) -> Self {
        let Prefill { tokens, first_row, common, is_chunk } = prefill;
        if let Some(start) = self.0.iter().find(|own| own.tokens == tokens.start) {
            links.load(first_row, &start.state);
        }
        let inherited = self.0.iter().filter(|own| own.tokens <= tokens.start && !own.ends_chunk);
        let mut kept = Vec::from_iter(inherited.cloned());
        // The earliest is the one that most prompts share. Each turn of a conversation would add another.
        if kept.len() > 2 {
            kept.drain(1..kept.len() - 1);
        }
        // Rounding down leaves out the few tokens that two prompts share by chance.
        let branch = common - common % PAGE_TOKENS;
        let within = Some(branch).filter(|branch| (tokens.start + 1..tokens.end).contains(branch));
        for end in within.into_iter().chain([tokens.end]) {
            let Some(state) = pool.new_state() else { break };
            links.store(first_row + end - tokens.start - 1, &state);
            kept.push(Snapshot { tokens: end, state, ends_chunk: is_chunk && end != branch });
        }
        Self(kept)
    }

    /// Adds the `state` after so many `tokens`, which are more than any other has seen.
    pub(super) fn push(&mut self, tokens: usize, state: RecurrentState) {
        self.0.push(Snapshot { tokens, state, ends_chunk: false });
    }

    /// The state after the prompt's last token.
    pub(super) fn last(&self) -> Option<&RecurrentState> {
        self.0.last().map(|own| &own.state)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
