//! Turns a response's tokens into text as they come, and finds its stop strings.

use std::sync::Arc;

use rollgraph_environment::MARKERS;
use rollgraph_pretrained::Tokenizer;

use crate::request::{Api, TextOptions};

/// A completion is decoded after this many of its prompt's tokens, so that it keeps a first space.
const PROMPT_TAIL_TOKENS: usize = 4;
/// Text that still ends within a character after this many tokens is not going to complete it.
const UNREAD_TOKENS_MAX: usize = 64;

pub(crate) struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    options: TextOptions,
    /// The special tokens that stay in the text, although the others are skipped.
    kept: &'static [&'static str],
    /// The last tokens. The first `read` of them are in `text`, and are only context for the rest.
    window: Vec<u32>,
    read: usize,
    /// The text of all the tokens, stop string included.
    text: String,
    /// Where the text for the client ends, once a stop string has been found.
    end: Option<usize>,
    /// How many bytes of `text` have been given out.
    released: usize,
}

impl Detokenizer {
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        api: Api,
        options: TextOptions,
        prompt: &[u32],
    ) -> Self {
        let (kept, window) = match api {
            Api::Chat => (MARKERS, Vec::new()),
            Api::Completions => {
                (&[][..], prompt[prompt.len().saturating_sub(PROMPT_TAIL_TOKENS)..].to_vec())
            }
        };
        let read = window.len();
        Self { tokenizer, options, kept, window, read, text: String::new(), end: None, released: 0 }
    }

    /// Adds a token, and returns whether it completes a stop string, if it `may_stop`.
    pub(crate) fn push(&mut self, id: u32, may_stop: bool) -> bool {
        self.window.push(id);
        let checked = self.text.len();
        let new = self.unread();
        let is_open = new.is_empty() || new.ends_with(char::REPLACEMENT_CHARACTER);
        if !is_open || self.window.len() - self.read >= UNREAD_TOKENS_MAX {
            self.text += &new;
            self.window.drain(..self.read);
            self.read = self.window.len();
        }
        if may_stop {
            self.end = self.first_stop(checked);
        }
        self.end.is_some()
    }

    /// The text that has not been given out yet, less an end that may grow into a stop string.
    pub(crate) fn release(&mut self) -> String {
        let unreleased = &self.text[self.released..];
        let begun = |stop: &String| {
            let mut lens = (1..stop.len().min(unreleased.len() + 1)).rev();
            lens.find(|len| unreleased.as_bytes().ends_with(&stop.as_bytes()[..*len]))
        };
        let held = self.options.stops.iter().filter_map(begun).max().unwrap_or(0);
        self.release_until(self.text.len() - held)
    }

    /// All the text for the client that has not been given out yet.
    pub(crate) fn finish(&mut self) -> String {
        let rest = self.unread();
        self.text += &rest;
        self.read = self.window.len();
        self.release_until(self.end.unwrap_or(self.text.len()))
    }

    /// The text of all the tokens, stop string included.
    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    fn release_until(&mut self, end: usize) -> String {
        let start = self.released;
        self.released = end.max(start);
        self.text[start..self.released].to_owned()
    }

    /// What the tokens that have not been read add to the text.
    fn unread(&self) -> String {
        let (read, unread) = self.window.split_at(self.read);
        let whole = self.decode(&self.window);
        whole.strip_prefix(&self.decode(read)).map_or_else(|| self.decode(unread), str::to_owned)
    }

    fn decode(&self, ids: &[u32]) -> String {
        let text = match self.options.skips_special {
            true => self.tokenizer.decode_keeping(ids, self.kept),
            false => self.tokenizer.decode_with_special(ids),
        };
        text.unwrap_or_default()
    }

    /// Where the client's text ends, if some stop string ends after the first `checked` bytes.
    fn first_stop(&self, checked: usize) -> Option<usize> {
        let find = |stop: &String| {
            let from = self.text.ceil_char_boundary((checked + 1).saturating_sub(stop.len()));
            let start = from + self.text[from..].find(stop)?;
            Some((start, start + stop.len()))
        };
        let stops = self.options.stops.iter().filter(|_| checked < self.text.len());
        let (start, end) = stops.filter_map(find).min()?;
        Some(if self.options.includes_stop { end } else { start })
    }
}
