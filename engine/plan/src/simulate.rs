//! Predicts a placement's step by driving the real scheduler with modelled costs.

use std::collections::HashMap;
use std::rc::Rc;

use rollgraph_error::Result;
use rollgraph_shape::{Architecture, Layout, Part, RECORDED_SHARE, Tensor, Unit};

use crate::cost::{Cost, node_cost};
use crate::reshard_cost::reshard_cost;
use crate::workload::Activity;
use crate::{
    Hardware, ModelCopy, Order, Pacing, Placement, Plan, Scheduler, Site, Task, Work, Workload,
    fit, room_bytes,
};

/// Steps of equal cost gain nothing from running further ahead than this.
const AHEAD_MAX: u64 = 2;

/// Predicts placements of one graph on some hardware, and searches among them.
pub struct Planner {
    /// Placed anew for each prediction.
    pub(crate) plan: Plan,
    pub(crate) hardware: Hardware,
    pub(crate) workload: Workload,
    node_costs: HashMap<(usize, SiteKey, [bool; 3]), Rc<[Cost]>>,
    reshard_costs: HashMap<(usize, SiteKey, SiteKey), ReshardCost>,
}

/// With the bytes that each device of the copy holds for it.
type ReshardCost = Rc<(Cost, Vec<f64>)>;

/// A layout, and its devices as runs of consecutive ones.
type SiteKey = (Layout, Vec<(usize, usize)>);

/// What one step should take.
#[derive(Clone, Debug, Default)]
pub struct Prediction {
    /// The median of the steps' seconds.
    pub seconds: f64,
    /// Each device's most bytes of tensors.
    pub peak_bytes: Vec<usize>,
    /// The bytes needed of the memory that is tightest, one device's or the machine's, even if every
    /// sampled reply runs to its limit.
    pub needed_bytes: usize,
    /// How far that is above the memory there is; 0 if it fits.
    pub shortfall_bytes: usize,
    /// Each task's name, with its start and end in the median step.
    pub tasks: Vec<(String, f64, f64)>,
}

/// The costs of one task.
enum Priced {
    /// By step.
    Node(Rc<[Cost]>),
    Reshard(ReshardCost),
}

impl Priced {
    fn in_step(&self, step: usize) -> &Cost {
        match self {
            Self::Node(steps) => &steps[step],
            Self::Reshard(cost) => &cost.0,
        }
    }
}

impl Planner {
    /// A planner for the nodes and models of `plan`, wherever that has put them.
    pub fn new(plan: &Plan, hardware: Hardware, workload: Workload) -> Self {
        // When a step's prompts finish depends on replies that are yet to be drawn.
        let pacing = Pacing { stream: false, ..plan.pacing };
        let plan = Plan { devices: hardware.devices, pacing, ..plan.clone() };
        Self { plan, hardware, workload, node_costs: HashMap::new(), reshard_costs: HashMap::new() }
    }

    /// The hardware that it plans for.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The work that it plans for.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// What a step would take under `placement`.
    pub fn predict(&mut self, placement: &Placement) -> Result<Prediction> {
        self.plan.place(placement)?;
        for (node, load) in self.plan.nodes.iter().zip(&self.workload.nodes) {
            if let Activity::Decoder(architecture) = &load.activity {
                fit(&node.checked.name, architecture, node.site.layout)?;
            }
        }
        let mut costs =
            Vec::from_iter((0..self.plan.tasks.len()).map(|task| self.price(task, false)));
        let (resident, outside) = self.resident_bytes(&costs);
        // The sampler's activations take only the room that is left, so they are never needed.
        let mut needs = resident.clone();
        for step in 0..=self.workload.steps {
            self.step(&costs, step, resident.clone(), &mut needs);
        }
        let needed_bytes = match self.hardware.shared {
            Some(_) => needs.iter().sum::<f64>() + outside,
            None => needs.iter().copied().fold(0.0, f64::max),
        } as usize;

        self.reuse_activations(&mut costs, &resident);
        let mut peaks = resident.clone();
        let mut steps: Vec<_> = (0..self.workload.steps)
            .map(|step| self.step(&costs, step, resident.clone(), &mut peaks))
            .collect();
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (seconds, median) = &steps[steps.len() / 2];

        let peak_bytes: Vec<usize> = peaks.iter().map(|bytes| *bytes as usize).collect();
        let named = self
            .plan
            .tasks
            .iter()
            .zip(median)
            .map(|(task, (start, end))| (self.plan.name(task.work), *start, *end));
        Ok(Prediction {
            seconds: *seconds,
            shortfall_bytes: needed_bytes.saturating_sub(self.hardware.memory_bytes),
            tasks: named.collect(),
            peak_bytes,
            needed_bytes,
        })
    }

