//! The cost model: the seconds and bytes of each task, from the hardware's rates and token counts.

mod node;
mod pass;
mod replica;
mod reshard;
mod sampler;
mod sizes;
mod tower;

pub(crate) use self::node::{BusiestReplicas, busiest_replicas, node_cost, with_second_model};
pub(crate) use self::pass::ShardedModel;
pub(crate) use self::reshard::reshard_cost;
pub(crate) use self::sizes::ModelSizes;

/// The memory that a node may use, and its part in activation caching.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct NodeResources {
    /// The bytes for the node's activations and KV cache.
    pub(crate) memory_budget_bytes: usize,
    /// The node is an update that reads the sampler's activation cache.
    pub(crate) reuses_activations: bool,
    /// An earlier node has encoded the node's images.
    pub(crate) reuses_features: bool,
}

impl NodeResources {
    pub(crate) const UNLIMITED: Self = Self {
        memory_budget_bytes: usize::MAX / 2,
        reuses_activations: false,
        reuses_features: false,
    };
}

/// The time and memory that a task takes when it has the machine to itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) seconds: f64,
    /// Seconds of computing, summed over the task's devices, without pipeline bubbles and waits.
    pub(crate) busy_seconds: f64,
    /// Bytes that the task streams from memory, on all its devices.
    pub(crate) traffic_bytes: f64,
    /// For each stage, the bytes that a rank needs while the task runs, beyond the resident ones.
    pub(crate) working_bytes: Vec<f64>,
    /// For each stage, the bytes that a rank holds between uses, and how many of them can be
    /// offloaded.
    pub(crate) resident_bytes: Vec<(f64, f64)>,
    /// For each stage, the bytes of the node's second model on a rank.
    pub(crate) second_model_bytes: Vec<f64>,
    /// For an update that reuses the sampler's activations, the size of that cache on each stage.
    pub(crate) activation_cache_bytes: Vec<f64>,
    /// For each stage, the working bytes with the smallest batches and full activation
    /// checkpointing.
    pub(crate) least_bytes: Vec<f64>,
    /// The memory budget from which on the node needs no smaller batches, checkpointing or
    /// preemption.
    pub(crate) unconstrained_bytes: f64,
    /// For a sampler, the least memory budget whose KV cache holds its longest sequence.
    pub(crate) required_bytes: f64,
    /// For a sampler, the peak size of its KV cache.
    pub(crate) cache_bytes: f64,
    /// For each stage, the host memory that offloading takes for a rank.
    pub(crate) offloaded_bytes: Vec<f64>,
}

impl Cost {
    /// This cost with its computing `factor` times as long, and `wait` seconds more.
    pub(crate) fn corrected(self, (factor, wait): (f64, f64)) -> Self {
        Self {
            seconds: factor * self.seconds + wait,
            busy_seconds: factor * self.busy_seconds,
            // Work that was quicker than modelled cannot have been short of bandwidth for longer.
            traffic_bytes: factor.min(1.0) * self.traffic_bytes,
            ..self
        }
    }

    /// The cost of an update that finds a `share` of its activations cached, between its cost with
    /// none (`self`) and with all (`reused`).
    pub(crate) fn reusing(&self, reused: &Self, share: f64) -> Self {
        let between = |none: f64, all: f64| none + share * (all - none);
        let working = self.working_bytes.iter().zip(&reused.working_bytes);
        Self {
            seconds: between(self.seconds, reused.seconds),
            busy_seconds: between(self.busy_seconds, reused.busy_seconds),
            traffic_bytes: between(self.traffic_bytes, reused.traffic_bytes),
            working_bytes: working.map(|(none, all)| between(*none, *all)).collect(),
            activation_cache_bytes: reused
                .activation_cache_bytes
                .iter()
                .map(|bytes| share * bytes)
                .collect(),
            ..self.clone()
        }
    }
}
