//! The work that each node cannot do without, whatever its placement: what a roofline compares
//! with the machine's peaks.

use rollgraph_error::Result;

use crate::{AsyncPolicy, Hardware, Placement, Planner, Rates};

/// The work that one node cannot do without in a step.
#[derive(Clone, Debug)]
pub struct UsefulWork {
    /// The node's name.
    pub node: String,
    /// Floating-point operations in GEMMs and attention, with nothing computed twice.
    pub flops: f64,
    /// Bytes of weights, gradients, moments and cached keys and values that must cross from memory.
    pub bytes: f64,
}

impl Planner {
    /// The work of each node that has any.
    pub fn useful_work(&self) -> Result<Vec<UsefulWork>> {
        // On one device whose rates are counts, the cost model's seconds are totals.
        let count = |rates: Rates| {
            // With unlimited memory, nothing is computed twice.
            let memory_bytes = usize::MAX / 2;
            let hardware =
                Hardware { devices: 1, shared: None, memory_bytes, rates, ..self.hardware.clone() };
            let mut planner = Self::new(&self.plan, hardware, self.workload.clone());
            planner.plan.async_policy = AsyncPolicy::default();
            planner.predict(&Placement::colocated(1)).map(|prediction| prediction.tasks)
        };
        let flops = count(Rates {
            forward: vec![(1.0, 2.0)],
            backward: vec![(1.0, 4.0)],
            attention: [4.0, 8.0],
            encoder: 2.0,
            ..Rates::default()
        })?;
        let value_bytes = self.hardware.value_bytes();
        let each_pass = |bytes| vec![(f64::MAX, bytes)];
        let operand_bytes = value_bytes.weight;
        let bytes = count(Rates {
            forward: each_pass(operand_bytes),
            backward: each_pass(operand_bytes + 2.0 * value_bytes.gradient),
            cache_read: self.hardware.storage_dtype().bytes(1) as f64,
            optimizer: 2.0
                * (value_bytes.weight.max(value_bytes.master)
                    + value_bytes.gradient
                    + value_bytes.optimizer),
            ..Rates::default()
        })?;
        let useful = flops.into_iter().zip(bytes).map(|(flops, bytes)| UsefulWork {
            node: flops.0,
            flops: flops.2 - flops.1,
            bytes: bytes.2 - bytes.1,
        });
        Ok(useful.filter(|useful| useful.flops > 0.0).collect())
    }
}
