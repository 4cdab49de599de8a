//! The ragged shape of a batch, and numbers laid out over it.

use std::fmt::{self, Display};
use std::iter::repeat_n;
use std::ops::Range;

use rollgraph_error::{Error, Result};
use serde::{Deserialize, Serialize};

/// What a column has one value for, from the coarsest to the finest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// One value for the whole batch.
    Step,
    /// One value for each prompt, and so for each group of samples.
    Prompt,
    /// One value for each sample.
    Sample,
    /// One value for each token of each sample.
    Token,
}

impl Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Step => "step",
            Self::Prompt => "prompt",
            Self::Sample => "sample",
            Self::Token => "token",
        })
    }
}

/// The shape of a batch. A list may be left empty when nothing needs it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rows {
    /// How many samples each prompt has.
    pub samples: Vec<usize>,
    /// How many tokens each sample has, which may be none.
    pub tokens: Vec<usize>,
}

impl Rows {
    /// How many values a column of this `level` holds.
    pub fn len(&self, level: Level) -> usize {
        match level {
            Level::Step => 1,
            Level::Prompt => self.samples.len(),
            Level::Sample if self.samples.is_empty() => self.tokens.len(),
            Level::Sample => self.samples.iter().sum(),
            Level::Token => self.tokens.iter().sum(),
        }
    }

    /// For each value of the `coarse` level, the positions that it covers at the `fine` level.
    pub(crate) fn spans(&self, coarse: Level, fine: Level) -> Result<Vec<Range<usize>>> {
        let grouped: usize = self.samples.iter().sum();
        let samples = self.len(Level::Sample);
        let lacks_groups = coarse == Level::Prompt && fine > coarse && grouped != samples;
        let lacks_lengths = coarse > Level::Step
            && fine == Level::Token
            && fine > coarse
            && self.tokens.len() != samples;
        if lacks_groups || lacks_lengths {
            return Err(Error::run(format!(
                "the prompts have {grouped} samples, but {} samples have a length",
                self.tokens.len()
            )));
        }
        Ok(match (coarse, fine) {
            (Level::Step, _) => end_to_end([self.len(fine)]),
            (Level::Prompt, Level::Sample) => end_to_end(self.samples.iter().copied()),
            (Level::Sample, Level::Token) => end_to_end(self.tokens.iter().copied()),
            (Level::Prompt, Level::Token) => {
                let groups = end_to_end(self.samples.iter().copied());
                end_to_end(groups.into_iter().map(|group| self.tokens[group].iter().sum()))
            }
            _ => end_to_end(repeat_n(1, self.len(fine))),
        })
    }
}

fn end_to_end(lengths: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0;
    let span = |length| {
        end += length;
        end - length..end
    };
    lengths.into_iter().map(span).collect()
}

/// A column of numbers. NaN stands for "no value".
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Values {
    /// What the column has one number for.
    pub level: Level,
    /// The numbers, by prompt, then sample, then token.
    pub data: Vec<f64>,
}

impl Values {
    /// Repeats each value over the rows that it covers at the same or a finer `level`.
    pub fn broadcast(&self, level: Level, rows: &Rows) -> Result<Values> {
        self.check_len(rows)?;
        if level < self.level {
            let cause = format!("values per {} cannot become values per {level}", self.level);
            return Err(Error::run(cause));
        }
        if level == self.level {
            return Ok(self.clone());
        }
        let spans = rows.spans(self.level, level)?;
        let mut data = Vec::with_capacity(rows.len(level));
        self.data.iter().zip(spans).for_each(|(&x, span)| data.extend(repeat_n(x, span.len())));
        Ok(Values { level, data })
    }

    pub(crate) fn check_len(&self, rows: &Rows) -> Result<()> {
        let found = self.data.len();
        let expected = rows.len(self.level);
        if found == expected {
            return Ok(());
        }
        Err(Error::run(format!("expected {expected} values, one per {}, not {found}", self.level)))
    }
}