    /// Lowers the cost of each update that has room for activations of its sampler.
    fn reuse_activations(&mut self, costs: &mut [Priced], resident: &[f64]) {
        for task in 0..costs.len() {
            let Work::Node(node) = self.plan.tasks[task].work else { continue };
            if !self.plan.reuses(node) {
                continue;
            }
            let (memory, devices) =
                (self.hardware.memory_bytes, &self.plan.nodes[node].site.devices);
            let room = match self.hardware.shared {
                Some(_) => {
                    room_bytes(memory, resident.iter().sum::<f64>() as usize) / resident.len()
                }
                None => devices
                    .iter()
                    .map(|at| room_bytes(memory, resident[*at] as usize))
                    .min()
                    .unwrap_or(0),
            };
            let reused = self.price(task, true);
            let cost = |step: usize| {
                let samplers = self.plan.tasks.iter().zip(&*costs).filter(
                    |(task, _)| matches!(task.work, Work::Node(node) if self.plan.records(node)),
                );
                let cache = samplers.flat_map(|(_, cost)| &cost.in_step(step).working_bytes);
                let room = (room as f64 - cache.copied().fold(0.0, f64::max)) * RECORDED_SHARE;
                let all = reused.in_step(step).recorded_bytes.iter().copied().fold(1.0, f64::max);
                costs[task]
                    .in_step(step)
                    .reusing(reused.in_step(step), (room / all).clamp(0.0, 1.0))
            };
            costs[task] = Priced::Node((0..self.workload.steps).map(cost).collect());
        }
    }

    fn price(&mut self, task: usize, reuses: bool) -> Priced {
        let Self { plan, hardware, workload, .. } = self;
        // Moving a site by whole nodes, or within one, changes no cost.
        let key = |site: &Site, origin: usize| {
            let runs = site.devices.chunk_by(|a, b| a + 1 == *b);
            (site.layout, runs.map(|run| (run[0].wrapping_sub(origin), run.len())).collect())
        };
        match plan.tasks[task].work {
            Work::Node(index) => {
                let (node, per_node) = (&plan.nodes[index], hardware.devices_per_node);
                let architecture = node.copy.map(|copy| &*plan.copies[copy].architecture);
                let (first, last) =
                    (node.site.devices[0], node.site.devices[node.site.devices.len() - 1]);
                let origin = if first / per_node == last / per_node {
                    first
                } else {
                    first / per_node * per_node
                };
                let costs = self.node_costs.entry((
                    index,
                    key(&node.site, origin),
                    [node.recompute, node.offload, reuses],
                ));
                let load = &workload.nodes[index];
                let cost = |step| node_cost(hardware, (node, architecture), (load, step), reuses);
                Priced::Node(Rc::clone(
                    costs.or_insert_with(|| (0..=workload.steps).map(cost).collect()),
                ))
            }
            Work::Reshard(index) => {
                let copy = &plan.copies[index];
                let from = &plan.copies[copy.source.unwrap_or(index)].site;
                let costs =
                    self.reshard_costs.entry((copy.users[0], key(from, 0), key(&copy.site, 0)));
                Priced::Reshard(Rc::clone(costs.or_insert_with(|| {
                    reshard_cost(hardware, &copy.architecture, from, &copy.site).into()
                })))
            }
        }
    }

