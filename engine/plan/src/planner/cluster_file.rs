//! The TOML form of a cluster, and the rates that follow from its data sheet.

use rollgraph_error::{Error, Result};
use serde::Deserialize;

use crate::{GpuMemory, Hardware, Link, Rates};

const CLUSTER_VERSION: u32 = 1;
const GPUS_MAX: usize = 16_384;

/// The clusters that `--cluster` knows by name.
pub const CLUSTERS: [(&str, &str); 2] = [
    ("a100", include_str!("../../clusters/a100.toml")),
    ("h100", include_str!("../../clusters/h100.toml")),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cluster {
    version: Option<u32>,
    name: Option<String>,
    nodes: usize,
    gpus_per_node: usize,
    memory_gb: f64,
    host_memory_gb: Option<f64>,
    bf16_tflops: f64,
    memory_gb_per_s: f64,
    node_link_gb_per_s: f64,
    network_gb_per_s: f64,
    host_link_gb_per_s: f64,
    compute_efficiency: Option<f64>,
    bandwidth_efficiency: Option<f64>,
}

impl Hardware {
    /// Reads a cluster file, perhaps with another number of `nodes`. `file` names it in errors.
    pub fn from_toml(text: &str, file: &str, nodes: Option<usize>) -> Result<Self> {
        let offset = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
        let table = toml::Deserializer::parse(text).map_err(|error| {
            rollgraph_graph::syntax_error(text, file, offset(&error), error.message())
        })?;
        let cluster = Cluster::deserialize(table).map_err(|error| {
            let place = rollgraph_graph::place(text, file, offset(&error));
            Error::input(error.message())
                .at(place)
                .hint("docs/planner.md lists the keys of a cluster file")
        })?;
        let wrong = |cause: String| Err(Error::input(cause).at(file));
        if cluster.version.is_some_and(|version| version != CLUSTER_VERSION) {
            return wrong(format!("only version {CLUSTER_VERSION} of cluster files can be read"));
        }
        let devices = nodes.unwrap_or(cluster.nodes).saturating_mul(cluster.gpus_per_node);
        if !(1..=GPUS_MAX).contains(&devices) {
            return wrong(format!(
                "`nodes` × `gpus_per_node` is {devices}, and must be from 1 to {GPUS_MAX}"
            ));
        }
        let compute = cluster.compute_efficiency.unwrap_or(0.6);
        let bandwidth = cluster.bandwidth_efficiency.unwrap_or(0.8);
        for (key, value, most) in [
            ("memory_gb", cluster.memory_gb, 1e6),
            ("host_memory_gb", cluster.host_memory_gb.unwrap_or(1.0), 1e6),
            ("bf16_tflops", cluster.bf16_tflops, 1e6),
            ("memory_gb_per_s", cluster.memory_gb_per_s, 1e6),
            ("node_link_gb_per_s", cluster.node_link_gb_per_s, 1e6),
            ("network_gb_per_s", cluster.network_gb_per_s, 1e6),
            ("host_link_gb_per_s", cluster.host_link_gb_per_s, 1e6),
            ("compute_efficiency", compute, 1.0),
            ("bandwidth_efficiency", bandwidth, 1.0),
        ] {
            if !(1e-6..=most).contains(&value) {
                return wrong(format!(
                    "`{key}` is {value}, and must be above 0 and at most {most}"
                ));
            }
        }
        let flop = 1e-12 / (cluster.bf16_tflops * compute);
        let per_byte = |gb_per_s: f64| 1e-9 / (gb_per_s * bandwidth);
        let byte = per_byte(cluster.memory_gb_per_s);
        // A roofline: a GEMM costs its weights' bytes until it has enough tokens to cost its FLOPs.
        let roofline = |flops: f64, bytes: f64| {
            let ridge = (bytes * byte / (flops * flop)).max(2.0);
            vec![(1.0, bytes * byte), (ridge, ridge * flops * flop)]
        };
        let rates = Rates {
            forward: roofline(2.0, 2.0),
            backward: roofline(4.0, 10.0),
            attention: [4.0 * flop, 10.0 * flop],
            cache_read: 2.0 * byte,
            activation: [8.0 * byte, 16.0 * byte],
            logit: 4.0 * byte,
            optimizer: 38.0 * byte,
            layer: 20e-6,
            encoder: 2.0 * flop,
            links: [
                Link { latency: 5e-6, byte: per_byte(cluster.node_link_gb_per_s) },
                Link { latency: 20e-6, byte: per_byte(cluster.network_gb_per_s) },
            ],
            checksum: 2.0 * byte,
            offload: per_byte(cluster.host_link_gb_per_s),
        };
        Ok(Self {
            name: cluster.name.unwrap_or_else(|| "GPU".into()),
            devices,
            devices_per_node: cluster.gpus_per_node,
            memory_bytes: (cluster.memory_gb * 1e9) as usize,
            rates,
            shared: None,
            gpu: GpuMemory {
                host_bytes: cluster.host_memory_gb.map(|gb| (gb * 1e9) as usize),
                ..GpuMemory::default()
            },
        })
    }
}
