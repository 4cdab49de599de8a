//! `cublasGemmEx` as its manual defines it: column-major, with the same demands on its arguments.

use rollgraph_cuda::{Gemm, GemmMatrix};
use rollgraph_device::{DType, Precision, bf16_bits};
use rollgraph_error::{Error, Result};

use crate::memory::GuardedMemory;

/// The number of values from the first to the last of a matrix, if its leading dimension is
/// allowed.
fn extent(rows: usize, cols: usize, leading: usize) -> Result<usize> {
    match rows > 0 && cols > 0 && leading >= rows {
        true => Ok((cols - 1) * leading + rows),
        false => Err(Error::run(format!("{rows} × {cols} with a leading dimension of {leading}"))),
    }
}

/// `op(matrix)`, which is `rows × cols`, as dense columns.
fn read(
    memory: &GuardedMemory,
    matrix: GemmMatrix,
    rows: usize,
    cols: usize,
    precision: Precision,
) -> Result<Vec<f32>> {
    let GemmMatrix { address, leading, transposed } = matrix;
    let len = if transposed { extent(cols, rows, leading)? } else { extent(rows, cols, leading)? };
    let indices = (0..cols).flat_map(|col| {
        (0..rows).map(move |row| if transposed { row * leading + col } else { col * leading + row })
    });
    Ok(match precision {
        Precision::F32 => {
            let values = memory.at::<f32>(address, len)?;
            // SAFETY: the matrix's extent was checked.
            indices.map(|at| unsafe { *values.add(at) }).collect()
        }
        Precision::Bf16 => {
            let values = memory.at::<u16>(address, len)?;
            // SAFETY: as above.
            indices.map(|at| f32::from_bits(u32::from(unsafe { *values.add(at) }) << 16)).collect()
        }
        other => unreachable!("the CUDA back end has no {other}"),
    })
}

/// The terms of each sum are added from the first on, or if `backwards` from the last.
pub(crate) fn gemm(memory: &GuardedMemory, gemm: Gemm, backwards: bool) -> Result<()> {
    let Gemm { m, n, k, a, b, precision, c, c_dtype, c_leading, add } = gemm;
    if c_dtype != DType::F32 && c_dtype != precision.into() {
        return Err(Error::run(format!(
            "{precision} operands cannot give a result in {c_dtype:?}"
        )));
    }
    let a = read(memory, a, m, k, precision)?;
    let b = read(memory, b, k, n, precision)?;
    let c_precision = if c_dtype == DType::F32 { Precision::F32 } else { precision };
    let before = GemmMatrix { address: c, leading: c_leading, transposed: false };
    let mut sums = if add { read(memory, before, m, n, c_precision)? } else { vec![0.0; m * n] };
    for (sums, b) in sums.chunks_mut(m).zip(b.chunks(k)) {
        for term in (0..k).map(|term| if backwards { k - 1 - term } else { term }) {
            let (a, b) = (&a[term * m..][..m], b[term]);
            sums.iter_mut().zip(a).for_each(|(sum, a)| *sum += a * b);
        }
    }
    let len = extent(m, n, c_leading)?;
    let indices = (0..n).flat_map(|col| col * c_leading..col * c_leading + m);
    if c_dtype == DType::F32 {
        let c = memory.at::<f32>(c, len)?;
        // SAFETY: the result's extent was checked.
        indices.zip(sums).for_each(|(at, sum)| unsafe { *c.add(at) = sum });
    } else {
        let c = memory.at::<u16>(c, len)?;
        // SAFETY: as above.
        indices.zip(sums).for_each(|(at, sum)| unsafe { *c.add(at) = bf16_bits(sum) });
    }
    Ok(())
}
