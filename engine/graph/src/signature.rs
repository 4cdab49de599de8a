//! What an operator declares about itself: its keys and its outputs.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::args::Args;
use crate::key::Key;
use crate::rows::Level;

/// The keys and outputs of an operator, or the keys of a term.
#[derive(Clone, Debug)]
pub struct Signature {
    name: &'static str,
    help: &'static str,
    keys: Vec<Key>,
    outputs: Vec<Output>,
    spread: Spread,
    trains: bool,
    pub(crate) optimizes: bool,
    pub(crate) streams: fn(&Args) -> bool,
}

impl Signature {
    /// A signature with no keys and no outputs.
    pub fn new(name: &'static str, help: &'static str) -> Self {
        let (keys, outputs, spread) = (vec![], vec![], Spread::Whole);
        Self {
            name,
            help,
            keys,
            outputs,
            spread,
            trains: false,
            optimizes: false,
            streams: |_| false,
        }
    }

    /// Adds a key, in the place of any of the same name.
    #[must_use]
    pub fn key(mut self, key: Key) -> Self {
        match self.keys.iter_mut().find(|old| old.name() == key.name()) {
            Some(old) => *old = key,
            None => self.keys.push(key),
        }
        self
    }

    /// Adds an output. The first is the one that `out = "name"` renames.
    #[must_use]
    pub fn output(mut self, output: Output) -> Self {
        self.outputs.push(output);
        self
    }

    /// Says how rows are shared among ranks.
    #[must_use]
    pub fn spread(self, spread: Spread) -> Self {
        Self { spread, ..self }
    }

    /// Says that the operator changes the weights of the model in its first model key.
    #[must_use]
    #[doc(hidden)]
    pub fn trains(self) -> Self {
        Self { trains: true, optimizes: true, ..self }
    }

    /// As [`trains`](Self::trains), for an operator that needs no gradients and no optimizer.
    #[must_use]
    #[doc(hidden)]
    pub fn sets_weights(self) -> Self {
        Self { trains: true, optimizes: false, ..self }
    }

    /// Says that, with keys that pass `test`, the operator can take a step's prompts a few at a time
    /// and in any order, mixed with those of other steps. It then carries no state between steps.
    #[must_use]
    pub fn streams(self, test: fn(&Args) -> bool) -> Self {
        Self { streams: test, ..self }
    }

    /// What `op` or `term` calls it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// One line on what it does.
    pub fn help(&self) -> &'static str {
        self.help
    }

    /// The keys, in the order declared.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// The outputs, in the order declared.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// What [`spread`](Self::spread) declared.
    #[doc(hidden)]
    pub fn row_spread(&self) -> Spread {
        self.spread
    }

    /// Whether [`trains`](Self::trains) was declared.
    #[doc(hidden)]
    pub fn is_training(&self) -> bool {
        self.trains
    }
}

/// How a node's rows are shared among its ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Spread {
    /// One rank sees every row.
    #[default]
    Whole,
    /// Prompts are dealt out to ranks, each with all of its samples.
    Groups,
}

/// What a column holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// Prompts, at [`Level::Prompt`].
    Prompts,
    /// Sequences of tokens, at [`Level::Sample`].
    Sequences,
    /// Numbers, at any level.
    Number,
    /// A number for each key that a row of the data may have, at [`Level::Step`]. An expression
    /// reads it as a number per prompt.
    Keyed,
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Prompts => "prompts",
            Self::Sequences => "sequences",
            Self::Number => "numbers",
            Self::Keyed => "numbers by key",
        })
    }
}

/// A column that an operator makes.
#[derive(Clone, Debug)]
pub struct Output {
    name: &'static str,
    help: &'static str,
    kind: OutputKind,
    pub(crate) derived: bool,
    pub(crate) over: Option<&'static str>,
}

/// The type of an [`Output`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputKind {
    /// See [`Output::prompts`].
    Prompts,
    /// See [`Output::sequences`].
    Sequences,
    /// See [`Output::number`].
    Number(Level),
    /// See [`Output::like`].
    Like(&'static str),
    /// See [`Output::keyed`].
    Keyed,
}

impl Output {
    fn new(name: &'static str, help: &'static str, kind: OutputKind) -> Self {
        Self { name, help, kind, derived: false, over: None }
    }

    /// A column of prompts.
    pub fn prompts(name: &'static str, help: &'static str) -> Self {
        Self::new(name, help, OutputKind::Prompts)
    }

    /// A column of sequences, which starts a new set of samples.
    pub fn sequences(name: &'static str, help: &'static str) -> Self {
        Self::new(name, help, OutputKind::Sequences)
    }

    /// Numbers over the node's first sequences output if it has one, else over its inputs' samples.
    pub fn number(name: &'static str, help: &'static str, level: Level) -> Self {
        Self::new(name, help, OutputKind::Number(level))
    }

    /// As [`number`](Self::number), with the level of the expression in `key`.
    pub fn like(name: &'static str, help: &'static str, key: &'static str) -> Self {
        Self::new(name, help, OutputKind::Like(key))
    }

    /// Numbers by key.
    pub fn keyed(name: &'static str, help: &'static str) -> Self {
        Self::new(name, help, OutputKind::Keyed)
    }

    /// Says that these sequences are made from those that the node reads. A node that works on them
    /// can then read the numbers of those too, for the samples and the tokens that they share.
    #[must_use]
    pub fn derived(self) -> Self {
        Self { derived: true, ..self }
    }

    /// Has these numbers run over the sequences that `key` names.
    #[must_use]
    pub fn over(self, key: &'static str) -> Self {
        Self { over: Some(key), ..self }
    }

    /// The port, which names the column unless `out` renames it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// One line on what it holds.
    pub fn help(&self) -> &'static str {
        self.help
    }

    /// Its type.
    #[doc(hidden)]
    pub fn kind(&self) -> OutputKind {
        self.kind
    }
}
