//! Runs a model's blocks for sampling, scoring and training, on any shard. A rank knows its own
//! coordinates in a layout and its process group along each axis, and nothing of graphs, placements
//! or families.

mod activation_cache;
mod adamw;
mod adapters;
mod batch;
mod block;
mod bucket;
mod columns;
mod decoder;
mod expert_files;
mod experts;
mod export;
mod fusion;
mod generate;
mod gradients;
mod head;
mod hybrid_ops;
mod kernel_shapes;
mod kv_cache;
mod linear;
mod merged;
mod mesh;
mod offload;
mod ops;
#[cfg(test)]
mod ops_tests;
mod optimizer;
mod pipe;
mod policy;
mod pretrained;
mod quantized;
mod recurrent_state;
mod request;
mod router_load;
mod routes;
mod routing_pass;
mod score;
mod stage;
mod tape;
mod train;
mod training_state;
mod weights;
mod working;

pub use activation_cache::ActivationCache;
pub use adamw::AdamW;
pub use batch::TokenSequence;
pub use decoder::{Decoder, Progress};
pub use export::{export, export_adapters};
pub use generate::generate;
pub use head::Scores;
pub use mesh::Mesh;
pub use offload::{FrozenWeights, IdleOptimizer, Offload};
pub use optimizer::{GradientScaling, Optimizer, OptimizerState, Parameter};
pub use policy::Policy;
pub use request::{Request, Response, Sampling};
pub use rollgraph_device::mix;
pub use router_load::{AuxLoss, RouterLoad, RouterTraining};
pub use routes::{Replay, Routes};
pub use score::{hidden_states, score, score_replaying};
pub use train::{RowCounts, Training, accumulate_gradients, accumulate_routed_gradients};
pub use training_state::TrainingState;
pub use weights::{Shard, Weights};
pub use working::adjacent_buffers;
