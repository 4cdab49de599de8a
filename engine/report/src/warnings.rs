//! Signs that a run is wasting its time, each with its likely fix.

use std::collections::VecDeque;
use std::fmt::{self, Display};

use serde::Serialize;

use crate::curves::{Curves, mean};

/// A sign is read off the mean of this many steps, or of all while there are fewer.
const WINDOW: usize = 5;
const FLAT_SHARE: f64 = 0.95;
const CUT_OFF_SHARE: f64 = 0.5;
/// Of the first steps' entropy.
const ENTROPY_SHARE: f64 = 0.2;
/// Nats a token: alarming if reached at this many times what came before, and alarming anyhow.
const KL_HIGH: f64 = 2.0;
const KL_GROWTH: f64 = 8.0;
const KL_HUGE: f64 = 10.0;
const IDLE_SHARE: f64 = 2.0 / 3.0;

/// Something that is going wrong in a run. It prints as its cause, with a hint on the next line.
#[derive(Clone, Debug, Serialize)]
pub struct Warning {
    /// The curve that shows it.
    metric: &'static str,
    cause: String,
    hint: &'static str,
    /// The first and the latest step at which it held.
    from: u64,
    until: u64,
}

impl Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: {}\nhint: {}", self.from, self.cause, self.hint)
    }
}

/// Looks at each step as it comes.
#[derive(Default)]
pub(crate) struct Watch {
    /// At most one of each kind, in the order first seen.
    pub(crate) warnings: Vec<Warning>,
    /// The task has no use for replies that end.
    pub(crate) expects_cut_off: bool,
    /// Each device's idle share in the latest steps.
    idle: VecDeque<Vec<f64>>,
}

