//! Which attention kernels serve some heads, and the tiles that those kernels work in.

use std::ffi::CStr;

use rollgraph_device::{DType, Heads};

use crate::tile_sizes::{TileSizes, plain_pitch_bytes};
use crate::{Cost, Grid, Kernel, Math, Module};

/// The widest head that the fast kernels take.
const FLASH_HEAD_DIM_MAX: usize = 256;
/// The columns of a head that one warp sums.
const SLICE_COLS: usize = 128;
const FLASH_THREADS: usize = 128;

/// Whether the fast kernels take heads of `head_dim` values, whose rows they copy 16 bytes at a time.
pub(crate) fn suits_flash(head_dim: usize) -> bool {
    head_dim.is_multiple_of(8) && head_dim <= FLASH_HEAD_DIM_MAX
}

/// All that decides how a batch is cut into thread blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub(super) kv: usize,
    pub(super) group: usize,
    pub(super) dim: usize,
    pub(super) window: Option<usize>,
    /// The dtype of queries, keys, values, outputs and their gradients.
    pub(super) dtype: DType,
    pub(super) is_fast: bool,
    /// Whether a sequence with one token in the batch goes to the kernel that splits its keys.
    pub(super) splits_keys: bool,
    pub(super) forward: TileSizes,
    pub(super) backward: TileSizes,
}

/// What one thread block does, for its launch's [`Cost`].
#[derive(Clone, Copy, Default)]
pub(super) struct BlockWork {
    /// The turns of its loop, in each of which it streams one tile of rows.
    pub(super) turns: usize,
    pub(super) bytes: usize,
    pub(super) flops: usize,
}

impl Tiling {
    /// The tiles of `attention.cu`, which are `sizes` unless the heads are too wide for that.
    pub(super) fn plain(heads: Heads, dtype: DType, sizes: TileSizes) -> Self {
        let Heads { kv, group, dim, window, .. } = heads;
        let sizes = sizes.for_head(dim);
        Self {
            kv,
            group,
            dim,
            window,
            dtype,
            is_fast: false,
            splits_keys: false,
            forward: sizes,
            backward: sizes,
        }
    }

    /// The tiles of `flash_forward.cu` and `flash_backward.cu`.
    pub(super) fn flash(heads: Heads, splits_keys: bool) -> Self {
        let kept = 64 / heads.dim.div_ceil(SLICE_COLS);
        Self {
            is_fast: true,
            splits_keys,
            forward: TileSizes { kept: 64, streamed: 64 },
            backward: TileSizes { kept, streamed: if heads.dim <= 64 { 64 } else { 32 } },
            ..Self::plain(heads, DType::Bf16, TileSizes::default())
        }
    }

    /// A kernel that is the same in the plain and the fast module.
    pub(super) fn kernel(self, name: &'static CStr) -> Kernel {
        let module = match self.is_fast {
            true => Module::FlashAttention { head_dim: self.dim },
            false => Module::Attention { head_dim: self.dim, exact: self.dtype == DType::F32 },
        };
        Kernel { module, name }
    }

    /// Whichever of two kernels with the same arguments these tiles are for.
    pub(super) fn either(self, plain: &'static CStr, fast: &'static CStr) -> Kernel {
        self.kernel(if self.is_fast { fast } else { plain })
    }

    /// The position of the first key that the query at `position` sees.
    pub(super) fn first_key(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The bytes of one head of one token.
    pub(super) fn row_bytes(self) -> usize {
        self.dtype.bytes(self.dim)
    }

    /// A thread block for each of `tiles` and each KV head, with kept queries and one stage of
    /// streamed keys and values.
    pub(super) fn forward_grid(self, tiles: usize) -> Grid {
        let TileSizes { kept, streamed } = self.forward;
        self.grid(tiles, kept, kept + 2 * streamed)
    }

    /// The same with two kept tiles, and in the fast kernels with two stages.
    pub(super) fn backward_grid(self, tiles: usize) -> Grid {
        let TileSizes { kept, streamed } = self.backward;
        let stages = if self.is_fast { 2 } else { 1 };
        self.grid(tiles, kept, 2 * (kept + stages * streamed))
    }

    fn grid(self, tiles: usize, kept: usize, shared_rows: usize) -> Grid {
        let (threads, pitch_bytes) = match self.is_fast {
            // `FLASH_PITCH` in the kernels.
            true => (FLASH_THREADS, DType::Bf16.bytes(self.dim.next_multiple_of(16) + 8)),
            false => (kept / 16 * self.slices() * 32, plain_pitch_bytes(self.dim)),
        };
        Grid::new([tiles, self.kv], threads, shared_rows * pitch_bytes)
    }

    /// The number of warps that share a row's sums, and that each compute its scores.
    pub(super) fn slices(self) -> usize {
        self.dim.div_ceil(SLICE_COLS)
    }

    /// The operations of one product between `kept` rows and `streamed` ones.
    pub(super) fn product_flops(self, kept: usize, streamed: usize) -> usize {
        let parts = if self.dtype == DType::F32 { 3 } else { 1 };
        2 * parts * kept.next_multiple_of(16) * streamed * self.dim
    }

    /// The cost of a launch with `blocks` for each KV head.
    pub(super) fn cost(self, blocks: &[BlockWork]) -> Cost {
        let bytes: usize = blocks.iter().map(|block| block.bytes).sum();
        let flops: usize = blocks.iter().map(|block| block.flops).sum();
        Cost::bytes(self.kv * bytes)
            .flops(self.kv * flops, if self.is_fast { Math::Bf16 } else { Math::Tf32 })
            .blocks(blocks.iter().map(|block| block.turns))
    }
}
