//! Gradient accumulation, and the reduction over the ranks that hold the same weights.

use std::ops::Range;

use rollgraph_device::Buffer;
use rollgraph_error::Result;
use rollgraph_shape::{Architecture, Region, Sharding, Tensor, TensorId, Unit};

use crate::mesh::Mesh;

/// One rank's gradients by tensor, with none for tensors that are never trained. From ZeRO 2 on, a
/// rank keeps only its replica's shard of each.
pub(crate) struct Gradients(pub(crate) Vec<Option<Gradient>>);

pub(crate) struct Gradient {
    /// The region of the tensor that this rank computes with.
    pub(crate) region: Region,
    pub(crate) values: Buffer,
    /// The part of `values` that this rank's optimizer updates.
    pub(crate) updated: Range<usize>,
    /// Whether the tensor is left out of training for now, so that `values` stay 0.
    pub(crate) frozen: bool,
}

impl Gradients {
    pub(crate) fn zeros(mesh: &Mesh, architecture: &Architecture) -> Self {
        let of = |tensor: &Tensor, region: Region| {
            let values =
                mesh.device.zeros(mesh.layout.zero_share(2, tensor, &region, mesh.rank.dp).len());
            let updated = match mesh.layout.zero {
                1 => mesh.zero_parts(tensor, &region).swap_remove(mesh.replicas_of(tensor).rank()),
                _ => 0..values.len(),
            };
            Gradient { region, values, updated, frozen: false }
        };
        let trained =
            |t: &Tensor| architecture.region(t, mesh.layout, mesh.rank).filter(|_| !t.frozen);
        Self(
            architecture
                .tensors()
                .iter()
                .map(|tensor| Some(of(tensor, trained(tensor)?)))
                .collect(),
        )
    }

    /// Calls `body` with the gradients of the FSDP `unit`, to add to. From ZeRO 2 on, they exist
    /// unsharded only during the call, and every replica must make the same calls.
    pub(crate) fn with_unit<T>(
        &mut self,
        mesh: &Mesh,
        architecture: &Architecture,
        unit: Unit,
        body: impl FnOnce(&mut UnitGradients) -> Result<T>,
    ) -> Result<T> {
        let mut rest = self.0.iter_mut();
        let mut passed = 0;
        let mut entries = Vec::new();
        for id in architecture.block(unit).tensors().iter().copied() {
            let persistent = rest.nth(id - passed).and_then(Option::as_mut);
            passed = id + 1;
            let Some(persistent) = persistent.filter(|persistent| !persistent.frozen) else {
                continue;
            };
            let full =
                (mesh.layout.zero >= 2).then(|| mesh.device.cleared(persistent.region.len()));
            entries.push(UnitEntry { id, persistent, full });
        }
        let mut gradients = UnitGradients(entries);
        let result = body(&mut gradients)?;
        for UnitEntry { id, persistent, full } in gradients.0 {
            if let Some(mut full) = full {
                let tensor = &architecture.tensors()[id];
                let replicas = mesh.replicas_of(tensor);
                let parts = mesh.zero_parts(tensor, &persistent.region);
                mesh.device.reduce_scatter(replicas, &mut full, &parts)?;
                mesh.device.add(&mut persistent.values, full.slice(parts[replicas.rank()].clone()));
            }
        }
        Ok(result)
    }

    /// Reduces the part of each gradient that this rank updates over all ranks, and returns the
    /// norm of the whole model's gradient.
    pub(crate) fn reduce(&mut self, mesh: &Mesh, architecture: &Architecture) -> Result<f64> {
        let Mesh { device, layout, .. } = *mesh;
        let mut counted = Vec::new();
        for (tensor, gradient) in architecture.tensors().iter().zip(&mut self.0) {
            let Some(Gradient { region, values, updated, frozen: false }) = gradient else {
                continue;
            };
            let replicas = mesh.replicas_of(tensor);
            match layout.zero {
                0 => device.all_reduce(replicas, values, updated.clone())?,
                1 => device.reduce_scatter(replicas, values, &mesh.zero_parts(tensor, region))?,
                _ => {}
            }
            if tensor.sharding == Sharding::ReplicatedWithPartialGradient {
                device.all_reduce(&mesh.tp, values, updated.clone())?;
            }
            if architecture.is_tied(tensor) && layout.pp > 1 {
                device.all_reduce(
                    &mesh.pp.subgroup([0, layout.pp - 1]),
                    values,
                    updated.clone(),
                )?;
            }
            if architecture.is_first_holder(tensor, layout, mesh.rank)
                && (layout.zero > 0 || replicas.rank() == 0)
            {
                counted.push(values.slice(updated.clone()));
            }
        }
        let squares = match device.fused() {
            Some(fused) => fused.total_of_squares(&counted)?,
            None => {
                counted.into_iter().map(|own| device.sum_of_squares(own)).sum::<Result<f64>>()?
            }
        };
        Ok(mesh.all.sum(&[squares])?[0].sqrt())
    }
}

/// The gradients of one FSDP unit's tensors, less the frozen ones.
pub(crate) struct UnitGradients<'a>(Vec<UnitEntry<'a>>);

struct UnitEntry<'a> {
    id: TensorId,
    persistent: &'a mut Gradient,
    /// From ZeRO 2 on, the whole gradient, until it is reduce-scattered into `persistent`.
    full: Option<Buffer>,
}

impl UnitGradients<'_> {
    /// The gradient of each of `ids`, which differ, as [`get`](Self::get) gives it.
    pub(crate) fn get_each(&mut self, ids: &[Option<TensorId>]) -> Vec<Option<&mut Buffer>> {
        let mut each = Vec::from_iter(ids.iter().map(|_| None));
        for entry in &mut self.0 {
            if let Some(at) = ids.iter().position(|id| *id == Some(entry.id)) {
                each[at] = Some(entry.full.as_mut().unwrap_or(&mut entry.persistent.values));
            }
        }
        each
    }

    /// The gradient of a tensor to add to, unless the tensor is frozen.
    pub(crate) fn get(&mut self, id: TensorId) -> Option<&mut Buffer> {
        let entry = self.0.iter_mut().find(|entry| entry.id == id)?;
        Some(entry.full.as_mut().unwrap_or(&mut entry.persistent.values))
    }
}
