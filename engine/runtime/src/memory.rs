//! How much memory a job has, and how much of it each trainer may fill with activations.

use std::fs;
use std::path::Path;

use rollgraph_device::Device;
use rollgraph_plan::{Plan, room_bytes};
use rollgraph_shape::RECORDED_SHARE;

use crate::{Job, Settings};

/// Assumed where the system does not say.
const UNKNOWN_BYTES: usize = 8 << 30;

/// The host's memory that this process may take: what `settings` say, or else its share of what is
/// free now, within its control group's limit.
pub(crate) fn host_bytes(settings: &Settings) -> usize {
    let free = number(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let free = left_in_groups(Path::new("/sys/fs/cgroup"), &groups).into_iter().chain(free).min();
    let processes = settings.launch.as_ref().map_or(1, |launch| launch.on_host);
    settings.memory.unwrap_or(free.unwrap_or(UNKNOWN_BYTES) / processes)
}

/// The number after `label`, on the first line of `file` that starts with it.
fn number(file: &Path, label: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// The least that is left in the control groups that `own` lists, or in any above them.
fn left_in_groups(root: &Path, own: &str) -> Option<usize> {
    let in_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, used) = match controllers {
            "" => (root.to_owned(), "memory.max", "anon "),
            "memory" => (root.join("memory"), "memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        let left = |group: &Path| {
            let used = number(&root.join(group).join("memory.stat"), used).unwrap_or(0);
            Some(number(&root.join(group).join(limit), "")?.saturating_sub(used))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(left).min()
    };
    own.lines().filter_map(in_hierarchy).min()
}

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
    // The head works on a chunk of logits, and ZeRO gathers a unit's gradient and then its weights.
    let (architecture, layout) = (&plan.copies[copy].architecture, plan.copies[copy].site.layout);
    let head = architecture.vocab * architecture.hidden / layout.tp;
    let working = device.logits_at_once() + head * usize::from(layout.zero.saturating_sub(1));
    (room.saturating_sub(working * size_of::<f32>()) as f64 * share(plan, copy)) as usize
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_control_group_counts_less_what_it_uses() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text).unwrap();
        };
        write("job/step/memory.max", "max\n");
        write("job/memory.max", "900\n");
        write("job/memory.stat", "anon_thp 7\nanon 100\nfile 500\n");
        write("memory/memory.limit_in_bytes", "700\n");
        assert_eq!(left_in_groups(root.path(), "0::/job/step\n"), Some(800));
        assert_eq!(left_in_groups(root.path(), "4:memory:/hidden\n1:cpu:/\n0::/job\n"), Some(700));
        assert_eq!(left_in_groups(root.path(), "0::/\n"), None);
    }
}
