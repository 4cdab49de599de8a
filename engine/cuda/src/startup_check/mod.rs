//! Compares each fast kernel with its plain one when a run starts, at the model's shapes.

mod attention;
mod cases;
mod experts;

use rollgraph_device::{DType, Device, KernelShape};
use rollgraph_error::{Error, Result, warn};

use self::cases::Outputs;
use crate::switches::{FastKernel, Switches};

/// The environment variable that names the fast kernels not to use.
const VARIABLE: &str = "ROLLGRAPH_PLAIN_KERNELS";

/// Runs some kernels at a shape. It has no outputs if the shape is not one of theirs.
type Case = fn(&dyn Device, &KernelShape) -> Outputs;

/// Each fast kernel, with its name in warnings and its case. A case may rely on the rows above it.
const CASES: &[(FastKernel, &str, Case)] = &[
    (FastKernel::Rows, "rows", cases::rows),
    (FastKernel::Attention, "attention", attention::training),
    (FastKernel::DecodeAttention, "decode attention", attention::decode),
    (FastKernel::GroupedGemm, "grouped GEMM", experts::grouped_gemms),
    (FastKernel::Norm, "norm", cases::norm),
    (FastKernel::Activation, "activation", cases::activation),
    (FastKernel::Packing, "rotary", cases::packing),
    (FastKernel::Logits, "logits", cases::logits),
    (FastKernel::InvariantGemm, "gemm", cases::invariant_gemm),
];

/// The largest difference that rounding explains, as a share of the largest value of an output. In
/// bf16 it is four units in that value's last place.
fn tolerance(storage: DType) -> f32 {
    if storage == DType::F32 { 1e-3 } else { 1.0 / 32.0 }
}

/// Turns off the fast kernels that the environment names. That is the way past one that crashes the
/// GPU, which no check survives.
pub(crate) fn turn_off_named(switches: &Switches) -> Result<()> {
    let named = std::env::var_os(VARIABLE).unwrap_or_default();
    for name in named.to_string_lossy().split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let kernels = Vec::from_iter(CASES.iter().filter(|case| [case.1, "all"].contains(&name)));
        if kernels.is_empty() {
            let known = Vec::from_iter(CASES.iter().map(|case| case.1)).join(", ");
            return Err(Error::input(format!(
                "{VARIABLE} names `{name}`, which is not a group of fast kernels"
            ))
            .hint(format!("write `all`, or some of these with commas between: {known}")));
        }
        kernels.iter().for_each(|case| switches.set_fast(case.0, false));
    }
    Ok(())
}

/// Turns off each fast kernel of `device` that fails at one of `shapes`, with a warning.
pub(crate) fn run(device: &dyn Device, switches: &Switches, shapes: &[KernelShape]) -> Result<()> {
    if device.is_meta() {
        return Ok(());
    }
    let shapes = switches.not_yet_checked(shapes);
    let tolerance = tolerance(device.storage_dtype());
    for (kernel, name, case) in CASES.iter().copied() {
        for shape in shapes.iter().take_while(|_| switches.is_fast(kernel)) {
            switches.set_fast(kernel, false);
            let expected = case(device, shape)?;
            switches.set_fast(kernel, true);
            let (found, failure) = switches.on_trial(|| case(device, shape));
            let found = found
                .map_err(|error| error.context(format!("checking the fast `{name}` kernels")))?;
            let error = relative_error(&found, &expected);
            let fault = match failure {
                Some(failure) => format!("do not launch ({failure})"),
                None if error <= tolerance => continue,
                None => format!("differ from the plain ones by {error:.1e} of the largest value"),
            };
            switches.set_fast(kernel, false);
            warn!(
                "the GPU's fast `{name}` kernels {fault} at {shape:?}; the plain ones take their place, which is slower"
            );
        }
    }
    Ok(())
}

/// The largest difference in any output, as a share of that output's largest value.
fn relative_error(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    let of_output = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
        let differences = found.iter().zip(expected).map(|(found, due)| (found - due).abs());
        if found.len() != expected.len() || differences.clone().any(f32::is_nan) {
            return f32::INFINITY;
        }
        let largest = expected.iter().fold(f32::MIN_POSITIVE, |most, due| most.max(due.abs()));
        differences.fold(0.0, f32::max) / largest
    };
    found.iter().zip(expected).map(of_output).fold(0.0, f32::max)
}
