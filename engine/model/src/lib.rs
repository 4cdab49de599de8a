//! One transformer for sampling, scoring and training, on any shard. A rank knows its own place in
//! a layout and its neighbours along each axis, and nothing of graphs or placements.

mod adapters;
mod batch;
mod cache;
mod decoder;
mod export;
mod generate;
mod gradients;
mod head;
mod layer;
mod mesh;
mod modules;
mod offload;
mod optimizer;
mod pipe;
mod pretrained;
mod stage;
mod tape;
mod train;
mod training_state;
mod weights;

pub use batch::Sequence;
pub use decoder::Decoder;
pub use export::{export, export_adapters};
pub use generate::{Reply, Request, Sampling, generate};
pub use head::Scores;
pub use mesh::Mesh;
pub use offload::{Frozen, Idle, Offload};
pub use optimizer::{AdamW, Optimizer};
pub use rollgraph_device::mix;
pub use train::{accumulate_gradients, hidden_states, score};
pub use training_state::TrainingState;
pub use weights::{Shard, Weights};
