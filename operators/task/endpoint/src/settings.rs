//! What an endpoint is set up with, and the settings that it gives the sampler.

use std::sync::Arc;
use std::time::Duration;

use rollgraph_pretrained::Tokenizer;
use serde::{Deserialize, Serialize};

/// The model behind an endpoint.
pub struct ServedModel {
    /// The name that `/v1/models` lists.
    pub name: String,
    /// The model's tokenizer and chat template.
    pub tokenizer: Arc<Tokenizer>,
    /// The number of tokens in the model's vocabulary.
    pub vocab: usize,
    /// The most tokens of a prompt and its response together.
    pub context_tokens: usize,
    /// The settings of a request that gives none. In an episode, they replace the request's own.
    pub filters: Filters,
}

/// Who may use an endpoint.
pub enum Access {
    /// Every program that can reach it, but no web page.
    Open,
    /// Those who have this key.
    Key(String),
    /// Those who have the key of an open [`Episode`](crate::Episode).
    Episodes,
}

/// The bounds on what clients may make an endpoint hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most requests that are being answered or wait for that.
    pub requests: usize,
    /// The most bytes in a request's body.
    pub body_bytes: usize,
    /// How long a client may take to send a request's head or its body, or leave a reply unread.
    pub idle: Duration,
}

impl Limits {
    /// The limits of a server that is given none.
    pub const DEFAULT: Self =
        Self { requests: 512, body_bytes: 4 << 20, idle: Duration::from_secs(30) };
}

/// How the model's distribution is changed before a token is drawn from it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filters {
    /// The temperature; 0 is greedy.
    pub temperature: f32,
    /// The threshold of nucleus sampling; 1 is off.
    pub top_p: f32,
    /// Sample among this many likeliest tokens; 0 is off.
    pub top_k: usize,
    /// Leave out the tokens below this share of the likeliest's probability; 0 is off.
    pub min_p: f32,
    /// Above 1, the tokens of the prompt and of the response so far are less likely.
    pub repetition_penalty: f32,
}

/// How the responses of a [`Generation`](crate::Generation) are sampled and ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SamplingSettings {
    /// The temperature and the other filters.
    pub filters: Filters,
    /// End tokens are banned until a response has this many tokens.
    pub min_tokens: usize,
    /// The most tokens in a response: at least 1, and within the model's context.
    pub max_tokens: usize,
    /// The tokens that end a response.
    pub end_ids: Vec<u32>,
    /// How many of the likeliest tokens are wanted at each position.
    pub top_logprobs: usize,
}
