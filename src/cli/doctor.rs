//! The `doctor` command.

use clap::{Args, ValueEnum};
use rollgraph_cpu::Simd;
use rollgraph_doctor::{Check, Doctor, Rate, Scale, Timing};
use rollgraph_error::{Error, Result};
use rollgraph_runtime::{Launch, Precision, Settings};
use serde_json::{Map, Value, json};

use crate::cli::{print, ranks};

/// The version of the objects that `--json` prints.
const JSON_VERSION: u32 = 1;

#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// The devices to check [default: cpu:1]
    #[arg(long, value_name = "cpu:N|cuda:0-7")]
    devices: Option<String>,
    /// The parts to run, with commas between
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "libraries,kernels,collectives,training,rates"
    )]
    parts: Vec<DoctorPart>,
    /// Only this precision of matrix multiplications (GEMMs) [default: both]
    #[arg(long, value_parser = ["f32", "bf16"])]
    precision: Option<String>,
    /// The most memory to take of each GPU, such as 12GB [default: what is free]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// In kernel-times, only this kernel; repeat it for more
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// In rates, real-shapes and kernel-times, tiny shapes in place of the real ones
    #[arg(long)]
    rehearse: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum DoctorPart {
    /// List the processor and the CUDA libraries
    Libraries,
    /// Check every kernel at small, odd shapes
    Kernels,
    /// Check every collective
    Collectives,
    /// Check a small model's update and generation
    Training,
    /// Time a GEMM, attention, AdamW and an all-reduce
    Rates,
    /// Check the kernels at a 7B model's shapes, in 10 GB of each device's memory
    RealShapes,
    /// Time each kernel at the shapes of a 1.5B and a 7B model
    KernelTimes,
}

pub(crate) fn doctor(arguments: &DoctorArgs) -> Result<()> {
    let mut settings = Settings::default();
    arguments.devices.iter().try_for_each(|devices| settings.set_devices(devices))?;
    if let Some(memory) = &arguments.memory {
        if settings.gpus.is_none() {
            return Err(Error::input(
                "`--memory` limits what is taken of GPUs, and none is checked",
            )
            .hint("add `--devices cuda:0`"));
        }
        settings.set_memory(memory).map_err(|error| error.context("`--memory`"))?;
    }
    let wants = |part| arguments.parts.contains(&part);
    if !arguments.kernel.is_empty() && !wants(DoctorPart::KernelTimes) {
        return Err(Error::input("`--kernel` chooses among the kernels that are timed")
            .hint("add `--parts kernel-times`"));
    }
    if arguments.rehearse
        && ![DoctorPart::Rates, DoctorPart::RealShapes, DoctorPart::KernelTimes]
            .into_iter()
            .any(wants)
    {
        return Err(Error::input("`--rehearse` shrinks parts that were not chosen")
            .hint("add `--parts real-shapes,kernel-times`"));
    }
    let mut output = Printer { json: arguments.json, total: 0, failed: 0 };
    if settings.gpus.is_some() {
        settings.launch = Launch::from_env()?;
    }
    // The list of libraries is what explains a GPU that cannot be used, so it comes first.
    let started = ranks::start(&mut settings);
    if wants(DoctorPart::Libraries) && !settings.is_follower() {
        list_libraries(&output)?;
    }
    started?;

    let is_chosen = |precision: &Precision| {
        arguments.precision.as_ref().is_none_or(|chosen| *chosen == precision.to_string())
    };
    let precisions = [Precision::F32, Precision::Bf16].into_iter().filter(is_chosen);
    for (round, precision) in precisions.enumerate() {
        settings.precision = precision;
        let open = |index| settings.open_device(index);
        let doctor = Doctor::spanning(settings.launch.as_ref(), settings.devices, precision, open)?;
        if round == 0 {
            for (index, (found, free_bytes)) in doctor.devices()?.iter().enumerate() {
                output.device(index, found, *free_bytes)?;
            }
        }
        examine(&doctor, precision, arguments, &mut output)?;
    }
    let Printer { total, failed, .. } = output;
    if failed == 0 {
        let is_told = total > 0 && !arguments.json;
        return if is_told { print(&format!("\nall {total} checks passed\n")) } else { Ok(()) };
    }
    let instead = if settings.gpus.is_some() { "other GPUs" } else { "`ROLLGRAPH_SIMD=portable`" };
    Err(Error::run(format!("{failed} of {total} checks failed"))
        .hint(format!("do not train on these devices: try {instead}, and report this output")))
}

