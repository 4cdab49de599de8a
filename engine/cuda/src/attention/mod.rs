//! Launches the attention kernels: the fast ones of `flash_*.cu` where they suit, and otherwise the
//! plain ones of `attention.cu`.

mod backward;
mod decode;
mod decode_work;
mod forward;
mod key_work;
mod query_work;
mod tables;
mod tiling;

use std::sync::{Arc, Mutex};

use rollgraph_device::{Buffer, DType, Heads, PAGE_TOKENS, Precision, Qkv, SegmentNode};
use rollgraph_error::Error;

use self::tables::BackwardTables;
use self::tiling::Tiling;
pub(crate) use self::tiling::suits_flash;
use crate::stream::{Stream, words};
use crate::switches::FastKernel;
use crate::tile_sizes::TileSizes;

/// The widest head whose smallest tiles fit in every GPU's shared memory.
const HEAD_DIM_MAX: usize = 512;
// As in `attention_common.cu`.
const _: () = assert!(PAGE_TOKENS == 64);

/// Fails if the GPU's attention kernels cannot take heads of `head_dim` values.
pub fn check_head_dim(head_dim: usize) -> rollgraph_error::Result<()> {
    if head_dim <= HEAD_DIM_MAX {
        return Ok(());
    }
    let cause = format!(
        "the model's head_dim is {head_dim}, and the GPU's attention kernels take at most {HEAD_DIM_MAX}"
    );
    Err(Error::input(cause).hint("use `--devices cpu:N` for this model"))
}

/// A GPU's attention kernels.
pub(crate) struct AttentionKernels {
    stream: Arc<Stream>,
    precision: Precision,
    tile_sizes: TileSizes,
    /// The tree of the last backward pass, and its tables for each kind of heads.
    backward_tables: Mutex<(Vec<SegmentNode>, Vec<BackwardTables>)>,
}

impl AttentionKernels {
    pub(crate) fn new(stream: Arc<Stream>, precision: Precision, tile_sizes: TileSizes) -> Self {
        Self { stream, precision, tile_sizes, backward_tables: Mutex::default() }
    }

    fn tiling(&self, heads: Heads) -> Tiling {
        if let Err(error) = check_head_dim(heads.dim) {
            self.stream.fail(error);
        }
        let switches = &self.stream.switches;
        if self.precision == Precision::F32 {
            Tiling::plain(heads, DType::F32, self.tile_sizes)
        } else if suits_flash(heads.dim) && switches.is_fast(FastKernel::Attention) {
            // How a token's keys are split depends on the rest of its batch.
            let splits_keys =
                switches.is_fast(FastKernel::DecodeAttention) && !switches.is_batch_invariant();
            Tiling::flash(heads, splits_keys)
        } else {
            Tiling::plain(heads, DType::Bf16, self.tile_sizes)
        }
    }
}

/// `struct Heads` in the kernels.
fn head_words(heads: Heads) -> [u64; 5] {
    let window = heads.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
    let reciprocal = (1_u64 << 32).div_ceil(heads.group as u64);
    let [scale, cap] = [heads.scale(), heads.soft_cap.unwrap_or(0.0)].map(f32::to_bits);
    words![heads.kv, heads.group, window, reciprocal, u64::from(scale) | u64::from(cap) << 32]
}

/// The number of tokens in `x`.
fn tokens_of(heads: Heads, x: Qkv<&Buffer>) -> usize {
    assert!(x.q.len() == heads.group * x.k.len() && x.v.len() == x.k.len(), "shapes disagree");
    x.k.matrix(heads.kv * heads.dim).rows()
}
