//! Everything about a run besides its graph.

mod broadcast;
pub(crate) mod changed_defaults;
pub(crate) mod host;
pub(crate) mod run_file;

use std::time::Duration;

use rollgraph_comm::Launch;
use rollgraph_cpu::{Cpu, Precision, Simd};
use rollgraph_cuda::Gpus;
use rollgraph_device::Device;
use rollgraph_error::{Error, Result};

use crate::settings::changed_defaults::REVISION;
use crate::settings::host::{free_bytes, own_cores};

/// Where and how a graph runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How many devices this process has: GPUs, or else CPU devices that share the cores evenly.
    pub devices: usize,
    /// The GPUs to use, if any. [`set_devices`](Self::set_devices) sets both this and `devices`.
    #[doc(hidden)]
    pub gpus: Option<Gpus>,
    /// `colocated`, `split`, `auto`, or the path of a placement file or of a `run.toml`.
    pub placement: String,
    /// The precision of GEMMs.
    pub precision: Precision,
    /// Has GPUs give a token the same bits whatever shares its batch, as CPUs always do. The sampler's
    /// log-probabilities are then exactly the trainer's, and a step is slower.
    pub batch_invariant: bool,
    /// The bytes to plan with: this process's on CPUs, or else each GPU's. With none, what is free.
    pub memory: Option<usize>,
    /// Run even if the job is predicted to need more memory than there is.
    pub skip_memory_check: bool,
    /// Decides the data's order and every sample.
    pub seed: u64,
    /// How long a step may go with no device finishing anything.
    pub deadline: Duration,
    /// Use only the models' configs, with random weights: for planning and benchmarks.
    #[doc(hidden)]
    pub random_weights: bool,
    /// This process's place in a job of several, each of which brings `devices` devices.
    pub launch: Option<Launch>,
    /// Evaluation while training.
    pub evaluation: Option<Evaluation>,
    /// The checkpoint of another run to start from, as `RUN`, `RUN@STEP`, `RUN@best` or the
    /// checkpoint's folder.
    pub branch_from: Option<String>,
    /// Whether the job is only evaluated, and so needs no optimizer.
    #[doc(hidden)]
    pub evaluates_only: bool,
    /// The revision of the defaults that the run began with.
    pub(crate) revision: i64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            devices: 1,
            gpus: None,
            placement: "colocated".into(),
            precision: Simd::best().fastest_precision(),
            batch_invariant: false,
            memory: None,
            skip_memory_check: false,
            seed: 0,
            deadline: Duration::from_secs(2 * 3600),
            random_weights: false,
            launch: None,
            evaluation: None,
            branch_from: None,
            evaluates_only: false,
            revision: REVISION,
        }
    }
}

impl Settings {
    /// Takes the devices that `text` names: `cpu:N`, or GPUs such as `cuda:0-7`.
    pub fn set_devices(&mut self, text: &str) -> Result<()> {
        let names_gpus = text.trim().to_lowercase().starts_with("cuda");
        let gpus = names_gpus.then(|| Gpus::parse(text)).transpose()?;
        self.devices = gpus
            .as_ref()
            .map_or_else(|| rollgraph_plan::parse_devices(text), |gpus| Ok(gpus.count()))?;
        self.gpus = gpus;
        Ok(())
    }

    /// Takes the amount of memory that `text` names, such as `8GB`.
    pub fn set_memory(&mut self, text: &str) -> Result<()> {
        rollgraph_plan::parse_bytes(text).map(|bytes| self.memory = Some(bytes))
    }

    /// The fastest precision: bf16 on GPUs, and on a CPU with bf16 instructions.
    pub fn fastest_precision(&self) -> Precision {
        if self.gpus.is_some() { Precision::Bf16 } else { Simd::best().fastest_precision() }
    }

    /// Whether this process is a rank other than 0, whose devices work for rank 0's controller.
    #[doc(hidden)]
    pub fn is_follower(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| launch.rank > 0)
    }

    /// The bytes of host memory that this process may take: `memory`, or else its share of what is free.
    pub(crate) fn host_bytes(&self) -> usize {
        // On GPUs, `memory` is theirs.
        let given = self.memory.filter(|_| self.gpus.is_none());
        given.unwrap_or_else(|| free_bytes(self.launch.as_ref().map_or(1, |launch| launch.on_host)))
    }

    /// Opens one of this process's devices.
    #[doc(hidden)]
    pub fn open_device(&self, index: usize) -> Result<Box<dyn Device>> {
        let launch = self.launch.as_ref();
        let Some(gpus) = &self.gpus else {
            let cores = own_cores(launch.map_or(1, |launch| launch.on_host));
            let threads = rollgraph_shape::even_share(cores, self.devices, index).len();
            return Ok(Box::new(Cpu::new(threads, self.precision)));
        };
        if gpus.count() != self.devices {
            return Err(Error::input(format!("`{gpus}` is not {} devices", self.devices)));
        }
        let gpus = gpus.clone().with_batch_invariance(self.batch_invariant);
        gpus.with_memory_limit(self.memory).open(index, self.precision, launch)
    }
}

/// Held-out data, and how often to evaluate on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The held-out data, named as the task's data is. Empty for the rows of `held_out_share`.
    pub data: String,
    /// Steps between evaluations.
    pub every: u64,
}

impl Evaluation {
    /// An evaluation on `data` after every `every` steps.
    pub fn new(data: impl Into<String>, every: u64) -> Self {
        Self { data: data.into(), every }
    }
}
