//! An agent that is a Python function. `agent_host.py` plays each episode in a process of its own.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rollgraph_error::{Error, Result, warn};
use rollgraph_reward::{PythonHost, PythonTarget};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AgentScore, AgentTask, Report, lock, no_proxy};

const HOST: &str = include_str!("agent_host.py");
/// How long the host may take to import the agent, or to take a message.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct PythonAgent {
    target: PythonTarget,
    host: Mutex<Arc<Host>>,
}

struct Host {
    writer: Mutex<UnixStream>,
    reports: Arc<Reports>,
    episodes_started: AtomicU64,
}

/// Where the end of each episode in progress goes; `None` once the host has ended.
type Reports = Mutex<Option<HashMap<u64, Report>>>;

/// A line from `agent_host.py`.
#[derive(Deserialize)]
struct Answer {
    id: u64,
    #[serde(default)]
    result: Value,
    error: Option<String>,
}

/// An episode in progress, whose process is killed if this is dropped before it has ended.
pub(super) struct PythonRun {
    host: Arc<Host>,
    id: u64,
}

impl PythonAgent {
    pub(super) fn start(target: PythonTarget) -> Result<Self> {
        Ok(Self { host: Mutex::new(Host::spawn(&target)?), target })
    }

    pub(super) fn play(&self, task: AgentTask, report: Report) -> Result<PythonRun> {
        let mut host = lock(&self.host);
        if lock(&host.reports).is_none() {
            warn!("the process that imported {} has ended, and starts again", self.target.source);
            *host = Host::spawn(&self.target)?;
        }
        let id = host.episodes_started.fetch_add(1, Ordering::Relaxed) + 1;
        match &mut *lock(&host.reports) {
            Some(reports) => drop(reports.insert(id, report)),
            None => report(Err(crashed())),
        }
        let AgentTask { row, base_url, api_key } = task;
        host.send(&json!({"id": id, "row": row, "base_url": base_url, "api_key": api_key}));
        Ok(PythonRun { host: Arc::clone(&host), id })
    }
}

impl Host {
    /// Starts a host, and waits until it has found the function.
    fn spawn(target: &PythonTarget) -> Result<Arc<Self>> {
        let no_proxy = no_proxy();
        let arguments = [&target.source, &target.name, &no_proxy].map(OsStr::new);
        let process = PythonHost::spawn(HOST, &arguments)?;
        let writer = process.channel.try_clone().map_err(Error::run)?;
        let mut reader = BufReader::new(process.channel.try_clone().map_err(Error::run)?);
        writer.set_write_timeout(Some(PATIENCE)).map_err(Error::run)?;
        writer.set_read_timeout(Some(PATIENCE)).map_err(Error::run)?;
        let fault = match next_answer(&mut reader) {
            Some(ready) => ready.error,
            None => Some(format!("Python crashed, or took over {PATIENCE:?} to import it")),
        };
        if let Some(fault) = fault {
            return Err(Error::input(format!(
                "cannot load the agent in {}: {fault}",
                target.source
            )));
        }
        writer.set_read_timeout(None).map_err(Error::run)?;
        let reports = Arc::new(Mutex::new(Some(HashMap::new())));
        let shared = Arc::clone(&reports);
        let thread = std::thread::Builder::new().name("agent".into());
        thread.spawn(move || deliver(process, reader, &shared)).map_err(Error::run)?;
        let episodes_started = AtomicU64::new(0);
        Ok(Arc::new(Self { writer: Mutex::new(writer), reports, episodes_started }))
    }

    /// A host that cannot take a line is hung up on, since half of one would garble the rest.
    fn send(&self, message: &Value) {
        let mut writer = lock(&self.writer);
        if writer.write_all(format!("{message}\n").as_bytes()).is_err() {
            let _ = writer.shutdown(Shutdown::Both);
        }
    }
}

fn next_answer(reader: &mut impl BufRead) -> Option<Answer> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).ok()?;
    serde_json::from_slice(&line).ok()
}

/// Reports each episode's end until the host ends or is hung up on, and then kills its processes.
fn deliver(process: PythonHost, mut reader: impl BufRead, reports: &Reports) {
    while let Some(Answer { id, result, error }) = next_answer(&mut reader) {
        let report = lock(reports).as_mut().and_then(|all| all.remove(&id));
        if let Some(report) = report {
            report(error.map_or_else(|| AgentScore::of(&result), |cause| Err(Error::run(cause))));
        }
    }
    drop(process);
    let unfinished = lock(reports).take().unwrap_or_default();
    unfinished.into_values().for_each(|report| report(Err(crashed())));
}

fn crashed() -> Error {
    Error::run("the process that imported the agent has ended")
}

impl Drop for PythonRun {
    fn drop(&mut self) {
        let report = lock(&self.host.reports).as_mut().and_then(|all| all.remove(&self.id));
        if report.is_some() {
            self.host.send(&json!({"id": self.id}));
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = lock(&self.writer).shutdown(Shutdown::Both);
    }
}
