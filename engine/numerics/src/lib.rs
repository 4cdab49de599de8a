//! What every back end's kernels agree on: dtypes, functions, page tables and statistics. It has
//! no tensors and no kernels, so the model's description and the planner can use it too.

mod adamw;
mod attention;
mod dtype;
mod experts;
mod functions;
mod logits;
mod quantized;
mod random;
mod recurrence;

pub use adamw::{AdamStep, MOMENT_BLOCK, MOMENT_BLOCK_WORDS, MomentRegion};
pub use attention::{Heads, PAGE_TOKENS, PageSpan, Qkv, Segment, SegmentNode};
pub use dtype::{DType, Precision, bf16_bits};
pub use experts::{Glu, GluCoefficients, Routing};
pub use functions::{Activation, NormKind};
pub use logits::{LogitGradient, SamplingParams, Softmax};
pub use quantized::{NF4_LEVELS, QUANT_BLOCK};
pub use random::mix;
pub use recurrence::{After, DeltaHeads, L2_NORM_EPSILON, Run, Scan, ScanNode, Tap, TapReaders};
