//! LoRA adapters as plain weights: their initial values, and merging them into the weight they
//! adapt.

use rollgraph_cpu::Cpu;
use rollgraph_device::{Device, Precision, mix};
use rollgraph_error::Result;
use rollgraph_shape::{Adapter, Lora, Region, Sharding, Tensor, TensorId, TensorKind, experts_in};

use crate::mesh::Mesh;
use crate::weights::Weights;

/// Initialises a zeroed `region` of the LoRA matrix `index` as PEFT does: A is uniform within
/// ±1/√inputs, and B is zero. A value depends on the seed and its coordinates, not on the layout.
pub(crate) fn initialize(
    lora: Lora,
    index: TensorId,
    tensor: &Tensor,
    region: &Region,
    to: &mut [f32],
) {
    if tensor.kind != TensorKind::LoraA {
        return;
    }
    let step = (tensor.cols as f32).sqrt().recip() / 2f32.powi(31);
    for (row, values) in region.rows.clone().zip(to.chunks_mut(region.cols.len())) {
        let key = [index as u64, row as u64].into_iter().fold(lora.seed, mix);
        for (col, value) in region.cols.clone().zip(values) {
            *value = mix(key, col as u64) as i32 as f32 * step;
        }
    }
}

/// `weight += scale · b · a`, in f32 whatever the precision of the run.
pub(crate) fn merge(lora: Lora, a: &[f32], b: &[f32], weight: &mut [f32]) -> Result<()> {
    if weight.is_empty() {
        return Ok(());
    }
    let cpu: &dyn Device = &Cpu::new(1, Precision::F32);
    let [a, mut b] = [a, b].map(|matrix| cpu.upload(matrix));
    let mut sum = cpu.scratch(weight.len());
    cpu.scale(&mut b, lora.scale());
    cpu.linear_input_gradient(b.matrix(lora.rank), a.matrix(a.len() / lora.rank), &mut sum, false);
    weight.iter_mut().zip(&*cpu.read(sum.view())?).for_each(|(weight, sum)| *weight += sum);
    Ok(())
}

impl Weights {
    /// One step of an exponential moving average: `self = (1 − share) · self + share · other`.
    /// `other` must be sharded alike, and its adapters count as merged.
    pub fn ema_update(&mut self, mesh: &Mesh, other: &Self, share: f32) -> Result<()> {
        for index in 0..self.shards().len() {
            self.refill(mesh, index, |weights, averaged| {
                let own = weights.precise_values(mesh, index)?;
                let theirs = other.merged(mesh, index)?;
                for (averaged, (own, theirs)) in averaged.iter_mut().zip(own.iter().zip(theirs)) {
                    *averaged = (1.0 - share) * own + share * theirs;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// This rank's values of a tensor that it holds, with its adapter merged in. Under ZeRO 3 every
    /// replica must make the same calls.
    pub(crate) fn merged(&self, mesh: &Mesh, index: usize) -> Result<Vec<f32>> {
        let own = |index| self.shard(index).expect("a stage holds its own units").values();
        let mut values = self.precise_values(mesh, index)?;
        let adapter = self.architecture.tensors()[index].adapter;
        if let Some((lora, Adapter { a, b })) = self.architecture.lora().zip(adapter) {
            let a = self.gathered(mesh, a)?;
            let a_values = mesh.device.read(a.values())?;
            let b_values = mesh.device.read(own(b))?;
            let tensor = &self.architecture.tensors()[index];
            let Sharding::Experts(experts) = tensor.sharding else {
                return merge(lora, &a_values, &b_values, &mut values).map(|()| values);
            };
            let held = self.shard(index).map_or(0..0, |shard| shard.region.rows.clone());
            let mut first = 0;
            for (expert, rows) in experts_in(held, tensor.rows / experts) {
                let a_start = (expert * lora.rank - a.region.rows.start) * tensor.cols;
                let own_a = &a_values[a_start..][..lora.rank * tensor.cols];
                let own_b = &b_values[first * lora.rank..][..rows.len() * lora.rank];
                let weight = &mut values[first * tensor.cols..][..rows.len() * tensor.cols];
                merge(lora, own_a, own_b, weight)?;
                first += rows.len();
            }
        }
        Ok(values)
    }
}