    /// What each device holds between tasks, and what encoders hold outside a CPU device's count.
    fn resident_bytes(&self, costs: &[Priced]) -> (Vec<f64>, f64) {
        let (mut bytes, mut outside) = (vec![0.0; self.plan.devices], 0.0);
        for (task, cost) in self.plan.tasks.iter().zip(costs) {
            let index = match task.work {
                Work::Node(index) => index,
                Work::Reshard(copy) => {
                    self.change(
                        (task, cost.in_step(0), cost),
                        f64::from(self.lasts(task)),
                        &mut bytes,
                    );
                    let frozen =
                        stages(&self.plan.copies[copy].site).zip(&cost.in_step(0).resident_bytes);
                    for (devices, (frozen, _)) in frozen {
                        let own =
                            devices.iter().filter(|device| self.lender(copy, **device).is_none());
                        own.for_each(|device| bytes[*device] += frozen);
                    }
                    continue;
                }
            };
            let (node, resident) = (&self.plan.nodes[index], &cost.in_step(0).resident_bytes);
            // A frozen second model has the tensors of the first.
            let seconds = node.second_copy.iter().map(|copy| &self.plan.copies[*copy]);
            for _ in seconds.filter(|copy| copy.source.is_none() && copy.users[0] == index) {
                for (devices, (all, _)) in stages(&node.site).zip(resident) {
                    devices.iter().for_each(|device| bytes[*device] += all);
                }
            }
            let owns = node
                .copy
                .map(|copy| &self.plan.copies[copy])
                .is_none_or(|copy| copy.source.is_none() && copy.users[0] == index);
            if matches!(self.workload.nodes[index].activity, Activity::Encoder { .. })
                && self.hardware.shared.is_some()
            {
                outside +=
                    resident.iter().map(|stage| stage.0).sum::<f64>() * node.site.layout.dp as f64;
            } else if owns {
                for (devices, (all, idle)) in stages(&node.site).zip(resident) {
                    let weights = if node.checked.optimizes { all - idle } else { *all };
                    for device in devices {
                        let lender = node.copy.and_then(|copy| self.lender(copy, *device));
                        let lent = weights * lender.map_or(0.0, frozen_share);
                        bytes[*device] += all - lent - if node.offload { *idle } else { 0.0 };
                    }
                }
            }
        }
        (bytes, outside)
    }

    /// The model in whose memory on `device` the frozen tensors of `copy` lie, judged by one of them.
    fn lender(&self, copy: usize, device: usize) -> Option<&Architecture> {
        let ModelCopy { architecture, site, .. } = &self.plan.copies[copy];
        self.plan.lenders(copy).next()?;
        let layer = architecture.layers_of(site.layout, site.rank_of(device)?).start;
        let mut tensors = architecture.used_by(Unit::Layer(layer));
        let (tensor, ..) = tensors.find(|(_, part, _)| *part == Part::Up)?;
        Some(&self.plan.copies[self.plan.lender(copy, tensor, device)?].architecture)
    }

    /// Whether `task` fills a copy that stays between steps.
    fn lasts(&self, task: &Task) -> bool {
        matches!(task.work, Work::Reshard(copy) if self.plan.lasts(copy))
    }

    /// Adds to `bytes` what `task` takes while it is under way, `times` over.
    fn change(&self, (task, cost, priced): (&Task, &Cost, &Priced), times: f64, bytes: &mut [f64]) {
        match (task.work, priced) {
            (Work::Reshard(copy), Priced::Reshard(cost)) => {
                let owned = self.plan.copies[copy].site.devices.iter().zip(&cost.1);
                owned.for_each(|(device, owned)| bytes[*device] += times * owned);
            }
            (Work::Node(node), _) => {
                let node = &self.plan.nodes[node];
                for ((devices, working), (_, idle)) in
                    stages(&node.site).zip(&cost.working_bytes).zip(&cost.resident_bytes)
                {
                    let own = working + if node.offload { *idle } else { 0.0 };
                    devices.iter().for_each(|device| bytes[*device] += times * own);
                }
            }
            _ => {}
        }
    }

