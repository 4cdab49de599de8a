//! Several Python processes that share the replies.

use std::path::Path;
use std::time::Duration;

use rollgraph_error::Result;

use super::Python;
use crate::{Reply, Reward, Score, parallel};

pub(crate) struct Pool(Vec<Python>);

impl Pool {
    pub(crate) fn start(
        file: &Path,
        function: Option<&str>,
        timeout: Duration,
        workers: usize,
    ) -> Result<Self> {
        parallel::map(&vec![(); workers], workers, |()| Python::start(file, function, timeout))
            .map(Self)
    }
}

impl Reward for Pool {
    fn score(&mut self, replies: &[Reply], step: usize) -> Result<Vec<Score>> {
        // A batch function may compare the replies of a group, so each goes whole to one process.
        let groups: Vec<&[Reply]> = replies.chunk_by(|a, b| a.group == b.group).collect();
        let shares = groups.chunks(groups.len().div_ceil(self.0.len()).max(1));
        std::thread::scope(|scope| {
            let threads: Vec<_> = (self.0.iter_mut().zip(shares))
                .map(|(python, share)| scope.spawn(move || python.score(&share.concat(), step)))
                .collect();
            let scores: Result<Vec<_>> = threads.into_iter().map(parallel::join).collect();
            Ok(scores?.concat())
        })
    }
}
