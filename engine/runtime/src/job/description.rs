//! A job as `run.toml` and a benchmark's results describe it.

use rollgraph_cuda::Gpus;
use rollgraph_error::{Error, Result};
use serde_json::json;
use toml::{Table, Value};

use crate::job::Job;
use crate::settings::run_file::{RUN_VERSION, RunFile};
use crate::settings::{Evaluation, Settings};

impl Job {
    /// The contents of `run.toml` for this job.
    pub(crate) fn run_file(&self) -> Result<RunFile> {
        let Settings { devices, ref gpus, precision, seed, .. } = self.settings;
        let table = |text: String| text.parse::<Table>().map(Value::Table).map_err(Error::run);
        let entries = [
            ("version", RUN_VERSION.into()),
            ("revision", self.settings.revision.into()),
            ("seed", seed.cast_signed().into()),
            ("precision", precision.to_string().into()),
            ("devices", gpus.as_ref().map_or(format!("cpu:{devices}"), Gpus::to_string).into()),
            ("graph", table(self.graph.to_toml_with(|param| self.checked.has_param(&param.name)))?),
            ("placement", table(self.placement.to_toml())?),
        ];
        let evaluation = self.settings.evaluation.iter().flat_map(|Evaluation { data, every }| {
            [("eval_data", data.as_str().into()), ("eval_every", every.cast_signed().into())]
        });
        Ok(RunFile(
            entries
                .into_iter()
                .chain(evaluation)
                .chain(self.settings.batch_invariant.then(|| ("batch_invariant", true.into())))
                .map(|(key, value)| (key.to_owned(), value))
                .collect(),
        ))
    }

    /// The model, data, rewards and devices that a benchmark's figures are for.
    #[doc(hidden)]
    pub fn workload(&self) -> serde_json::Value {
        let task = self.graph.task();
        let settings = &self.settings;
        let gpus = settings.gpus.as_ref().map(ToString::to_string);
        json!({
            "model": task.model,
            "data": task.data,
            "rewards": self.rewards(),
            "devices": gpus.unwrap_or_else(|| format!("cpu:{}", settings.devices)),
            "precision": settings.precision.to_string(),
            "random_weights": settings.random_weights,
        })
    }
}