    /// Runs one step from `bytes` on each device, raising `peaks`; or, where later steps run ahead,
    /// the same step until it settles into a rhythm. Returns the seconds from one step's end to the
    /// next, and each task's start and end.
    fn step(
        &self,
        costs: &[Priced],
        step: usize,
        mut bytes: Vec<f64>,
        peaks: &mut [f64],
    ) -> (f64, Vec<(f64, f64)>) {
        let (plan, ahead) = (&self.plan, self.plan.pacing.max_staleness.min(AHEAD_MAX));
        // They are there from early in the step to its end.
        for (task, cost) in plan.tasks.iter().zip(costs) {
            let Work::Node(node) = task.work else { continue };
            let recorded = &cost.in_step(step).recorded_bytes;
            for (devices, recorded) in stages(&plan.nodes[node].site).zip(recorded) {
                devices.iter().for_each(|device| bytes[*device] += recorded);
            }
        }
        let mut scheduler = Scheduler::new(1, plan.devices, ahead);
        let users = || plan.copies.iter().map(|copy| copy.users.len()).collect::<Vec<_>>();
        let (mut uses_left, mut ends) = (users(), vec![0.0]);
        let (mut spans, mut now) = (vec![(0.0, 0.0); plan.tasks.len()], 0.0);
        // The window fills, and then the steps that are timed go through it.
        let timed = ahead as usize + 1;
        let last = if ahead > 0 { 2 * timed } else { 1 };
        // Each task under way, with its step and the seconds that it still needs at full speed.
        let mut running: Vec<(usize, u64, f64)> = Vec::new();
        let change = |task: usize, sign: f64, bytes: &mut [f64]| {
            let (task, cost) = (&plan.tasks[task], &costs[task]);
            self.change(
                (task, cost.in_step(step), cost),
                sign * f64::from(!self.lasts(task)),
                bytes,
            );
        };
        while ends.len() <= last {
            while scheduler.room_for().is_some() {
                scheduler.admit(&plan.tasks[..]);
            }
            while let Some(Order { task, step: own, devices, .. }) = scheduler.start_next(&|_, _| 0)
            {
                if own == last as u64 {
                    spans[task].0 = now;
                }
                running.push((task, own, costs[task].in_step(step).seconds));
                change(task, 1.0, &mut bytes);
                devices
                    .iter()
                    .for_each(|device| peaks[*device] = peaks[*device].max(bytes[*device]));
            }
            let first = (0..running.len()).min_by(|a, b| running[*a].2.total_cmp(&running[*b].2));
            let Some(first) = first.filter(|_| !scheduler.is_done()) else {
                scheduler.retire();
                ends.push(now);
                uses_left = users();
                continue;
            };
            let slowdown =
                self.slowdown(running.iter().map(|(task, ..)| costs[*task].in_step(step)));
            let (task, own, left) = running.swap_remove(first);
            running.iter_mut().for_each(|(.., seconds)| *seconds -= left);
            now += left * slowdown;
            if own == last as u64 {
                spans[task].1 = now;
            }
            plan.tasks[task].devices.iter().for_each(|device| drop(scheduler.finish(*device)));
            let Work::Node(node) = plan.tasks[task].work else { continue };
            change(task, -1.0, &mut bytes);
            for copy in plan.nodes[node].copies() {
                uses_left[copy] = uses_left[copy].saturating_sub(1);
                if let (0, Some(filled)) = (uses_left[copy], plan.task_of(Work::Reshard(copy))) {
                    change(filled, -1.0, &mut bytes);
                }
            }
        }
        let origin = spans.iter().map(|span| span.0).fold(f64::MAX, f64::min);
        let spans = spans.iter().map(|(start, end)| (start - origin, end - origin)).collect();
        ((ends[last] - ends[last - timed]) / timed as f64, spans)
    }

    /// How much longer tasks take for sharing the machine's cores and its memory bandwidth.
    fn slowdown<'a>(&self, running: impl Iterator<Item = &'a Cost>) -> f64 {
        let Some(shared) = self.hardware.shared else { return 1.0 };
        let (mut devices, mut bandwidth) = (0.0, 0.0);
        for cost in running.filter(|cost| cost.seconds > 0.0) {
            devices += cost.busy_seconds / cost.seconds;
            bandwidth += cost.traffic / cost.seconds;
        }
        (devices / shared.full_speed_devices).max(bandwidth / shared.memory_bandwidth).max(1.0)
    }
}

fn frozen_share(architecture: &Architecture) -> f64 {
    let own = || architecture.tensors().iter().filter(|tensor| !tensor.is_adapter());
    let len = |tensor: &Tensor| (tensor.rows * tensor.cols) as f64;
    own().filter(|tensor| tensor.frozen).map(len).sum::<f64>() / own().map(len).sum::<f64>()
}

/// The devices of each stage.
fn stages(site: &Site) -> impl Iterator<Item = &[usize]> {
    site.devices.chunks(site.layout.dp * site.layout.tp)
}
