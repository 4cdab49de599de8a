//! How much memory a job has, and how much of it each trainer may fill with activations.

use std::fs;

use rollgraph_device::Device;
use rollgraph_plan::{Plan, room_bytes};
use rollgraph_shape::RECORDED_SHARE;

use crate::{Job, Settings};

/// The host's memory that this process may take: what `settings` say, or else its share of what is
/// free now, within its control group's limit.
pub(crate) fn host_bytes(settings: &Settings) -> usize {
    let number = |file: &str, label: &str| {
        let text = fs::read_to_string(file).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix(label))?;
        line.split_whitespace().next()?.parse::<usize>().ok()
    };
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let free = number("/proc/meminfo", "MemAvailable:").map(|kib| kib * 1024);
    let free = limits.iter().filter_map(|file| number(file, "")).chain(free).min();
    let processes = settings.launch.as_ref().map_or(1, |launch| launch.on_host);
    settings.memory.unwrap_or(free.unwrap_or(UNKNOWN_BYTES) / processes)
}

/// Assumed where the system does not say.
const UNKNOWN_BYTES: usize = 8 << 30;

/// The bytes that device `number`, which has loaded its models, has for the activations of `copy`.
pub(crate) fn room(job: &Job, (number, device): (usize, &dyn Device), copy: usize) -> usize {
    let (plan, devices) = (&job.plan, job.settings.devices);
    let planned = |number: usize| {
        let memory = plan.memory(number);
        memory.weights + memory.gradients + memory.optimizer + memory.resharded
    };
    // Operators may have loaded models of their own.
    let unplanned = device.used_and_peak_bytes().0.saturating_sub(planned(number));
    let room = match device.own_bytes() {
        // A GPU holds its weights in bf16 too.
        Some(own) => room_bytes(
            job.settings.memory.unwrap_or(own),
            planned(number) + (plan.memory(number).weights + 3 * unplanned) / 2,
        ),
        None => {
            let held = (number / devices * devices..).take(devices).map(planned).sum();
            (room_bytes(job.host_bytes, held) / devices).saturating_sub(unplanned)
        }
    };
    (room as f64 * share(plan, copy)) as usize
}

/// What samplers record stays while other models train.
fn share(plan: &Plan, copy: usize) -> f64 {
    let is_recorded =
        |copy: &usize| plan.copies[*copy].users.iter().any(|user| plan.records(*user));
    match (0..plan.copies.len()).filter(is_recorded).count() {
        0 => 1.0,
        recorded if is_recorded(&copy) => (recorded as f64).recip(),
        _ => 1.0 - RECORDED_SHARE,
    }
}