type Sign = Option<(String, &'static str)>;

impl Watch {
    /// Takes in the last step of `curves`, in which the devices were `idle` for these shares.
    pub(crate) fn step(&mut self, curves: &Curves, idle: Vec<f64>) {
        self.idle.push_front(idle);
        self.idle.truncate(WINDOW);
        let signs = [
            ("flat_groups", flat_groups(curves)),
            ("cut_off", cut_off(curves).filter(|_| !self.expects_cut_off)),
            ("entropy", entropy(curves)),
            ("kl", kl(curves)),
            ("idle", self.idle_device()),
        ];
        let step = curves.last_step();
        for (metric, sign) in signs {
            let Some((cause, hint)) = sign else { continue };
            match self.warnings.iter_mut().find(|known| known.metric == metric) {
                Some(known) => known.until = step,
                None => {
                    self.warnings.push(Warning { metric, cause, hint, from: step, until: step })
                }
            }
        }
    }

    fn idle_device(&self) -> Sign {
        // A first step is unlike the rest, and a lone device waits for no other.
        let devices = self.idle.iter().map(Vec::len).min().filter(|devices| *devices > 1)?;
        let steps = Some(self.idle.len()).filter(|steps| *steps > 1)? as f64;
        let share = |device| (device, self.idle.iter().map(|at| at[device]).sum::<f64>() / steps);
        let (device, share) = (0..devices).map(share).max_by(|a, b| a.1.total_cmp(&b.1))?;
        let hint = "`--placement auto` shares the work out by its cost, and `rollgraph bench` \
                    compares placements";
        (share > IDLE_SHARE)
            .then(|| (format!("device {device} is idle for {} of the time", percent(share)), hint))
    }
}

fn recent(curve: &[f32]) -> Option<f64> {
    mean(&curve[curve.len().saturating_sub(WINDOW)..])
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn flat_groups(curves: &Curves) -> Sign {
    let share = recent(curves.get("flat_groups")).filter(|share| *share >= FLAT_SHARE)?;
    let hint = match recent(curves.get("reward")) {
        Some(reward) if reward.abs() < 0.05 => {
            "hardly a reply earns anything: try the reward on good replies with `rollgraph score`, \
             then raise `max_new_tokens` or `samples_per_prompt`, or use easier data"
        }
        _ => {
            "raise `samples_per_prompt` or `temperature`, use harder data, or make the reward finer"
        }
    };
    let cause = "of groups have equal rewards, so the model learns nothing from them";
    Some((format!("{} {cause}", percent(share)), hint))
}

fn cut_off(curves: &Curves) -> Sign {
    let share = recent(curves.get("cut_off")).filter(|share| *share > CUT_OFF_SHARE)?;
    let (cause, hint) = match curves.get("turns") {
        [] => (
            "replies are cut off at the length limit",
            "raise `max_new_tokens`, or ask for shorter replies: one that is cut off seldom holds \
             its answer",
        ),
        _ => (
            "episodes are cut off at a limit",
            "raise `max_turns` or `max_turn_tokens`, unless the model has yet to learn to finish",
        ),
    };
    Some((format!("{} of {cause}", percent(share)), hint))
}

fn entropy(curves: &Curves) -> Sign {
    // Where nothing is rewarded, nothing has to be explored.
    recent(curves.get("reward"))?;
    let curve = curves.get("entropy");
    let (first, now) = (mean(&curve[..curve.len().min(WINDOW / 2)])?, recent(curve)?);
    let hint = "lower `lr` or raise `kl_coef`, or add an `entropy` term to the loss; read the \
                samples, since a flaw in the reward often looks like this";
    (now < ENTROPY_SHARE * first).then(|| {
        (
            format!(
                "entropy has collapsed from {first:.2} to {now:.2} nats, so replies hardly vary"
            ),
            hint,
        )
    })
}

fn kl(curves: &Curves) -> Sign {
    let curve = curves.get("kl");
    let now = recent(curve)?;
    let before = &curve[..curve.len().saturating_sub(WINDOW)];
    let before = mean(&before[before.len().saturating_sub(2 * WINDOW)..]).unwrap_or(0.0);
    let hint = "start again with a lower `lr` or a higher `kl_coef`";
    (now > KL_HUGE || now > KL_HIGH.max(KL_GROWTH * before))
        .then(|| (format!("the KL to the reference has exploded to {now:.1} nats a token"), hint))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::curves::Row;

    /// The first and the last step of the warning about `metric`, if it takes these `values`.
    fn warned(metric: &str, values: &[f64]) -> Option<(u64, u64)> {
        let (mut watch, mut curves) = (Watch::default(), Curves::default());
        for (step, value) in (1..).zip(values) {
            curves.push(&Row {
                step,
                numbers: vec![("reward".into(), 0.5), (metric.into(), *value)],
            });
            watch.step(&curves, vec![0.0, if metric == "idle" { *value } else { 0.0 }]);
        }
        assert!(watch.warnings.iter().all(|warning| warning.metric == metric));
        watch.warnings.first().map(|warning| (warning.from, warning.until))
    }

    #[test]
    fn each_sign_is_told_from_a_healthy_run() {
        assert_eq!(warned("flat_groups", &[1.0, 1.0, 0.5, 1.0]), Some((1, 2)));
        assert_eq!(warned("flat_groups", &[0.5, 1.0, 1.0, 0.75]), None);
        assert_eq!(warned("cut_off", &[0.1, 0.6, 0.9, 1.0]), Some((3, 4)));
        assert_eq!(warned("cut_off", &[0.1, 0.6, 0.4, 0.3]), None);
        assert_eq!(warned("entropy", &[3.0, 3.0, 1.0, 0.3, 0.2, 0.1, 0.1]), Some((7, 7)));
        assert_eq!(warned("entropy", &[0.3, 0.3, 0.2, 0.2, 0.1, 0.1, 0.1]), None);
        assert_eq!(warned("kl", &[0.0, 0.1, 0.1, 0.1, 0.1, 0.1, 15.0]), Some((7, 7)));
        let drift: Vec<f64> = (0..100).map(|step| f64::from(step) * 0.04).collect();
        assert_eq!(warned("kl", &drift), None);
        assert_eq!(warned("idle", &[0.9, 0.9, 0.9]), Some((2, 3)));
        assert_eq!(warned("idle", &[0.9, 0.3, 0.4]), None);
    }
}
