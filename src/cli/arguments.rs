//! The flags of the commands that take a job or a reward.

use std::path::PathBuf;

use clap::builder::ArgPredicate;
use clap::{Args, ValueEnum};

use crate::cli::trackers::TrackerFlags;

#[derive(Args)]
#[command(mut_args = |arg| match arg.get_id().as_str() {
    "graph" => arg
        .required(false)
        .required_unless_present("from")
        .default_value_if("from", ArgPredicate::IsPresent, ""),
    _ => arg,
})]
pub(crate) struct RunArgs {
    #[command(flatten)]
    pub(crate) job: PlacedJob,
    /// The run's total steps, also with --resume [default: the graph's `steps`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..1 << 40))]
    pub(crate) steps: Option<u64>,
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,
    /// Continue from the newest checkpoint in --out, or start afresh if there is none
    #[arg(long, requires = "out")]
    pub(crate) resume: bool,
    /// Start from another run's checkpoint, with its optimizer and its place in the data; with no
    /// GRAPH, also with its settings
    #[arg(long, value_name = "RUN[@STEP]")]
    pub(crate) from: Option<String>,
    #[command(flatten)]
    pub(crate) trackers: TrackerFlags,
    /// Upload the finished model to this repository on the hub, which is private if it is new
    #[arg(long, value_name = "OWNER/NAME", help_heading = "Sharing")]
    pub(crate) push_to_hub: Option<String>,
    /// Stdin is a socket to the Python package
    #[arg(long, hide = true)]
    pub(crate) caller: bool,
}

#[derive(Args)]
pub(crate) struct ExplainArgs {
    #[command(flatten)]
    pub(crate) job: PlacedJob,
    /// How to print the plan
    #[arg(long, value_enum, default_value = "text")]
    pub(crate) format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
    Dot,
    Svg,
}

#[derive(Args)]
#[command(mut_args = |arg| match arg.get_id().as_str() {
    "model" | "data" | "reward" => arg.required_unless_present("graph"),
    _ => arg,
})]
pub(crate) struct EvalArgs {
    /// A graph to run as far as its reward or loss, or a run to evaluate at a kept step
    #[arg(value_name = "GRAPH|RUN[@STEP]")]
    pub(crate) graph: Option<String>,
    #[command(flatten)]
    pub(crate) flags: JobFlags,
    #[command(flatten)]
    pub(crate) placement: PlacementFlag,
    /// Save the responses in this new file, a JSON object a line
    #[arg(long, value_name = "FILE")]
    pub(crate) out: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct ScoreArgs {
    /// Rows with a `response`, and whatever else the reward needs
    #[arg(long, value_name = "FILE")]
    pub(crate) data: String,
    /// math, code, exact, f1, regex:PATTERN, model:ID[#LABEL], judge:MODEL, python:FILE[:FUNCTION], a URL and more, or a sum of them
    #[arg(long, value_name = "R")]
    pub(crate) reward: String,
}

#[derive(Args)]
pub(crate) struct PlanArgs {
    #[command(flatten)]
    pub(crate) job: GraphJob,
    /// Plan for GPUs instead of this machine; needs only the models' configs
    #[arg(
        long,
        value_name = "a100|h100|FILE",
        conflicts_with = "devices",
        help_heading = "Placement"
    )]
    pub(crate) cluster: Option<String>,
    /// The cluster's nodes, in place of what its file says
    #[arg(long, value_name = "N", requires = "cluster", help_heading = "Placement")]
    pub(crate) nodes: Option<usize>,
    /// Also predict this placement, for comparison
    #[arg(long, value_name = "FILE", help_heading = "Placement")]
    pub(crate) placement: Vec<String>,
    /// Plan for prompts of this length [default: the data's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub(crate) prompt_tokens: Option<u32>,
    /// Plan for sampled responses of this mean length [default: up to 256, within the graph's limits]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    #[arg(visible_alias = "reply-tokens")]
    pub(crate) response_tokens: Option<u32>,
    /// Write the placement file here instead of printing it
    #[arg(long, value_name = "FILE")]
    pub(crate) out: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct BenchArgs {
    #[command(flatten)]
    pub(crate) job: GraphJob,
    /// A placement to time; give it once for each [default: colocated, split and auto]
    #[arg(long, value_name = "colocated|split|auto|FILE", help_heading = "Placement")]
    pub(crate) placement: Vec<String>,
    /// Timed steps, after one warm-up
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u64).range(1..=10_000))]
    pub(crate) steps: u64,
    /// Use only the models' configs and download nothing more; implied by a folder with no weights
    #[arg(long)]
    pub(crate) random_weights: bool,
    /// The folder for the timelines and placements [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,
    /// Print a JSON list, with one object a placement
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct PlacedJob {
    #[command(flatten)]
    pub(crate) job: GraphJob,
    #[command(flatten)]
    pub(crate) placement: PlacementFlag,
    /// Held-out data to evaluate on while training
    #[arg(long, value_name = "FILE", help_heading = "Task")]
    pub(crate) eval_data: Option<String>,
    /// Steps between evaluations [default: 10]
    #[arg(long, value_name = "N", help_heading = "Task", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) eval_every: Option<u32>,
}

