//! The `interact` operator where its `environment` is an agent.

use std::sync::Arc;

use rollgraph_environment::AgentSpec;
use rollgraph_error::{Result, warn};
use rollgraph_model::{Decoder, Mesh, Sampling};
use rollgraph_pretrained::Tokenizer;
use rollgraph_runtime::{Context, Operator, Rehearsal, Sampler, Setup};
use rollgraph_shape::Architecture;

use super::EpisodeLimits;
use super::agent::{AgentEpisodes, AgentRunner};

/// The keys that shape a conversation, which an agent does itself.
const IDLE_KEYS: [&str; 3] = ["instructions", "begin", "stop"];

pub(super) struct InteractWithAgent {
    spec: AgentSpec,
    sampling: Sampling<'static>,
    limits: EpisodeLimits,
    tokenizer: Arc<Tokenizer>,
    architecture: Architecture,
    /// Those of [`IDLE_KEYS`] that are set, and `system_prompt` if that is.
    idle_keys: Vec<&'static str>,
    /// Runs the agent; `None` except on a replica's first rank.
    runner: Option<Arc<AgentRunner>>,
    /// The episodes that advance in time slices. An evaluation that runs meanwhile has its own.
    async_rollouts: Option<AgentEpisodes>,
}

impl InteractWithAgent {
    pub(super) fn new(setup: &Setup, spec: AgentSpec) -> Result<Self> {
        let (limits, sampling) = EpisodeLimits::read(setup)?;
        let mut architecture = setup.architecture()?.clone();
        architecture.positions = limits.positions;
        let is_set = |key: &&str| setup.args().text(key).is_ok_and(|text| !text.is_empty());
        let system_prompt = Some("system_prompt").filter(|_| !setup.system_prompt().is_empty());
        Ok(Self {
            spec,
            sampling,
            limits,
            tokenizer: setup.tokenizer()?,
            architecture,
            idle_keys: IDLE_KEYS.into_iter().filter(is_set).chain(system_prompt).collect(),
            runner: None,
            async_rollouts: None,
        })
    }

    fn episodes(&self, mesh: &Mesh) -> AgentEpisodes {
        let decoder = Decoder::new(mesh, &self.architecture, self.sampling);
        AgentEpisodes::new(decoder, Arc::clone(&self.tokenizer), self.runner.clone())
    }

    fn warn_of_idle_keys(&self) {
        for key in &self.idle_keys {
            warn!("`{key}` has no effect, since an agent writes its own requests");
        }
    }
}

impl Operator for InteractWithAgent {
    fn start(&mut self, mesh: &Mesh) -> Result<()> {
        if mesh.is_first() {
            if mesh.rank.dp == 0 {
                self.warn_of_idle_keys();
            }
            self.runner = Some(Arc::new(AgentRunner {
                agent: self.spec.start()?,
                tokenizer: Arc::clone(&self.tokenizer),
                vocab: self.architecture.vocab,
                sampling: self.sampling,
                limits: self.limits,
                unscored_at_first: Some(0).into(),
            }));
        }
        self.async_rollouts = Some(self.episodes(mesh));
        Ok(())
    }

    fn rehearse(&mut self, _rehearsal: &mut Rehearsal) -> Result<()> {
        self.warn_of_idle_keys();
        self.spec.start().map(drop)
    }

    fn run(&mut self, context: &mut Context) -> Result<()> {
        self.episodes(context.mesh()).run(context)
    }

    fn sampler(&mut self) -> Option<&mut dyn Sampler> {
        Some(self.async_rollouts.as_mut()?)
    }
}
