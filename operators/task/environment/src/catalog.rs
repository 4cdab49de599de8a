//! The kinds of environment, and how a graph spells them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rollgraph_data::Dataset;
use rollgraph_error::{Error, Result};
use rollgraph_reward::{Endpoint, HttpOptions, PythonTarget, Recipe, Rules};

use crate::agent::{AgentSpec, joined_agent};
use crate::calculator::calculator;
use crate::doors::Doors;
use crate::joined::Joined;
use crate::mcp::{McpEnvironment, McpServer};
use crate::openenv::OpenEnv;
use crate::python::{PythonClass, PythonEnvironment};
use crate::remote::HttpEnvironment;
use crate::retry::Retry;
use crate::sandbox::sandbox;
use crate::{Environment, search};

const FORMS: [&str; 12] = [
    "calculator",
    "sandbox",
    "search:DATA[#COUNT]",
    "doors",
    "retry[:REWARD]",
    "python:FILE[:CLASS]",
    "http://ADDRESS",
    "mcp:COMMAND",
    "mcp:URL",
    "openenv:URL",
    "agent:FILE[:FUNCTION]",
    "agent-command:COMMAND",
];

type EnvironmentConstructor = dyn Fn(&str) -> Result<Box<dyn Environment>> + Send + Sync;
type Start = Box<dyn Fn() -> Result<Box<dyn Environment>> + Send>;

/// The environments that graphs may name: the built-in ones, and any that are added.
#[derive(Clone, Default)]
pub struct Catalog {
    added: Vec<(&'static str, Arc<EnvironmentConstructor>)>,
    rules: Rules,
    /// A reward function may read the environments of its episodes.
    copies_state: bool,
}

/// What the built-in environments are made with.
pub struct Options<'a> {
    /// How long one call may take.
    pub timeout: Duration,
    /// Episodes that may be in progress at once.
    pub episodes: usize,
    /// Opens the data that an environment names.
    pub open_data: &'a dyn Fn(&str) -> Result<Dataset>,
}

/// An environment that has been checked, and not yet started.
pub struct Chosen {
    parts: Vec<Start>,
    /// For each of `parts`, whether it is a user's Python.
    are_python: Vec<bool>,
}

impl Chosen {
    /// Starts the environment's processes and builds its indexes.
    pub fn start(&self) -> Result<Arc<dyn Environment>> {
        Ok(Arc::new(Joined(self.parts.iter().map(|start| start()).collect::<Result<_>>()?)))
    }

    /// Starts only the parts that run a user's Python, if there are any.
    pub fn start_python(&self) -> Result<Option<Arc<dyn Environment>>> {
        let parts = self.parts.iter().zip(&self.are_python).filter(|(_, is_python)| **is_python);
        let started = parts.map(|(start, _)| start()).collect::<Result<Vec<_>>>()?;
        Ok((!started.is_empty()).then(|| Arc::new(Joined(started)) as _))
    }
}

