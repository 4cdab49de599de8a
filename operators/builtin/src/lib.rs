//! The built-in operators.
//!
//! No operator chooses its devices or its layout: the placement does. Most see only columns. Those
//! that run a model or a reward (`generate`, `interact`, `logprob`, `values`, `head`, `score`,
//! `update`, `blend`) run on every rank of their worker group and read its mesh: to size
//! micro-batches and the KV cache, to find the rank that holds a result, and to reduce over DP
//! replicas. They must give the same result under any placement, up to rounding.

mod advantage;
mod control;
pub mod dsl;
mod forward;
mod generate;
mod head;
mod inference;
mod interact;
mod map;
mod micro_batches;
mod nan;
mod outputs;
mod recontext;
mod reduce;
mod routing;
mod rows;
mod sampling;
mod scan;
mod score;
mod scorer;
mod segment;
mod serving;
mod source;
mod stop;
pub mod typed;
mod update;

pub use inference::Inference;
pub use interact::use_environments;
use rollgraph_runtime::Registry;
pub use scorer::Scorer;
pub use serving::{Listening, add_server};
pub use source::open_data;
pub use update::add_term;

/// A registry of every built-in operator.
pub fn registry() -> Registry {
    let mut registry = Registry::default();
    source::register(&mut registry);
    generate::register(&mut registry);
    use_environments(&mut registry, Default::default());
    score::register(&mut registry);
    forward::register(&mut registry);
    head::register(&mut registry);
    recontext::register(&mut registry);
    segment::register(&mut registry);
    reduce::register(&mut registry);
    scan::register(&mut registry);
    advantage::register(&mut registry);
    map::register(&mut registry);
    update::register(&mut registry);
    rows::register(&mut registry);
    control::register(&mut registry);
    registry
}
