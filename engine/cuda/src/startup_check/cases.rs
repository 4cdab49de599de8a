//! What the check runs of the general kernels.

use rollgraph_device::{Buffer, DType, Device, KernelShape, mix};
use rollgraph_error::Result;

/// The values of each buffer that a case computes.
pub(super) type Outputs = Result<Vec<Vec<f32>>>;

/// Odd, and more than one thread block takes.
const ROWS: usize = 11;

/// `len` values between −1 and 1 that depend on `seed`.
pub(super) fn random(device: &dyn Device, seed: u64, len: usize, dtype: DType) -> Buffer {
    let values = (0..len as u64).map(|at| f32::from(mix(seed, at) as i16) / 32768.0);
    let mut buffer = device.scratch_of(len, dtype);
    device.write(&mut buffer, &Vec::from_iter(values));
    buffer
}

pub(super) fn read<'a>(
    device: &dyn Device,
    buffers: impl IntoIterator<Item = &'a Buffer>,
) -> Outputs {
    buffers.into_iter().map(|buffer| Ok(device.read(buffer.view())?.into_owned())).collect()
}

pub(super) fn rows(device: &dyn Device, shape: &KernelShape) -> Outputs {
    let KernelShape::Norm { width, .. } = *shape else { return Ok(Vec::new()) };
    let from = random(device, 0, ROWS * width, device.storage_dtype());
    let mut to = random(device, 1, 2 * ROWS * width, DType::F32);
    device.copy(from.matrix(width), &mut to, width, 2 * width);
    read(device, [&to, &device.cast(to.view(), device.storage_dtype())])
}
