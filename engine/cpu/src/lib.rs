//! The CPU back end: SIMD kernels with their thread pool and buffers, as a
//! [`Device`](rollgraph_device::Device). Nothing here knows a model.
//!
//! Every forward kernel is batch-invariant: a row's result is the same sequence of roundings
//! whatever else is in the batch and however many threads share the work. That is why a token's
//! log-probability is the same whether it was decoded or scored.

#![allow(unsafe_code)]

mod activation;
mod adamw;
mod adamw_8bit;
mod arena;
mod attention;
mod attention_backward;
mod attention_decode;
mod blocks;
mod caches;
mod cast;
mod device;
mod device_quantized;
mod divergences;
mod experts;
mod gemm;
mod gemm_backward;
mod gemm_quantized;
mod logits;
mod math;
mod matrix;
mod memory;
mod norm;
mod pack;
mod pool;
mod quantized;
#[cfg(test)]
mod quantized_tests;
mod recurrence;
mod rescaling;
mod rows;
mod sample;
mod simd;
#[cfg(test)]
mod tests;
mod tile;
mod vectors;

pub use adamw_8bit::{dequantize_moments, quantize_moments};
pub use matrix::{Mat, MatMut};
pub use memory::{HostBuffer, Memory};
pub use norm::HostNorm;
pub use quantized::quantize;
pub use rollgraph_numerics::Precision;
pub use simd::Simd;

use pool::ThreadPool;

/// One CPU device: some of the machine's cores, with an allocator of their own.
pub struct Cpu {
    pool: ThreadPool,
    simd: Simd,
    precision: Precision,
    memory: Memory,
}

impl Cpu {
    /// A device of `threads` threads, the caller's included, on the best instructions there are.
    pub fn new(threads: usize, precision: Precision) -> Self {
        Self {
            pool: ThreadPool::new(threads),
            simd: Simd::best(),
            precision,
            memory: Memory::default(),
        }
    }

    /// One thread of plain Rust: the reference that every other device is checked against.
    pub fn portable(precision: Precision) -> Self {
        Self { simd: Simd(simd::SimdLevel::Portable), ..Self::new(1, precision) }
    }

    /// The number of the device's threads, and the SIMD level that they use.
    pub fn threads_and_simd(&self) -> (usize, Simd) {
        (self.pool.threads(), self.simd)
    }

    /// The device's allocator.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}

/// The number of rows of `width` values in one task: enough work to be worth another thread.
fn rows_per_task(width: usize) -> usize {
    (8192 / width.max(1)).max(1)
}
