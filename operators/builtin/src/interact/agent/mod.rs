//! The episodes of an agent, which keeps its own loop and calls the model at an endpoint.
//!
//! Every rank of a replica holds the same [`AgentEpisodes`]. Only its first rank has the
//! [`AgentDriver`], with the endpoint and the agent's processes.

mod driver;
mod record;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rollgraph_error::Result;
use rollgraph_model::{Decoder, Policy};
use rollgraph_pretrained::Tokenizer;
use rollgraph_runtime::{Advanced, Context, Prompt, Sampler};

pub(super) use self::driver::AgentRunner;
use self::driver::{AgentDriver, Event};
use self::record::EpisodeRecord;
use super::columns;
use crate::sampling::{self, GroupId, RunningRollouts};
use crate::serving::Requests;

pub(super) struct AgentEpisodes {
    requests: Requests,
    tokenizer: Arc<Tokenizer>,
    /// `None` except on a replica's first rank.
    runner: Option<Arc<AgentRunner>>,
    /// Starts with the first prompts, which tell how much memory the KV cache has.
    driver: Option<AgentDriver>,
    /// Each prompt, and those of its episodes that are over.
    groups: HashMap<GroupId, (Arc<Prompt>, Vec<Option<EpisodeRecord>>)>,
    unfinished: usize,
    finished: Vec<GroupId>,
}

impl AgentEpisodes {
    pub(super) fn new(
        decoder: Decoder,
        tokenizer: Arc<Tokenizer>,
        runner: Option<Arc<AgentRunner>>,
    ) -> Self {
        Self {
            requests: Requests::new(decoder),
            tokenizer,
            runner,
            driver: None,
            groups: HashMap::new(),
            unfinished: 0,
            finished: Vec::new(),
        }
    }

    pub(super) fn run(mut self, context: &mut Context) -> Result<()> {
        self.submit(context)?;
        sampling::advance(&mut self, context.policy()?, None)?;
        self.deliver(context)
    }
}

impl RunningRollouts for AgentEpisodes {
    fn decoder(&mut self) -> &mut Decoder {
        &mut self.requests.decoder
    }

    fn is_unfinished(&self) -> bool {
        self.unfinished > 0
    }

    fn finished(&mut self) -> &mut Vec<GroupId> {
        &mut self.finished
    }

    fn stopped(&mut self, response: usize) -> Result<()> {
        self.requests.stopped(response);
        Ok(())
    }

    fn poll_events(&mut self, timeout: Duration) -> Result<Vec<u8>> {
        // Under ZeRO 3, a replica that has had no prompt yet still keeps step with the others.
        let events = self.driver.as_mut().map(|driver| driver.poll(&mut self.requests, timeout));
        sampling::encode_events(&events.transpose()?.unwrap_or_default())
    }

    fn apply_events(&mut self, events: &[u8]) -> Result<()> {
        for event in sampling::decode_events(events)? {
            match event {
                Event::Decoder(order) => self.requests.apply(order),
                Event::Ended((group_id, sample), mut record) => {
                    record.routes = self.requests.take_routes(record.seed);
                    let group = self.groups.get_mut(&group_id);
                    let (_, records) = group.expect("an event is of a submitted prompt");
                    records[sample] = Some(record);
                    if records.iter().all(Option::is_some) {
                        self.unfinished -= 1;
                        self.finished.push(group_id);
                    }
                }
            }
        }
        if self.unfinished == 0 {
            self.requests.decoder.set_prefix_cache_bytes(0);
        }
        Ok(())
    }
}

impl Sampler for AgentEpisodes {
    fn submit(&mut self, context: &mut Context) -> Result<()> {
        let decoder = &mut self.requests.decoder;
        sampling::fit_to_memory(decoder, context)?;
        // Between its calls, an episode's keys and values are in the prefix cache.
        decoder.set_prefix_cache_bytes(usize::MAX);
        if let Some(runner) = self.runner.as_ref().filter(|_| self.driver.is_none()) {
            self.driver = Some(AgentDriver::start(runner, decoder.max_sequence_tokens()?)?);
        }
        for (group_id, prompt) in
            sampling::group_ids(context).into_iter().zip(context.prompts("prompts")?)
        {
            let (_, keys) = sampling::keys(context, &prompt)?;
            if let Some(driver) = &mut self.driver {
                driver.submit(group_id, &prompt, &keys)?;
            }
            self.groups.insert(group_id, (prompt, keys.iter().map(|_| None).collect()));
            self.unfinished += 1;
        }
        Ok(())
    }

    fn advance(&mut self, policy: Policy, time_slice: Duration) -> Result<Advanced> {
        sampling::advance(self, policy, Some(time_slice))
    }

    fn deliver(&mut self, context: &mut Context) -> Result<()> {
        sampling::log_preemptions(&mut self.requests.decoder, context);
        let mut groups = Vec::new();
        for group_id in sampling::group_ids(context) {
            let (prompt, records) =
                self.groups.remove(&group_id).ok_or_else(sampling::too_early)?;
            let mut episodes = Vec::new();
            for record in records {
                let record = record.ok_or_else(sampling::too_early)?;
                context.log("sequences", [record.sequences.len() as f64]);
                episodes.push(record.into_episode(&prompt, &self.tokenizer)?);
            }
            groups.push(episodes);
        }
        columns::put(context, &self.tokenizer, groups)
    }
}
