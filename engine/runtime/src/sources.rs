//! Checksums of the pretrained files of a job, by which a resumed run or another rank knows that it
//! has the same.

use std::collections::BTreeMap;

use rollgraph_error::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Job;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sources {
    /// By the graph's name for each.
    #[serde(rename = "sources")]
    models: BTreeMap<String, u32>,
    /// A checkpoint need not have it.
    tokenizer: Option<u32>,
}

impl Sources {
    /// They cover every weight, so a job works them out only once.
    pub(crate) fn of(job: &Job) -> Result<Self> {
        let read = || {
            let models =
                job.files.iter().map(|(name, files)| Ok((name.clone(), files.checksum()?)));
            let main = job.main_copy().map(|copy| &job.files[&job.plan.copies[copy].model]);
            Ok(Self {
                models: models.collect::<Result<_>>()?,
                tokenizer: main.map(|files| files.tokenizer_checksum()).transpose()?,
            })
        };
        job.sources.get_or_init(read).clone()
    }

    /// Fails unless `job` has the files that a run began with.
    pub(crate) fn check(&self, job: &Job) -> Result<()> {
        let now = Self::of(job)?;
        let changed = now.models.iter().find(|(name, sum)| self.models.get(*name) != Some(sum));
        let what = match changed {
            Some((model, _)) => format!("the files of {} have", job.files[model].name()),
            None if self.tokenizer.is_none() || self.tokenizer == now.tokenizer => return Ok(()),
            None => "the tokenizer or the chat template has".into(),
        };
        Err(Error::input(format!("{what} changed since the run began"))
            .hint("put the old files back to resume it, or choose another `--out`"))
    }
}
