//! RLHF and RL post-training of language models, from small typed graphs.
//!
//! Write a [`Graph`] in TOML or with the [`dsl`], add any operators of your own to the
//! [`registry`], and run the two as a [`Job`]; or pass the registry to [`main`] for a binary with
//! every command of `rollgraph`.
//!
//! Later releases keep what these pages show. The `rollgraph-*` crates behind them, and the items
//! that are hidden here, are the engine's own and may change.

pub use rollgraph_cli::main;
pub use rollgraph_error::{Error, Fault, Result};
pub use rollgraph_graph::{Graph, Param, Role, Task};
pub use rollgraph_graphs::registry;
pub use rollgraph_runtime::{
    Evaluation, Job, Launch, Metrics, Precision, Progress, Registry, RunOptions, Settings, Summary,
    Warning,
};

/// Graphs in Rust.
pub mod dsl {
    pub use rollgraph_graph::{Builder, Expr, ModelRef, TermSpec, Value};
    pub use rollgraph_operators::dsl::*;
}

/// The built-in graphs: any by its name or as a file's base, and the core ones in the [`dsl`].
pub mod graphs {
    pub use rollgraph_graphs::dsl::{dpo, grpo, ppo};
    pub use rollgraph_graphs::{graph, read};
}

/// What it takes to write an environment.
pub mod environment {
    pub use rollgraph_environment::{Catalog, Environment, Episode, Opening, Outcome, Task};
    pub use rollgraph_operators::use_environments;
}

/// What it takes to write an operator.
pub mod operator {
    pub use rollgraph_graph::{Args, Key, Kind, Level, Output, Rows, Signature, Spread};
    #[doc(no_inline)]
    pub use rollgraph_runtime::Json;
    pub use rollgraph_runtime::{Context, Keyed, Mesh, Operator, Prompt, Sequence, Setup, Table};
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/agents.md")]
#[doc = include_str!("../docs/graphs.md")]
struct Manual;
