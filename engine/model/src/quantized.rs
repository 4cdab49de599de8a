//! Shards of frozen weights in fewer than 32 bits. They are quantised a few rows at a time as they
//! load, and from then on move only as words, so their values never change.

use std::sync::Arc;

use rollgraph_device::{Buffer, Device};
use rollgraph_error::Result;
use rollgraph_shape::{Region, Tensor};

use crate::mesh::Mesh;
use crate::weights::Shard;

/// About the number of values that are held in f32 at once.
const BAND_VALUES: usize = 1 << 20;

impl Shard {
    /// `region` of a packed `tensor`. `read` writes the values of any region, starting from zeros.
    pub(crate) fn quantized<E>(
        device: &dyn Device,
        tensor: &Tensor,
        region: Region,
        mut read: impl FnMut(&Region, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let stored = tensor.stored_region(&region);
        let width = stored.cols.len();
        let cols = stored.cols.start..stored.cols.end.min(tensor.cols);
        let band_rows = BAND_VALUES.div_ceil(width);
        let words = device.filled(tensor.dtype.words(stored.len()), |words| {
            let bands = words.chunks_mut(tensor.dtype.words(band_rows * width));
            for (first, words) in stored.rows.clone().step_by(band_rows).zip(bands) {
                let rows = first..stored.rows.end.min(first + band_rows);
                let band = Region { rows, cols: cols.clone() };
                let mut values = vec![0.0; band.len()];
                read(&band, &mut values)?;
                if cols.len() < width {
                    values = padded(&values, cols.len(), width);
                }
                rollgraph_cpu::quantize(tensor.dtype, &values, words);
            }
            Ok(())
        })?;
        Ok(Self::from_words(tensor, region, 0, words))
    }

    /// `region` of a packed `tensor`, from the `words` of its stored region.
    pub(crate) fn from_words(tensor: &Tensor, region: Region, version: u64, words: Buffer) -> Self {
        let backing = tensor.stored_region(&region);
        let values = Arc::new(Buffer::from_words(words, backing.len(), tensor.dtype));
        Self { region, version, values, backing, master: None, is_merged: false }
    }

    /// The words of this shard of a packed `tensor`.
    pub(crate) fn words(&self, device: &dyn Device, tensor: &Tensor) -> Buffer {
        device.words_of(self.view(tensor.stored_region(&self.region)).values())
    }

    /// All-gathers `region` of a packed `tensor`, of which this is the rank's ZeRO share.
    pub(crate) fn gather_words(
        &self,
        mesh: &Mesh,
        tensor: &Tensor,
        region: Region,
    ) -> Result<Self> {
        let row_words = tensor.dtype.words(tensor.stored_region(&region).cols.len());
        let in_words = Region { rows: region.rows.clone(), cols: 0..row_words };
        let replicas = mesh.replicas_of(tensor);
        let parts = mesh.zero_parts(tensor, &in_words);
        let mut words = mesh.device.scratch(in_words.len());
        let own = self.words(mesh.device, tensor);
        mesh.device.copy(own.view(), &mut words, parts[replicas.rank()].start, own.len());
        mesh.device.all_gather(replicas, &mut words, &parts)?;
        Ok(Self::from_words(tensor, region, self.version, words))
    }
}

/// Rows of `cols` values, each filled up with zeros to `width`.
fn padded(values: &[f32], cols: usize, width: usize) -> Vec<f32> {
    let mut padded = vec![0.0; values.len() / cols * width];
    for (to, row) in padded.chunks_mut(width).zip(values.chunks(cols)) {
        to[..cols].copy_from_slice(row);
    }
    padded
}
