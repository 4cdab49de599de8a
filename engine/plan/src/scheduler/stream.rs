//! Tasks that run in parts: which prompts are where, and which replica pulls the next ones.

use std::collections::BTreeMap;

use super::{Action, Scheduler, TaskState, WorkItem};

/// A later step's work comes in this many parts a replica, so that it soon yields to the oldest's.
const PARTS_AHEAD: usize = 4;
/// The most time slices that a sampler with tools gets between two passes of other models.
pub(super) const SLICES_BETWEEN_PASSES: usize = 16;

/// How far each of a step's prompts has come in one task.
#[derive(Clone)]
pub(super) struct PromptStates(Vec<PromptState>);

#[derive(Clone, Copy, PartialEq)]
enum PromptState {
    Waiting,
    /// This replica of a sampler is generating the prompt's responses.
    Sampling(usize),
    /// The prompt's responses have ended on this replica, and are yet to be handed over.
    Sampled(usize),
    Running,
    Done,
}

/// One replica of a sampler that has prompts in progress.
#[derive(Default)]
pub(super) struct SamplerReplica {
    task: usize,
    replica: usize,
    prompts: usize,
    /// The replica had nothing to decode at its last report.
    waiting: bool,
    /// Whether it has ever had nothing to decode, as when its episodes wait for tools.
    has_waited: bool,
    /// The time slices that it may take ahead of all other work.
    slices_owed: usize,
}

impl PromptStates {
    pub(super) fn new(count: usize) -> Self {
        Self(vec![PromptState::Waiting; count])
    }

    pub(super) fn done(count: usize) -> Self {
        Self(vec![PromptState::Done; count])
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn all_done(&self) -> bool {
        self.0.iter().all(|state| *state == PromptState::Done)
    }

    fn at(&self, state: PromptState) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(move |prompt| self.0[*prompt] == state)
    }
}

