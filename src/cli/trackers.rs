//! `--report-to`. Each tracker's client runs in a Python process of its own, which follows
//! `metrics.jsonl`. Training never waits for it.

use std::ffi::OsStr;
use std::path::Path;
use std::thread;
use std::time::Duration;

use clap::Args;
use rollgraph_error::{Error, Result, say};
use rollgraph_graph::Value;
use rollgraph_reward::PythonHost;
use rollgraph_runtime::Job;
use serde_json::{Map, json};

/// How long Python may take to start and to find the client, which it does not yet import.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub(crate) struct TrackerFlags {
    /// Send the metrics to these trackers too, with commas between
    #[arg(long, value_name = "wandb|mlflow", value_delimiter = ',', value_parser = ["wandb", "mlflow"], hide_possible_values = true, help_heading = "Sharing")]
    report_to: Vec<String>,
    /// After the run, give up on a tracker that takes nothing for this long
    #[arg(long, value_name = "SECONDS", default_value = "60", requires = "report_to", help_heading = "Sharing", value_parser = clap::value_parser!(u32).range(1..))]
    report_timeout: u32,
}

/// The trackers of a run. Dropping this ends their processes.
#[derive(Default)]
pub(crate) struct Trackers {
    hosts: Vec<(String, PythonHost)>,
    settings: Map<String, serde_json::Value>,
    timeout: Duration,
    has_begun: bool,
}

impl Trackers {
    /// Starts the processes. Fails if a client is not installed, and reaches no server.
    pub(crate) fn start(flags: &TrackerFlags, job: &Job) -> Result<Self> {
        let mut hosts: Vec<(String, PythonHost)> = Vec::new();
        for name in &flags.report_to {
            if hosts.iter().all(|(known, _)| known != name) {
                let host = spawn(name).map_err(|e| e.context(format!("`--report-to {name}`")))?;
                hosts.push((name.clone(), host));
            }
        }
        let timeout = Duration::from_secs(flags.report_timeout.into());
        Ok(Self { hosts, settings: settings(job), timeout, has_begun: false })
    }

    /// Has them follow the run in `folder`, whose logs are by now cut back to its checkpoint.
    pub(crate) fn begin(&mut self, folder: &Path) {
        self.has_begun = true;
        let message = json!({"folder": folder.to_string_lossy(), "settings": self.settings});
        self.hosts.iter().for_each(|(_, host)| send(host, &message));
    }

    /// Lets them send the last steps, and says which of them could not.
    pub(crate) fn finish(self, has_succeeded: bool) {
        if !self.has_begun {
            return;
        }
        thread::scope(|scope| {
            for (name, host) in &self.hosts {
                scope.spawn(move || {
                    send(host, &json!({"has_succeeded": has_succeeded}));
                    if !host.lines(self.timeout).any(|line| line == "done") {
                        say!(
                            "warning: {name} may lack some of this run's metrics, which are all in \
                             metrics.jsonl\nhint: to send them, repeat the command with `--resume`"
                        );
                    }
                });
            }
        });
    }
}

fn spawn(name: &str) -> Result<PythonHost> {
    let host = PythonHost::spawn(include_str!("trackers.py"), &[OsStr::new(name)])?;
    let answer = host.lines(START_TIMEOUT).next();
    match answer.as_deref() {
        Some("ready") => Ok(host),
        Some(cause) => Err(Error::input(cause).hint(format!(
            "run `pip install {name}`, or set ROLLGRAPH_PYTHON to an interpreter that has it"
        ))),
        None => Err(Error::input("Python does not start").hint("check ROLLGRAPH_PYTHON")),
    }
}

/// A process that cannot take the message is found out by `Trackers::finish`.
fn send(host: &PythonHost, message: &serde_json::Value) {
    let _ = host.send(message, Duration::from_secs(1));
}

/// The task and the params, which trackers show beside the metrics.
fn settings(job: &Job) -> Map<String, serde_json::Value> {
    let task = job.graph().task();
    let mut settings = Map::new();
    for (name, value) in [("model", &task.model), ("data", &task.data), ("reward", &task.reward)] {
        settings.extend(value.as_ref().map(|value| (name.to_owned(), json!(value))));
    }
    settings.insert("seed".into(), json!(job.settings().seed));
    for param in job.graph().params() {
        let value = match &param.value {
            Value::Integer(number) => json!(number),
            Value::Float(number) if number.is_finite() => json!(number),
            Value::Bool(flag) => json!(flag),
            Value::Text(text) => json!(text),
            other => json!(other.to_string()),
        };
        settings.insert(param.name.clone(), value);
    }
    settings
}
