//! A run's page, warnings and events. A failure of theirs never ends the run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rollgraph_error::{Error, Result};
use rollgraph_plan::{Assumptions, Plan, Prediction, Work};
use rollgraph_report::{PLAN, Reporter};
use serde_json::{Value, json};

use crate::folder::write_atomically;
use crate::{Job, Metrics, Progress, Session, profile};

pub(crate) struct Reporting {
    folder: PathBuf,
    /// `None` after a failure.
    reporter: Option<Reporter>,
    has_predicted: bool,
}

impl Reporting {
    pub(crate) fn start(job: &Job, folder: &Path, steps: u64) -> Self {
        let reporter = write_plan(folder, &job.plan, None)
            .and_then(|()| Reporter::start(folder, steps, job.tokenizer().ok()));
        Self { folder: folder.to_owned(), reporter: or_warn(reporter), has_predicted: false }
    }

    /// Follows a step that has been logged with these `metrics`.
    pub(crate) fn step(
        &mut self,
        session: &Session,
        metrics: &Metrics,
        progress: &mut impl FnMut(Progress),
    ) {
        if !std::mem::replace(&mut self.has_predicted, true)
            && let Some(prediction) = predict(session, metrics)
        {
            let _ = write_plan(&self.folder, &session.job.plan, Some(&prediction));
        }
        match self.reporter.as_mut().and_then(|reporter| or_warn(reporter.step())) {
            Some(warnings) => warnings.iter().map(Progress::Warning).for_each(progress),
            None => self.reporter = None,
        }
    }

    /// Writes the card of the model in `folder`, which `generates` text or else scores it.
    pub(crate) fn write_card(&self, folder: &Path, generates: bool) -> Result<()> {
        let Some(reporter) = &self.reporter else { return Ok(()) };
        write_atomically(&folder.join("README.md"), reporter.model_card(generates).as_bytes())
    }

    pub(crate) fn finish(self, error: Option<&Error>) {
        self.reporter.and_then(|reporter| or_warn(reporter.finish(error)));
    }
}

fn or_warn<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| eprintln!("warning: this run's report stops here: {error}")).ok()
}

/// What the planner expects of steps like this one. A run does not stop to profile the machine.
fn predict(session: &Session, metrics: &Metrics) -> Option<Prediction> {
    let (job, forecasts) = (&session.job, session.forecasts.as_ref()?);
    let hardware = profile::cached(&job.settings)?;
    let reply_tokens = metrics.get("response_tokens").and_then(Value::as_f64);
    let assumed = Assumptions { reply_tokens, ..Assumptions::default() };
    job.planner_of(hardware, forecasts, assumed).predict(&job.placement).ok()
}

fn write_plan(folder: &Path, plan: &Plan, prediction: Option<&Prediction>) -> Result<()> {
    let mut json = described(plan);
    if let Some(prediction) = prediction {
        // Named as the metrics `time/…` are.
        let mut seconds = BTreeMap::from([("step", prediction.seconds)]);
        for (name, start, end) in &prediction.tasks {
            *seconds.entry(name.split(' ').next().unwrap_or(name)).or_default() += end - start;
        }
        json["predicted_seconds"] = json!(seconds);
    }
    write_atomically(&folder.join(PLAN), format!("{json:#}\n").as_bytes())
}

/// The plan as `explain` prints it, with the columns that join its nodes.
pub(crate) fn described(plan: &Plan) -> Value {
    let mut json = plan.to_json();
    for (index, task) in plan.tasks.iter().enumerate() {
        let Work::Node(node) = task.work else { continue };
        let (node, task) = (&plan.nodes[node].checked, &mut json["tasks"][index]);
        task["inputs"] = json!(node.inputs);
        task["outputs"] = node.outputs.iter().map(|(_, column)| column.as_str()).collect();
        task["trains"] = node.trains.into();
    }
    json
}
