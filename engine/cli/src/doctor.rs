//! The `doctor` command.

use rollgraph_doctor::Doctor;
use rollgraph_error::{Error, Result};
use rollgraph_kernels::Simd;
use rollgraph_runtime::{Precision, Settings};

use crate::print;

pub(crate) fn doctor(devices: Option<&str>) -> Result<()> {
    let mut settings = Settings::default();
    devices.into_iter().try_for_each(|devices| settings.set_devices(devices))?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    print(&format!("{:13} {}\n", "rollgraph", env!("CARGO_PKG_VERSION")))?;
    print(&format!("{:13} {cores} cores, {}\n", "CPU", Simd::best().name()))?;
    for (name, found) in rollgraph_cuda::libraries() {
        let text =
            found.unwrap_or_else(|error| error.to_string().replace('\n', &format!("\n{:14}", "")));
        print(&format!("{name:13} {text}\n"))?;
    }

    let (mut total, mut failed) = (0, 0);
    for precision in [Precision::F32, Precision::Bf16] {
        settings.precision = precision;
        let devices = (0..settings.devices).map(|index| settings.open_device(index));
        let devices = devices.collect::<Result<Vec<_>>>()?;
        for (index, device) in devices.iter().enumerate().filter(|_| precision == Precision::F32) {
            print(&format!("{:13} {}\n", format!("device {index}"), device.describe()))?;
        }
        let doctor = Doctor::new(devices, precision);
        print(&format!("\n{precision:42} {:>7}  {:>7}\n", "error", "limit"))?;
        for part in [Doctor::kernels, Doctor::collectives, Doctor::training] {
            for check in part(&doctor)? {
                let verdict = if check.passed() { "ok" } else { "FAILED" };
                (total, failed) = (total + 1, failed + usize::from(!check.passed()));
                print(&format!(
                    "  {:40} {:7.0e}  {:7.0e}  {verdict}\n",
                    check.name, check.error, check.limit
                ))?;
            }
        }
        for rate in doctor.rates()? {
            print(&format!("  {:40} {:7.1} G{}/s\n", rate.name, rate.giga, rate.unit))?;
        }
    }
    if failed == 0 {
        return print(&format!("\nall {total} checks passed\n"));
    }
    let instead = if settings.gpus.is_some() { "other GPUs" } else { "`ROLLGRAPH_SIMD=portable`" };
    Err(Error::run(format!("{failed} of {total} checks failed"))
        .hint(format!("do not train on these devices: try {instead}, and report this output")))
}