impl Scheduler<'_> {
    /// What each replica of a task could do with the `prompts` that are ready for it.
    pub(super) fn parts(
        &self,
        index: usize,
        task: usize,
        prompts: &PromptStates,
        low_priority: bool,
    ) -> Vec<WorkItem> {
        let step = &self.steps[index];
        let Some(stream) = &step.tasks[task].schedule.stream else { return Vec::new() };
        let arrived = |prompt: &usize| {
            stream.from.iter().all(|from| match &step.states[*from] {
                TaskState::Streaming(theirs) => {
                    theirs.0.get(*prompt).is_none_or(|s| *s == PromptState::Done)
                }
                state => !matches!(state, TaskState::Waiting),
            })
        };
        let ready: Vec<usize> = prompts.at(PromptState::Waiting).filter(arrived).collect();
        let more_to_come = ready.len() < prompts.at(PromptState::Waiting).count();
        // Nothing can train until the first step is sampled, so later steps must not slow its
        // decoding.
        let crowds =
            stream.max_prompts_in_flight.is_some() && index > 0 && self.oldest == self.first;
        if low_priority != (stream.batches && more_to_come || crowds) {
            return Vec::new();
        }
        let mut sampled = BTreeMap::<usize, Vec<usize>>::new();
        for (prompt, state) in prompts.0.iter().enumerate() {
            if let PromptState::Sampled(replica) = state {
                sampled.entry(*replica).or_default().push(prompt);
            }
        }
        if ready.is_empty() && sampled.is_empty() {
            return Vec::new();
        }
        let replicas = stream.replicas.iter().enumerate();
        let able = replicas.filter(|(_, devices)| !self.is_excluded(task, devices[0]));
        let able = Vec::from_iter(able);
        let free = able.iter().filter(|(_, devices)| self.are_free(devices)).count().max(1);
        let is_early = index > 0 && stream.max_prompts_in_flight.is_none();
        let parts = able.len().max(1) * if is_early { PARTS_AHEAD } else { 1 };
        let share = ready.len().div_ceil(free).min(prompts.len().div_ceil(parts));
        let own = self.samplers.iter().filter(|sampler| sampler.task == task);
        let held = BTreeMap::from_iter(own.map(|sampler| (sampler.replica, sampler.prompts)));
        let mut items = Vec::new();
        for (replica, devices) in able {
            let mut add = |action, prompts: Vec<usize>| {
                if !prompts.is_empty() {
                    let item = self.work_item(index, task, action, devices.clone());
                    items.push(WorkItem { prompts, replica, ..item });
                }
            };
            match stream.max_prompts_in_flight {
                None => add(Action::Part, ready[..share].to_vec()),
                Some(max_prompts_in_flight) => {
                    let held = held.get(&replica).copied().unwrap_or(0);
                    add(Action::Part, sampled.remove(&replica).unwrap_or_default());
                    add(Action::Submit, ready[..share.min(max_prompts_in_flight - held)].to_vec());
                }
            }
        }
        items
    }

    /// A time slice for each sampler that is `waiting`, or for each that is not.
    pub(super) fn advances(&self, waiting: bool) -> impl Iterator<Item = WorkItem> {
        self.advances_of(move |sampler| sampler.waiting == waiting)
    }

    /// A time slice for each sampler that is [owed](Self::owe_slices) one.
    pub(super) fn owed_advances(&self) -> impl Iterator<Item = WorkItem> {
        self.advances_of(|sampler| sampler.slices_owed > 0)
    }

    /// If `item` is a model's pass, lets the samplers with tools on its devices go first afterwards,
    /// until they wait again. Otherwise a backlog of updates would stop the longest episodes, which
    /// the next updates then wait for.
    pub(super) fn owe_slices(&mut self, item: &WorkItem) {
        let Some(step) = self.steps.front().filter(|_| self.max_staleness > 0) else { return };
        let stream = |task: usize| step.tasks[task].schedule.stream.as_ref();
        if !stream(item.task).is_some_and(|own| own.batches) {
            return;
        }
        for sampler in self.samplers.iter_mut().filter(|own| own.has_waited && own.prompts > 0) {
            let devices =
                stream(sampler.task).map_or(&[][..], |own| &own.replicas[sampler.replica]);
            if devices.iter().any(|device| item.devices.contains(device)) {
                sampler.slices_owed = SLICES_BETWEEN_PASSES;
            }
        }
    }

    fn advances_of(
        &self,
        is_due: impl Fn(&SamplerReplica) -> bool,
    ) -> impl Iterator<Item = WorkItem> {
        let due = self.samplers.iter().filter(move |sampler| is_due(sampler));
        due.filter_map(|&SamplerReplica { task, replica, .. }| {
            let stream = self.steps.front()?.tasks[task].schedule.stream.as_ref()?;
            let devices = &stream.replicas[replica];
            if !self.are_free(devices) || self.is_excluded(task, devices[0]) {
                return None;
            }
            let is_sampling = |state: &TaskState| match state {
                TaskState::Streaming(own) => own.0.contains(&PromptState::Sampling(replica)),
                _ => false,
            };
            let index = self.steps.iter().position(|step| is_sampling(&step.states[task]))?;
            let item = self.work_item(index, task, Action::Advance, devices.clone());
            Some(WorkItem { replica, ..item })
        })
    }

    fn are_free(&self, devices: &[usize]) -> bool {
        devices.iter().all(|device| self.busy[*device].is_none())
    }

    fn sampler(&self, task: usize, replica: usize) -> Option<usize> {
        self.samplers.iter().position(|own| (own.task, own.replica) == (task, replica))
    }

    fn mark(&mut self, step: u64, task: usize, prompts: &[usize], state: PromptState) {
        if let TaskState::Streaming(own) = self.state(step, task) {
            prompts.iter().for_each(|prompt| own.0[*prompt] = state);
        }
    }

    pub(super) fn begin_part(&mut self, item: &WorkItem) {
        let &WorkItem { step, task, replica, .. } = item;
        if item.action == Action::Part {
            return self.mark(step, task, &item.prompts, PromptState::Running);
        }
        self.mark(step, task, &item.prompts, PromptState::Sampling(replica));
        // To the back, so that samplers which share a device take turns.
        let known = self.sampler(task, replica).map(|at| self.samplers.remove(at));
        let own = known.unwrap_or(SamplerReplica { task, replica, ..SamplerReplica::default() });
        let prompts = own.prompts + item.prompts.len();
        self.samplers.push(SamplerReplica { prompts, waiting: false, ..own });
    }

    pub(super) fn finish_part(&mut self, item: &WorkItem) {
        if item.action == Action::Part {
            self.mark(item.step, item.task, &item.prompts, PromptState::Done);
        }
    }

    /// Has the prompts of the spoiled part `item` wait for another replica.
    pub(super) fn requeue(&mut self, item: &WorkItem) {
        self.mark(item.step, item.task, &item.prompts, PromptState::Waiting);
    }

    /// Has all the prompts that `replica` of a sampler holds, of any step, wait for another.
    pub(super) fn take_back_prompts(&mut self, task: usize, replica: usize) {
        let Some(at) = self.sampler(task, replica) else { return };
        self.samplers.remove(at);
        let held = [PromptState::Sampling(replica), PromptState::Sampled(replica)];
        for step in &mut self.steps {
            if let TaskState::Streaming(prompts) = &mut step.states[task] {
                let own = prompts.0.iter_mut().filter(|state| held.contains(state));
                own.for_each(|state| *state = PromptState::Waiting);
            }
        }
    }

    /// Records the outcome of the [`Action::Advance`] on `device`: the prompts whose responses have
    /// all ended, each with its step, and whether the rest are all `waiting`. One device of the
    /// replica reports it, before it finishes.
    pub fn advanced(&mut self, device: usize, sampled: &[(u64, usize)], waiting: bool) {
        let Some(&WorkItem { task, replica, .. }) = self.work_item_on(device) else { return };
        // A replica that has broken meanwhile holds no prompts any more.
        let Some(at) = self.sampler(task, replica) else { return };
        for (step, prompt) in sampled {
            self.mark(*step, task, &[*prompt], PromptState::Sampled(replica));
        }
        let sampler = &mut self.samplers[at];
        sampler.prompts -= sampled.len();
        sampler.waiting = waiting;
        sampler.has_waited |= waiting && sampler.prompts > 0;
        sampler.slices_owed = if waiting { 0 } else { sampler.slices_owed.saturating_sub(1) };
    }
}
