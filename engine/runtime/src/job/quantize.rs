//! The param `quantize`, and which of a job's weights it reaches.

use rollgraph_device::DType;
use rollgraph_error::{Error, Result};
use rollgraph_graph::engine_params::QUANTIZE;
use rollgraph_graph::{Checked, Graph, Value};
use rollgraph_shape::Architecture;

/// The format that `graph` asks for its frozen weights, unless that is `none`.
pub(crate) fn format(graph: &Graph) -> Result<Option<DType>> {
    match graph.engine_param(&QUANTIZE) {
        // A param that a node reads is the graph's own.
        _ if graph.reads(QUANTIZE.name, |_| true) => Ok(None),
        Value::Text(name) if name.is_empty() || name == "none" => Ok(None),
        Value::Text(name) if name == "int8" => Ok(Some(DType::Int8)),
        Value::Text(name) if name == "nf4" => Ok(Some(DType::Nf4)),
        other => Err(Error::input(format!("`quantize` is {other}"))
            .hint("it must be `none`, `int8` or `nf4`")),
    }
}

/// Has `architecture` store as `dtype` those weights of `model` that no node of `graph` changes.
pub(crate) fn apply(dtype: DType, graph: &Checked, model: &str, architecture: &mut Architecture) {
    match graph.nodes().iter().any(|node| node.changes(model)) {
        true => architecture.quantize_frozen(dtype),
        false => architecture.quantize_all(dtype),
    }
}
