//! The commands that load no weights: `check`, `explain` and `graphs`.

use rollgraph_error::Result;
use rollgraph_graphs::{GRAPHS, graph, text};
use rollgraph_runtime::Registry;

use crate::arguments::{Explain, Format, PlacedJob};
use crate::{print, printable};

pub(crate) fn check(arguments: &PlacedJob, registry: &Registry) -> Result<()> {
    let job = arguments.job(registry)?;
    job.check()?;
    let (nodes, devices) = (job.plan().nodes.len(), job.plan().devices);
    print(&format!(
        "ok: {nodes} nodes on {devices} {}\n",
        if devices == 1 { "device" } else { "devices" }
    ))
}

pub(crate) fn explain(arguments: &Explain, registry: &Registry) -> Result<()> {
    let job = arguments.job.job(registry)?;
    print(&match arguments.format {
        Format::Text => printable(&job.plan().to_text()),
        Format::Json => format!("{:#}\n", job.plan().to_json()),
        Format::Dot => job.plan().to_dot(),
        Format::Svg => job.plan().to_svg(),
    })
}

pub(crate) fn graphs(name: Option<&str>) -> Result<()> {
    if let Some(name) = name {
        return print(text(name)?);
    }
    let width = GRAPHS.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let line =
        |(name, _): &(&str, &str)| Ok(format!("{name:width$}  {}\n", graph(name)?.description()));
    print(&GRAPHS.iter().map(line).collect::<Result<String>>()?)
}
