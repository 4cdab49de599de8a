//! Working weights, which passes read, and the f32 master weights that training keeps where those are
//! in bf16. A rank has master weights only of its ZeRO share, like its moments.

use std::sync::Arc;

use rollgraph_device::{Buffer, DType, Device};
use rollgraph_error::Result;
use rollgraph_shape::{Architecture, Op, Region, Tensor, TensorId};

use crate::mesh::Mesh;
use crate::optimizer::updated_region;
use crate::weights::{Shard, Weights};

/// For each tensor of `architecture`, a buffer for its working weights if they should lie next to
/// others: modules that read one input then take one GEMM. `region` gives what is about to be filled of
/// a tensor, if anything. The buffers' contents are arbitrary.
pub fn adjacent_buffers(
    device: &dyn Device,
    architecture: &Architecture,
    region: impl Fn(TensorId) -> Option<Region>,
) -> Vec<Option<Buffer>> {
    let tensors = architecture.tensors();
    let mut buffers = Vec::from_iter(tensors.iter().map(|_| None));
    let Some(fused) = device.fused() else { return buffers };
    let tower = architecture.tower().iter().map(|own| &own.block);
    for node in architecture.layer_blocks().iter().chain(tower).flat_map(|block| block.nodes()) {
        let Op::ColumnParallel { weights } = &node.op else { continue };
        // Each must start on a multiple of 16 bytes, as a buffer of its own would.
        let len = |id: &TensorId| {
            let len = region(*id)?.len();
            (!tensors[*id].is_packed() && len.is_multiple_of(8)).then_some(len)
        };
        if let Some(lens @ [_, _, ..]) =
            weights.iter().map(len).collect::<Option<Vec<_>>>().as_deref()
        {
            for (id, buffer) in weights.iter().zip(fused.adjacent(lens, device.storage_dtype())) {
                buffers[*id] = Some(buffer);
            }
        }
    }
    buffers
}

/// Makes a rank's shards from values on the host.
pub(crate) struct ShardLoader<'a> {
    mesh: &'a Mesh<'a>,
    architecture: &'a Architecture,
    version: u64,
    /// Whether the weights will be trained, and so get master weights where they need them.
    is_trained: bool,
    adjacent: Vec<Option<Buffer>>,
    /// The host's copy of the tensor being loaded. Fresh pages for each would take longer than its values.
    staging: Vec<f32>,
}

impl<'a> ShardLoader<'a> {
    /// A loader for those of the rank's tensors that are `wanted`.
    pub(crate) fn new(
        mesh: &'a Mesh<'a>,
        architecture: &'a Architecture,
        version: u64,
        is_trained: bool,
        wanted: impl Fn(TensorId) -> bool,
    ) -> Self {
        // Under ZeRO 3 no GEMM reads the shards themselves.
        let region = |id: TensorId| {
            let held =
                architecture.held_region(&architecture.tensors()[id], mesh.layout, mesh.rank);
            held.filter(|_| wanted(id) && mesh.layout.zero < 3)
        };
        let adjacent = adjacent_buffers(mesh.device, architecture, region);
        Self { mesh, architecture, version, is_trained, adjacent, staging: Vec::new() }
    }

    /// The shard of the `region` that the rank holds of tensor `id`. `fill` writes its values, starting
    /// from zeros.
    pub(crate) fn load<E>(
        &mut self,
        id: TensorId,
        region: Region,
        fill: impl FnOnce(&mut [f32]) -> Result<(), E>,
    ) -> Result<Shard, E> {
        let Self { mesh, architecture, version, .. } = *self;
        let device = mesh.device;
        if device.is_host() {
            let values = device.filled(region.len(), fill)?;
            return Ok(Shard::new(region, version, values));
        }
        if self.staging.len() < region.len() {
            self.staging = vec![0.0; region.len()];
        }
        let values = &mut self.staging[..region.len()];
        if !device.is_meta() {
            values.fill(0.0);
            fill(values)?;
        }
        let tensor = &architecture.tensors()[id];
        let dtype = tensor.working_dtype(device.storage_dtype());
        let mut working = self
            .adjacent
            .get_mut(id)
            .and_then(Option::take)
            .unwrap_or_else(|| device.zeros_of(region.len(), dtype));
        device.write(&mut working, values);
        let own = master_region(mesh, architecture, tensor).filter(|_| self.is_trained);
        let master = own.map(|own| {
            let start = own.within(&region).rows.start * own.cols.len();
            let mut master = device.zeros(own.len());
            device.write(&mut master, &values[start..start + own.len()]);
            Box::new(Shard::new(own, version, master))
        });
        Ok(Shard { master, ..Shard::new(region, version, working) })
    }
}

/// The part of `tensor` of which this rank has master weights in training, if the tensor needs any.
fn master_region(mesh: &Mesh, architecture: &Architecture, tensor: &Tensor) -> Option<Region> {
    updated_region(mesh, architecture, tensor)
        .filter(|_| tensor.needs_master(mesh.device.storage_dtype()))
}

impl Shard {
    /// The shard's master weights, which cover the rank's ZeRO share, or if it has none the shard itself.
    pub fn precise(&self) -> &Self {
        self.master.as_deref().unwrap_or(self)
    }

    /// Makes master weights of the region `own` from the working weights, if those need and lack them.
    pub(crate) fn ensure_master(&mut self, device: &dyn Device, own: Region) {
        if self.master.is_none() && self.values.dtype() != DType::F32 {
            let mut master = device.zeros(own.len());
            device.copy(self.view(own.clone()).values(), &mut master, 0, own.cols.len());
            self.master = Some(Box::new(Self::new(own, self.version, master)));
        }
    }
}

impl Weights {
    /// All that this rank holds of tensor `id`, from the master weights if there are any. Under ZeRO 1
    /// and 2 those are gathered, so every replica must make the same calls.
    pub(crate) fn precise_values(&self, mesh: &Mesh, id: TensorId) -> Result<Vec<f32>> {
        let device = mesh.device;
        let shard = self.shard(id).expect("a stage holds its own units");
        let Some(master) = shard.master.as_ref().filter(|_| matches!(mesh.layout.zero, 1 | 2))
        else {
            return Ok(device.read(shard.precise().values())?.into_owned());
        };
        let tensor = &self.architecture.tensors()[id];
        let replicas = mesh.replicas_of(tensor);
        let parts = mesh.zero_parts(tensor, &shard.region);
        let mut values = device.scratch(shard.region.len());
        device.copy(
            master.values(),
            &mut values,
            parts[replicas.rank()].start,
            shard.region.cols.len(),
        );
        device.all_gather(replicas, &mut values, &parts)?;
        Ok(device.read(values.view())?.into_owned())
    }

    /// Replaces the values of tensor `id`, which is trained, by those that `fill` writes.
    pub(crate) fn refill(
        &mut self,
        mesh: &Mesh,
        id: TensorId,
        fill: impl FnOnce(&Self, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let architecture = Arc::clone(&self.architecture);
        let Some((region, version)) = self.shard(id).map(|own| (own.region.clone(), own.version))
        else {
            return Ok(());
        };
        let mut loader = ShardLoader {
            staging: Vec::new(),
            mesh,
            architecture: &architecture,
            version,
            is_trained: true,
            adjacent: Vec::new(),
        };
        let shard = loader.load(id, region, |values| fill(self, values))?;
        self.shards_mut()[id] = Some(shard);
        Ok(())
    }
}