#[derive(Args)]
pub(crate) struct PlacementFlag {
    /// Where each node runs [default: colocated]
    #[arg(long, value_name = "colocated|split|auto|FILE", help_heading = "Placement")]
    pub(crate) placement: Option<String>,
}

#[derive(Args)]
pub(crate) struct GraphJob {
    /// A built-in graph's name, a TOML file, or the run.toml of a run to repeat
    pub(crate) graph: String,
    #[command(flatten)]
    pub(crate) flags: JobFlags,
}

#[derive(Args)]
pub(crate) struct JobFlags {
    /// A Hugging Face name or folder, or a run as RUN, RUN@STEP or RUN@best
    #[arg(long, value_name = "ID|DIR", help_heading = "Task")]
    pub(crate) model: Option<String>,
    /// A data file or folder, or a hub data set as OWNER/NAME[/SUBSET][:SPLIT]; a final [FROM:TO] takes some rows
    #[arg(long, value_name = "FILE", help_heading = "Task")]
    pub(crate) data: Option<String>,
    /// math, code, exact, f1, regex:PATTERN, model:ID[#LABEL], judge:MODEL, python:FILE[:FUNCTION], a URL and more, or a sum of them
    #[arg(long, value_name = "R", help_heading = "Task")]
    pub(crate) reward: Option<String>,
    /// The precision of matrix multiplications (GEMMs); auto is bf16 where the device has it
    /// [default: auto]
    #[arg(long, value_parser = ["auto", "f32", "bf16"], help_heading = "Task")]
    pub(crate) precision: Option<String>,
    /// On GPUs, make the sampler's log-probabilities exactly the trainer's, as on CPUs; this is slower
    #[arg(long, help_heading = "Task")]
    pub(crate) batch_invariant: bool,
    /// Change one of the graph's parameters, or any key as NODE.KEY or NODE.TERM.KEY
    #[arg(long, value_name = "NAME=VALUE", help_heading = "Task")]
    pub(crate) set: Vec<String>,
    /// The random seed, for the data's order and for sampling [default: 0]
    #[arg(long, value_name = "N", help_heading = "Task")]
    pub(crate) seed: Option<u64>,
    /// N CPU devices that share the cores evenly, or GPUs [default: cpu:1]
    #[arg(long, value_name = "cpu:N|cuda:0-7", help_heading = "Placement")]
    pub(crate) devices: Option<String>,
    /// The memory to fit into, such as 8GB; on GPUs, each one's [default: what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Placement")]
    pub(crate) memory: Option<String>,
    /// Go on even if the job is predicted not to fit in memory
    #[arg(long, help_heading = "Placement")]
    pub(crate) skip_memory_check: bool,
    /// Fail if no device finishes anything for this long [default: 7200]
    #[arg(long, value_name = "SECONDS", help_heading = "Placement", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) deadline: Option<u32>,
}
