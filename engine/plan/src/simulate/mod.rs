//! Predicts a placement's step by driving the real scheduler with modelled costs.

mod resident;
mod step;

use std::collections::HashMap;
use std::rc::Rc;

use rollgraph_error::Result;
use rollgraph_shape::{Layout, RECORDED_SHARE};

use crate::cost::{Cost, node_cost};
use crate::reshard_cost::reshard_cost;
use crate::workload::Activity;
use crate::{Hardware, Pacing, Placement, Plan, Site, Task, Work, Workload, fit, room_bytes};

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
}

/// The devices of each stage.
fn stages(site: &Site) -> impl Iterator<Item = &[usize]> {
    site.devices.chunks(site.layout.dp * site.layout.tp)
}
