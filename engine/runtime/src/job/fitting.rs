//! Refuses a job that does not fit in memory, and says what would fit.

use rollgraph_error::{Error, Result};
use rollgraph_plan::{Assumptions, Forecast, Hardware, Planner, Prediction, size};

use crate::job::Job;
use crate::job::forecasts::TYPICAL_STEPS;
use crate::job::planning::PRESETS;

/// A refusal looks for a number of GPUs that would fit, up to this one.
const SUGGESTED_GPUS_MAX: usize = 64;

/// One change to a command line that might make its job fit.
#[derive(PartialEq)]
enum Change {
    Set(&'static str, &'static str),
    Colocated,
    Gpus(usize),
    OneCpu,
}

impl Change {
    fn flag(&self) -> String {
        match self {
            Self::Set(param, value) => format!("--set {param}={value}"),
            Self::Colocated => "--placement colocated".into(),
            Self::Gpus(count) => format!("--devices cuda:0-{}", count - 1),
            Self::OneCpu => "--devices cpu:1".into(),
        }
    }
}

impl Job {
    /// What the job should take on its data if every response runs to its limit. `None` for GPUs whose
    /// size is not known.
    #[doc(hidden)]
    pub fn predict_memory(&self) -> Result<Option<(Prediction, Hardware)>> {
        let assumed =
            Assumptions { response_tokens: Some(f64::INFINITY), ..Assumptions::default() };
        let predict = |mut planner: Planner| {
            Ok((planner.predict(&self.placement)?, planner.hardware().clone()))
        };
        self.memory_planner(&self.forecasts(TYPICAL_STEPS)?, assumed).map(predict).transpose()
    }

    /// Fails, with what would fit, if the job is predicted to need more memory than there is. Also
    /// fails if an attention head is too large for a GPU's shared memory.
    pub(crate) fn require_memory(&self, forecasts: &[Forecast]) -> Result<()> {
        for copy in self.plan.copies.iter().filter(|_| self.settings.gpus.is_some()) {
            let mut rules = copy.architecture.delta_rules();
            rollgraph_cuda::check_head_dim(copy.architecture.head_dim_max())
                .and(rules.try_for_each(|rule| rollgraph_cuda::check_delta_heads(rule.heads)))
                .map_err(|error| error.context(format!("model `{}`", copy.model)))?;
        }
        let planner = (!self.settings.skip_memory_check)
            .then(|| self.memory_planner(forecasts, Assumptions::default()));
        let Some(mut planner) = planner.flatten() else { return Ok(()) };
        let prediction = planner.estimate(&self.placement)?;
        if prediction.shortfall_bytes == 0 {
            return Ok(());
        }
        let mut ways = self.changes_that_fit(forecasts);
        if prediction.needed_bytes > planner.hardware().usable_bytes() {
            let whose = if self.settings.gpus.is_some() { "GPUs of " } else { "" };
            let bytes = size(planner.memory_that_fits(&self.placement)?);
            ways.push(format!("{whose}{bytes} of memory"));
        } else {
            ways.push(format!("a host with {} free", size(prediction.host_bytes)));
        }
        Err(Error::input(format!("this run {}", planner.shortage(&prediction)))
            .hint(format!("{} would fit; `--skip-memory-check` runs it anyway", ways.join(" or "))))
    }

    /// The flags with which the job would fit: each that does alone, or else the first pair.
    fn changes_that_fit(&self, forecasts: &[Forecast]) -> Vec<String> {
        let fits = |changes: &[&Change]| {
            let job = self.changed(changes).ok()?;
            let mut planner = job.memory_planner(forecasts, Assumptions::default())?;
            let prediction = planner.estimate(&job.placement).ok()?;
            let flags = Vec::from_iter(changes.iter().map(|change| change.flag()));
            (prediction.shortfall_bytes == 0).then(|| format!("`{}`", flags.join(" ")))
        };
        let mut changes = vec![Change::Set("lora_rank", "16"), Change::Set("optimizer_bits", "8")];
        changes.push(Change::Set("micro_batch_tokens", "256"));
        let response_limit = self.count("max_new_tokens").filter(|tokens| *tokens > 1024);
        changes.extend(response_limit.map(|_| Change::Set("max_new_tokens", "1024")));
        changes.extend((!self.has_preset()).then_some(Change::Colocated));
        let mut devices = Vec::new();
        match self.settings.gpus {
            Some(_) => {
                let counts = (1..=SUGGESTED_GPUS_MAX.ilog2()).map(|doublings| 1 << doublings);
                devices.extend(counts.filter(|count| *count > self.plan.devices).map(Change::Gpus));
            }
            None if self.settings.launch.is_none() => devices.push(Change::OneCpu),
            None => {}
        }
        // A placement file is for the devices that it was written for.
        let preset = Vec::from_iter((!self.has_preset()).then_some(&Change::Colocated));
        let with_preset = |changes: &[&Change]| fits(&[changes, &preset].concat());
        let mut ways = Vec::from_iter(changes.iter().filter_map(|change| fits(&[change])));
        if preset.is_empty() || fits(&preset).is_none() {
            ways.extend(devices.iter().find_map(|change| with_preset(&[change])));
        }
        if ways.is_empty() {
            let mut others =
                changes[1..].iter().filter(|it| **it != Change::Colocated).chain(&devices);
            ways.extend(others.find_map(|other| with_preset(&[&changes[0], other])));
        }
        // Quantising changes the model, so it comes last.
        let quantize = Change::Set("quantize", "nf4");
        if ways.is_empty() {
            ways.extend(fits(&[&quantize]).or_else(|| with_preset(&[&changes[0], &quantize])));
        }
        ways
    }

    /// This job with `changes`, in the same memory.
    fn changed(&self, changes: &[&Change]) -> Result<Self> {
        let mut graph = self.graph.clone();
        let mut settings = self.settings.clone();
        settings.memory = self.gpu_bytes.or(settings.memory);
        // A file is not read again, since it may have been a pipe.
        let keeps_file = !self.has_preset() && !changes.iter().any(|it| **it == Change::Colocated);
        if keeps_file {
            settings.placement = PRESETS[0].into();
        }
        for change in changes {
            match change {
                Change::Set(param, value) => graph.set(param, value)?,
                Change::Colocated => settings.placement = PRESETS[0].into(),
                Change::Gpus(count) => settings.set_devices(&format!("cuda:0-{}", count - 1))?,
                Change::OneCpu => settings.devices = 1,
            }
            if matches!(change, Change::Gpus(_)) {
                settings.launch = None;
            }
        }
        let mut job = Self::new(graph, &self.registry, settings)?;
        if keeps_file {
            job.placement = self.placement.clone();
        }
        Ok(job)
    }
}
