//! An agent: a user's program that keeps its own loop, and calls the model over HTTP.

mod command;
mod python;

use std::sync::{Mutex, MutexGuard, PoisonError};

use rollgraph_error::{Error, Result};
use rollgraph_reward::PythonTarget;
use serde_json::{Map, Value};

use self::python::PythonAgent;

/// An agent that has been checked, and not yet started.
#[derive(Clone)]
pub struct AgentSpec(Program);

#[derive(Clone)]
enum Program {
    Function(PythonTarget),
    Command(String),
}

/// An agent that is ready to play episodes, many at once.
pub struct Agent(Runner);

enum Runner {
    Function(PythonAgent),
    Command(String),
}

/// What an agent is told for one episode.
#[derive(Clone, Copy)]
pub struct AgentTask<'a> {
    /// All the columns of the data row.
    pub row: &'a Map<String, Value>,
    /// The address of the model's endpoint.
    pub base_url: &'a str,
    /// The episode's key for the endpoint.
    pub api_key: &'a str,
}

/// What an agent gives for an episode.
#[derive(Clone, Copy, Debug)]
pub struct AgentScore {
    /// The episode's reward. NaN leaves it unscored.
    pub reward: f64,
    /// Whether the task is solved.
    pub success: bool,
}

/// An episode in progress. Dropping it ends the agent's work on it.
pub struct AgentRun {
    _stop_on_drop: Box<dyn Send>,
}

/// Receives the end of an episode, on any thread.
type Report = Box<dyn FnOnce(Result<AgentScore>) + Send>;

impl AgentSpec {
    /// The agent that the key `environment` names as `spec`, or `None` if it names something else.
    pub(crate) fn parse(spec: &str) -> Result<Option<Self>> {
        let (kind, argument) = spec.trim().split_once(':').unwrap_or((spec.trim(), ""));
        let program = match (kind, argument.trim()) {
            ("agent" | "agent-command", "") => {
                return Err(Error::input(format!("`{kind}` needs a program"))
                    .hint("write `agent:FILE[:FUNCTION]` or `agent-command:COMMAND`"));
            }
            ("agent-command", command) => Program::Command(command.to_owned()),
            ("agent", target) if target.contains(" + ") => return Err(joined_agent()),
            ("agent", target) => Program::Function(PythonTarget::parse(target)?),
            _ => return Ok(None),
        };
        Ok(Some(Self(program)))
    }

    /// Gets the agent ready, which for Python is to import it.
    pub fn start(&self) -> Result<Agent> {
        Ok(Agent(match &self.0 {
            Program::Function(target) => Runner::Function(PythonAgent::start(target.clone())?),
            Program::Command(command) => Runner::Command(command.clone()),
        }))
    }
}

impl Agent {
    /// Starts an episode, and returns at once. `report` gets its score, or how the agent failed.
    pub fn play(
        &self,
        task: AgentTask,
        report: impl FnOnce(Result<AgentScore>) + Send + 'static,
    ) -> Result<AgentRun> {
        let _stop_on_drop: Box<dyn Send> = match &self.0 {
            Runner::Function(agent) => Box::new(agent.play(task, Box::new(report))?),
            Runner::Command(command) => Box::new(command::play(command, task, Box::new(report))?),
        };
        Ok(AgentRun { _stop_on_drop })
    }
}

impl AgentScore {
    /// Reads a reward, null for none, or an object with a `reward` and perhaps `success`.
    fn of(result: &Value) -> Result<Self> {
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
        let reward = |value: &Value| if value.is_null() { Some(f64::NAN) } else { number(value) };
        let score = match result {
            Value::Object(fields) => {
                let is_known = fields.keys().all(|key| key == "reward" || key == "success");
                let success = fields.get("success").map_or(Some(None), |own| number(own).map(Some));
                fields.get("reward").and_then(reward).zip(success).filter(|_| is_known)
            }
            other => reward(other).map(|reward| (reward, None)),
        };
        let (reward, success) = score.ok_or_else(|| {
            let shown: String = result.to_string().chars().take(200).collect();
            Error::run(format!("the agent's result is {shown}"))
                .hint("give a number, or an object with a `reward` and perhaps `success`")
        })?;
        Ok(Self { reward, success: success.map_or(reward >= 1.0, |success| success != 0.0) })
    }
}

/// The error for an agent among environments that are joined by ` + `.
pub(crate) fn joined_agent() -> Error {
    Error::input("an agent cannot be joined with another environment")
        .hint("give the tools to the agent itself")
}

/// The hosts that an agent reaches without a proxy: the user's, and the endpoint's.
fn no_proxy() -> String {
    let given = ["no_proxy", "NO_PROXY"].into_iter().find_map(|name| std::env::var(name).ok());
    match given.filter(|hosts| !hosts.is_empty()) {
        Some(hosts) if hosts == "*" => hosts,
        Some(hosts) => format!("{hosts},127.0.0.1"),
        None => "127.0.0.1".into(),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
