//! The sizes of attention's tiles, on which the host and the kernels must agree.

use std::fmt::{self, Display};

use rollgraph_error::{Error, Result};

/// The environment variable that sets the plain kernels' tile sizes.
pub(crate) const VARIABLE: &str = "ROLLGRAPH_ATTENTION_TILES";
/// The widest head to which chosen sizes apply.
const CHOSEN_HEAD_DIM_MAX: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TileSizes {
    /// The number of rows that a thread block keeps in shared memory, 16 for each warp.
    pub(crate) kept: usize,
    /// The number of rows that a thread block streams past its kept rows at a time.
    pub(crate) streamed: usize,
}

impl Default for TileSizes {
    fn default() -> Self {
        Self { kept: 64, streamed: 32 }
    }
}

impl TileSizes {
    /// Reads sizes such as `64x32`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let sizes = text.split_once('x').and_then(|(kept, streamed)| {
            Some(Self { kept: kept.parse().ok()?, streamed: streamed.parse().ok()? })
        });
        let is_allowed = |Self { kept, streamed }: &Self| {
            (16..=128).step_by(16).any(|rows| rows == *kept)
                && (8..=64).step_by(8).any(|rows| rows == *streamed)
        };
        sizes.filter(is_allowed).ok_or_else(|| {
            Error::input(format!("{VARIABLE} is `{text}`, which are not tile sizes")).hint(
                "write KEPTxSTREAMED, such as `64x32`: a multiple of 16 up to 128, and one of 8 up to 64",
            )
        })
    }

    /// These sizes, or for a wide head the largest that fit in every GPU's shared memory.
    pub(crate) fn for_head(self, head_dim: usize) -> Self {
        if head_dim <= CHOSEN_HEAD_DIM_MAX {
            self
        } else if head_dim <= 256 {
            Self { kept: 32, streamed: 16 }
        } else {
            Self { kept: 16, streamed: 8 }
        }
    }

    /// The most shared memory that these sizes take: for two kept tiles and two streamed ones.
    pub(crate) fn shared_bytes_max(self) -> usize {
        2 * (self.kept + self.streamed) * plain_pitch_bytes(CHOSEN_HEAD_DIM_MAX)
    }
}

/// The bytes between rows in shared memory: `PITCH` in `attention.cu`.
pub(crate) fn plain_pitch_bytes(head_dim: usize) -> usize {
    (head_dim.next_multiple_of(8) + 4) * size_of::<f32>()
}

impl Display for TileSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.kept, self.streamed)
    }
}
