//! What the models take on each device. Activations and the KV cache depend on the data, and are
//! not counted.

use rollgraph_shape::Region;
use serde::Serialize;

use crate::{ModelCopy, Plan};

/// Bytes on one device.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct DeviceMemory {
    /// Trained and frozen weights. Those that several models share count once.
    pub weights: usize,
    /// Gradients.
    pub gradients: usize,
    /// AdamW's two moments.
    pub optimizer: usize,
    /// Resharded weights that cannot use the trainer's in place, held only while they are read.
    pub resharded: usize,
    /// The part of the weights, gradients and optimizer that leaves the device while idle.
    pub offloaded: usize,
}

impl Plan {
    /// The memory that the plan's models take on `device`.
    pub fn memory(&self, device: usize) -> DeviceMemory {
        let mut memory = DeviceMemory::default();
        for (index, copy) in self.copies.iter().enumerate() {
            let (layout, Some(rank)) = (copy.site.layout, copy.site.rank_of(device)) else {
                continue;
            };
            let offloads = self.offloads(index);
            for (at, tensor) in copy.architecture.tensors().iter().enumerate() {
                let Some(region) = copy.architecture.region(tensor, layout, rank) else { continue };
                let [moment, gradient, held] =
                    [1, 2, 3].map(|stage| layout.zero_share(stage, &region, rank.dp));
                if self.lender(index, at, device).is_some() {
                    continue;
                }
                if tensor.frozen {
                    memory.weights += held.bytes();
                    continue;
                }
                if let Some(source) = copy.source {
                    let ModelCopy { architecture, site, .. } = &self.copies[source];
                    let there = site
                        .rank_of(device)
                        .and_then(|r| architecture.held_region(tensor, site.layout, r));
                    let in_place = there.and_then(|there: Region| there.intersect(&held)).as_ref()
                        == Some(&held);
                    memory.resharded += if in_place { 0 } else { held.bytes() };
                    continue;
                }
                memory.weights += held.bytes();
                let mut idle = held.bytes();
                if self.is_optimized(index) {
                    let moments =
                        copy.architecture.moment_words(tensor, &moment) * size_of::<f32>();
                    memory.gradients += gradient.bytes();
                    memory.optimizer += moments;
                    idle = gradient.bytes() + moments;
                }
                memory.offloaded += if offloads { idle } else { 0 };
            }
        }
        memory
    }
}
