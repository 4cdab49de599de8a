//! What a server needs of a decoder: settings for each request, a view of a response while it is
//! sampled, and cancellation.

use std::ops::Range;
use std::sync::Arc;

use rollgraph_device::PAGE_TOKENS;
use rollgraph_error::{Error, Result};

use super::Decoder;
use crate::request::{Request, Response, Sampling};

/// How one request's responses are sampled and ended.
pub(super) struct RequestSettings {
    /// The settings, whose budgets and end tokens are not read.
    pub(super) sampling: Sampling<'static>,
    pub(super) end_ids: Vec<u32>,
    /// How many of the likeliest tokens are recorded at each position.
    pub(super) top_logprobs: usize,
}

impl RequestSettings {
    pub(super) fn new(sampling: Sampling, top_logprobs: usize) -> Arc<Self> {
        let end_ids = sampling.end_ids.to_vec();
        Arc::new(Self { sampling: Sampling { end_ids: &[], ..sampling }, end_ids, top_logprobs })
    }
}

/// A response that has started, as it is so far.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The tokens so far.
    pub response: &'a Response,
    /// For each sampled token, the likeliest tokens there and their log-probs, likeliest first.
    /// Empty unless the request asked for them.
    pub top_logprobs: &'a [Vec<(u32, f32)>],
    /// How many of the prompt's tokens were in the KV cache already, and were not computed again.
    pub cached_tokens: usize,
}

impl Decoder {
    /// Queues `request` as [`add`](Self::add) does, with its own `sampling`. The budgets stay the
    /// decoder's. The `top_logprobs` likeliest tokens at each position are recorded.
    pub fn add_with(
        &mut self,
        request: &Request,
        sampling: Sampling,
        top_logprobs: usize,
    ) -> Range<usize> {
        self.queue(request, 0, RequestSettings::new(sampling, top_logprobs))
    }

    /// The most tokens of a prompt and its response together that the model and the KV cache's
    /// budget allow. It is an error if that is none.
    pub fn max_sequence_tokens(&self) -> Result<usize> {
        // A prompt and its response each have a last page that is partly empty.
        let bytes = |pages: usize| self.bytes_alone(pages + 1);
        let all = self.max_positions.div_ceil(PAGE_TOKENS);
        let fitting = (1..=all).take_while(|pages| bytes(*pages) <= self.kv_cache_bytes());
        match fitting.count() {
            0 => Err(Error::input("the KV cache is too small for any request")
                .hint(format!("make `kv_cache_bytes` at least {}", bytes(1)))),
            pages => Ok((pages * PAGE_TOKENS).min(self.max_positions)),
        }
    }

    /// The response `seq_id`, unless it still waits or has been removed.
    pub fn progress(&self, seq_id: usize) -> Option<Progress<'_>> {
        let sequence = self.sequences.get(&seq_id)?;
        Some(Progress {
            response: &sequence.response,
            top_logprobs: &sequence.top_logprobs,
            cached_tokens: sequence.cached.as_ref().map_or(0, |cached| cached.prefix.reused_tokens),
        })
    }

    /// Removes a response, whether it waits, runs or has stopped, and frees its pages. A response
    /// that still waits takes the others of its request with it. An unknown `seq_id` is ignored.
    /// Returns the response so far, if it had started.
    pub fn cancel(&mut self, seq_id: usize) -> Option<Response> {
        let Some(sequence) = self.sequences.get(&seq_id) else {
            for slot in &mut self.slots {
                slot.waiting.retain(|request| {
                    let first = request.first_response;
                    !(first..first + request.keys.len()).contains(&seq_id)
                });
            }
            return None;
        };
        let slot = &mut self.slots[sequence.slot];
        slot.running.remove(&seq_id);
        for owner in slot.in_flight.iter_mut().flat_map(|pass| &mut pass.sampled_for) {
            owner.take_if(|owner| *owner == seq_id);
        }
        Some(self.take(seq_id))
    }
}