fn list_libraries(output: &Printer) -> Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    output.library("rollgraph", env!("CARGO_PKG_VERSION"))?;
    output.library("CPU", &format!("{cores} cores, {}", Simd::best().name()))?;
    for (name, found) in rollgraph_cuda::libraries() {
        output.library(name, &found.unwrap_or_else(|error| error.to_string()))?;
    }
    Ok(())
}

/// The chosen checks and timings, in one precision.
fn examine(
    doctor: &Doctor,
    precision: Precision,
    arguments: &DoctorArgs,
    output: &mut Printer,
) -> Result<()> {
    let scale = if arguments.rehearse { Scale::Tiny } else { Scale::Real };
    if !output.json && arguments.parts.iter().any(|part| *part != DoctorPart::Libraries) {
        print(&format!("\n{precision:42} {:>7}  {:>7}\n", "error", "limit"))?;
    }
    for part in DoctorPart::value_variants().iter().filter(|part| arguments.parts.contains(part)) {
        match part {
            DoctorPart::Libraries => {}
            DoctorPart::Kernels => output.checks(precision, &doctor.kernels()?)?,
            DoctorPart::Collectives => output.checks(precision, &doctor.collectives()?)?,
            DoctorPart::Training => output.checks(precision, &doctor.training()?)?,
            DoctorPart::Rates => output.rates(precision, &doctor.rates(scale)?)?,
            DoctorPart::RealShapes => output.checks(precision, &doctor.real_shapes(scale)?)?,
            DoctorPart::KernelTimes => doctor
                .kernel_times(scale, &arguments.kernel, |own| output.timing(precision, &own))?,
        }
    }
    Ok(())
}

/// Prints each result as text or as JSON, and counts the checks.
struct Printer {
    json: bool,
    total: usize,
    failed: usize,
}

impl Printer {
    fn line(&self, text: &str, mut object: Value) -> Result<()> {
        object["version"] = JSON_VERSION.into();
        print(&if self.json { format!("{object}\n") } else { format!("{text}\n") })
    }

    fn library(&self, name: &str, found: &str) -> Result<()> {
        let text = format!("{name:13} {}", found.replace('\n', &format!("\n{:14}", "")));
        self.line(&text, json!({ "kind": "library", "name": name, "found": found }))
    }

    fn device(&self, index: usize, found: &str, free_bytes: Option<usize>) -> Result<()> {
        let name = format!("device {index}");
        let object = json!({
            "kind": "device", "name": name, "found": found, "free_bytes": free_bytes,
        });
        self.line(&format!("{name:13} {found}"), object)
    }

    fn checks(&mut self, precision: Precision, checks: &[Check]) -> Result<()> {
        for check @ Check { name, error, limit } in checks {
            self.total += 1;
            self.failed += usize::from(!check.passed());
            let verdict = if check.passed() { "ok" } else { "FAILED" };
            let object = json!({
                "kind": "check", "name": name, "precision": precision.to_string(),
                "error": error, "limit": limit, "passed": check.passed(),
            });
            self.line(&format!("  {name:40} {error:7.0e}  {limit:7.0e}  {verdict}"), object)?;
        }
        Ok(())
    }

    fn rates(&self, precision: Precision, rates: &[Rate]) -> Result<()> {
        for Rate { name, giga, unit } in rates {
            let object = json!({
                "kind": "rate", "name": name, "precision": precision.to_string(),
                "giga": giga, "unit": unit,
            });
            self.line(&format!("  {name:40} {giga:7.1} G{unit}/s"), object)?;
        }
        Ok(())
    }

    fn timing(&self, precision: Precision, timing: &Timing) -> Result<()> {
        let Timing { name, operation, sizes, seconds, amount, unit } = timing;
        let sizes = sizes.iter().map(|(name, size)| (name.to_string(), Value::from(*size)));
        let giga = *amount as f64 / seconds / 1e9;
        let milliseconds = seconds * 1e3;
        let object = json!({
            "kind": "timing", "name": name, "precision": precision.to_string(),
            "operation": operation, "sizes": Map::from_iter(sizes),
            "seconds": seconds, "giga": giga, "unit": unit,
        });
        self.line(&format!("  {name:40} {giga:7.1} G{unit}/s, {milliseconds:.3} ms"), object)
    }
}
