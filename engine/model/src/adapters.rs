//! Low-rank adapters as plain weights: their first values, and their sum with the weight they adapt.

use rollgraph_device::{Cpu, Device, Precision};
use rollgraph_error::Result;
use rollgraph_shape::{Form, Lora, Region, Tensor};

use crate::{Mesh, Weights, mix};

/// Fills zeros with a `region` of the factor of this `index`, as PEFT starts it: A is uniform within
/// ±1/√inputs, and B is zero. A value depends on the seed and on its place, not on the layout.
pub(crate) fn start(
    lora: Lora,
    (index, tensor): (usize, &Tensor),
    region: &Region,
    to: &mut [f32],
) {
    if tensor.form != Form::AdapterA {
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
pub(crate) fn merge(lora: Lora, [a, b]: [&[f32]; 2], weight: &mut [f32]) -> Result<()> {
    if weight.is_empty() {
        return Ok(());
    }
    let cpu: &dyn Device = &Cpu::new(1, Precision::F32);
    let (a, mut b, mut sum) = (cpu.upload(a), cpu.upload(b), cpu.scratch(weight.len()));
    cpu.scale(&mut b, lora.scale());
    cpu.linear_input_gradient(b.matrix(lora.rank), a.matrix(a.len() / lora.rank), &mut sum, false);
    weight.iter_mut().zip(&*cpu.read(sum.view())?).for_each(|(weight, sum)| *weight += sum);
    Ok(())
}

impl Weights {
    /// This rank's values of a tensor that it holds, with its adapter added. Under ZeRO 3 every
    /// replica must make the same calls.
    pub(crate) fn merged(&self, mesh: &Mesh, index: usize) -> Result<Vec<f32>> {
        let own = |index| self.shard(index).expect("a stage holds its own units").values();
        let mut values = mesh.device.read(own(index))?.into_owned();
        if let Some((lora, [a, b])) =
            self.architecture.lora().zip(self.architecture.adapter_of(index))
        {
            let a = self.gathered(mesh, a)?;
            merge(lora, [&mesh.device.read(a.values())?, &mesh.device.read(own(b))?], &mut values)?;
        }
        Ok(values)
    }
}