impl Catalog {
    /// Adds an environment that is written `NAME` or `NAME:ARGUMENT`. When a run starts, `new`
    /// gets that argument, on each replica.
    #[must_use]
    pub fn with<E: Environment + 'static>(
        mut self,
        name: &'static str,
        new: impl Fn(&str) -> Result<E> + Send + Sync + 'static,
    ) -> Self {
        self.added.push((name, Arc::new(move |argument| Ok(Box::new(new(argument)?)))));
        self
    }

    /// A copy of this catalog for one node. `copies_state` keeps Python instances' data for a reward.
    #[doc(hidden)]
    #[must_use]
    pub fn under(&self, rules: Rules, copies_state: bool) -> Self {
        Self { rules, copies_state, ..self.clone() }
    }

    /// Checks `spec` if it names an agent, which plays its episodes itself. An environment that was
    /// added under the same name comes first.
    #[doc(hidden)]
    pub fn agent(&self, spec: &str) -> Result<Option<AgentSpec>> {
        let kind = spec.trim().split([':', ' ']).next();
        let is_added = self.added.iter().any(|(name, _)| Some(*name) == kind);
        if is_added { Ok(None) } else { AgentSpec::parse(spec) }
    }

    /// Checks `spec`, which is one environment or several joined by ` + `. It starts nothing.
    #[doc(hidden)]
    pub fn choose(&self, spec: &str, options: &Options) -> Result<Chosen> {
        let specs = || spec.split(" + ").map(str::trim);
        Ok(Chosen {
            parts: specs().map(|part| self.part(part, options)).collect::<Result<_>>()?,
            are_python: specs()
                .map(|part| part.trim_start_matches("retry:").starts_with("python"))
                .collect(),
        })
    }

    fn part(&self, spec: &str, options: &Options) -> Result<Start> {
        let (kind, argument) = spec.split_once(':').unwrap_or((spec, ""));
        let kind =
            if kind.starts_with("http(") || kind.starts_with("https(") { "http" } else { kind };
        if let Some((_, new)) = self.added.iter().rfind(|(name, _)| *name == kind) {
            let new = Arc::clone(new);
            let argument = argument.to_owned();
            return Ok(Box::new(move || new(&argument)));
        }
        let timeout = options.timeout;
        let rules = self.rules;
        Ok(match (kind, argument) {
            ("calculator", "") => boxed(|| Ok(calculator())),
            ("sandbox", "") => boxed(move || sandbox(timeout)),
            ("doors", "") => boxed(|| Ok(Doors)),
            ("search", "") => {
                return Err(Error::input("`search` needs passages").hint("write `search:FILE`"));
            }
            ("search", _) => {
                let counted = argument.rsplit_once('#').and_then(|(data, count)| {
                    Some((data, count.parse().ok().filter(|count| *count > 0)?))
                });
                let (data, count) = counted.unwrap_or((argument, 3));
                let data = (options.open_data)(data)?;
                data.rows().try_for_each(|row| search::passage(&row?).map(drop))?;
                boxed(move || search::search(&data, count))
            }
            ("retry", _) => {
                let spec = if argument.is_empty() { "math" } else { argument }.to_owned();
                if Recipe::parse(&spec)?.models().next().is_some() {
                    return Err(Error::input("`retry` cannot check attempts with a model")
                        .hint("give it a rule, a Python function or an address"));
                }
                boxed(move || {
                    let mut reward = Recipe::parse_under(&spec, rules)?;
                    reward.start(timeout, 1)?;
                    Ok(Retry(Arc::new(Mutex::new(reward))))
                })
            }
            ("python", "") => {
                return Err(Error::input("`python` needs a file").hint(
                    "write `python:FILE[:CLASS]`, or `sandbox` to let the model run Python",
                ));
            }
            ("python", _) => {
                let class = PythonClass {
                    target: PythonTarget::parse(argument)?,
                    timeout,
                    follows_trl: rules == Rules::Current,
                    copies_state: self.copies_state,
                };
                boxed(move || PythonEnvironment::start(class.clone()))
            }
            ("http" | "https", _) => {
                // An action may have been carried out though its answer was lost.
                let retries = 0;
                let concurrency = options.episodes;
                let settings = HttpOptions { timeout, retries, concurrency, ..Default::default() };
                let endpoint = Endpoint::parse(spec, settings)?;
                boxed(move || Ok(HttpEnvironment(Arc::new(endpoint.connect()?))))
            }
            ("agent" | "agent-command", _) => return Err(joined_agent()),
            ("mcp", _) => {
                let server = McpServer::parse(argument, options.episodes)?;
                boxed(move || McpEnvironment::start(server.clone(), timeout))
            }
            ("openenv", _) => {
                // OpenEnv's own client also takes the server's address in its WebSocket form.
                let address = argument.trim().replacen("ws://", "http://", 1);
                let address = address.replacen("wss://", "https://", 1);
                let endpoint =
                    Endpoint::parse(&address, HttpOptions { timeout, ..Default::default() })?;
                boxed(move || OpenEnv::start(endpoint.clone(), timeout))
            }
            _ => {
                let added = self.added.iter().map(|(name, _)| *name);
                return Err(Error::unknown("environment", spec, added.chain(FORMS)));
            }
        })
    }
}

fn boxed<E: Environment + 'static>(start: impl Fn() -> Result<E> + Send + 'static) -> Start {
    Box::new(move || Ok(Box::new(start()?)))
}
