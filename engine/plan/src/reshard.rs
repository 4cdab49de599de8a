//! Plans a weight sync: reshards a model from one device mesh to another by intersecting regions.

use rollgraph_numerics::DType;
use rollgraph_shape::{Architecture, Region};

use crate::DeviceMesh;

/// A region of a tensor that a device takes from another, or from itself.
#[derive(Clone, Debug)]
pub struct ShardTransfer {
    /// The tensor's index in the architecture.
    pub tensor: usize,
    /// The part of the tensor that is transferred.
    pub region: Region,
    /// The device that holds the region.
    pub from: usize,
    /// The device that needs the region.
    pub to: usize,
}

impl ShardTransfer {
    /// Bytes that cross between devices that store working weights in `storage`.
    pub fn bytes_in(&self, storage: DType, architecture: &Architecture) -> usize {
        let dtype = architecture.tensors()[self.tensor].working_dtype(storage);
        if self.from == self.to { 0 } else { dtype.bytes(self.region.len()) }
    }

    /// Bytes that cross between devices, in f32.
    pub fn bytes(&self) -> usize {
        if self.from == self.to { 0 } else { self.region.bytes() }
    }
}

/// The transfers, in the order of the tensors, that give every device of `to` its regions. Each
/// value that a device lacks comes once, from whichever holder has sent least. Frozen tensors never
/// move.
pub fn shard_transfers(
    architecture: &Architecture,
    from: &DeviceMesh,
    to: &DeviceMesh,
) -> Vec<ShardTransfer> {
    let mut sent_bytes = vec![0; from.devices.iter().max().map_or(0, |device| device + 1)];
    let mut transfers = Vec::new();
    for (index, tensor) in architecture.tensors().iter().enumerate().filter(|(_, t)| !t.frozen) {
        let held = |mesh: &DeviceMesh| -> Vec<(usize, Region)> {
            let region =
                |rank| architecture.held_region(tensor, mesh.layout, mesh.layout.rank(rank));
            let ranks = mesh.devices.iter().enumerate();
            ranks.filter_map(|(rank, device)| Some((*device, region(rank)?))).collect()
        };
        // Within a layout two regions are the same or disjoint, so the distinct ones tile the tensor.
        let mut shards: Vec<(Region, Vec<usize>)> = Vec::new();
        for (device, region) in held(from) {
            match shards.iter_mut().find(|(shard, _)| *shard == region) {
                Some((_, holders)) => holders.push(device),
                None => shards.push((region, vec![device])),
            }
        }
        for (device, needed) in held(to) {
            for (shard, holders) in &shards {
                let Some(region) = shard.intersect(&needed) else { continue };
                let holder =
                    holders.iter().min_by_key(|holder| (**holder != device, sent_bytes[**holder]));
                let holder = *holder.expect("a shard has a holder");
                let piece = ShardTransfer { tensor: index, region, from: holder, to: device };
                sent_bytes[holder] += piece.bytes();
                transfers.push(piece);
            }
        }
    }
    transfers
}
