//! Decides what each device does next. A pure state machine, with no clock and no thread, so that
//! the simulator and tests can drive it through any order of events.
//!
//! It holds a window of consecutive steps. The oldest runs every task, and later ones only those
//! that may run ahead. A step's prompts are fixed, so none can be lost or trained on twice, and the
//! window bounds every queue between nodes.

mod losses;
mod stream;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use self::stream::{PromptStates, SamplerReplica};
use crate::{StepTask, Work};

/// The progress of the steps in flight.
pub struct Scheduler<'a> {
    max_staleness: u64,
    /// The number of the oldest step.
    oldest: u64,
    /// The step that the window began with. Until its reshards are done, resharded copies hold no
    /// weights.
    first: u64,
    steps: VecDeque<WindowStep<'a>>,
    /// For each device, the index in `items` of what it is working on.
    busy: Vec<Option<usize>>,
    items: Vec<Option<RunningItem>>,
    samplers: Vec<SamplerReplica>,
    /// For each task, the devices of its replicas that a loss has broken. Empty before any loss.
    excluded: Vec<BTreeSet<usize>>,
    /// By task and device, the off-policy samplers that have no weights, each with the weight sync
    /// that it waits for.
    unsynced: BTreeMap<(usize, usize), usize>,
}

/// A work item under way.
struct RunningItem {
    item: WorkItem,
    /// The number of devices that are still at it.
    working: usize,
    /// Whether it has lost a device.
    is_spoiled: bool,
}

struct WindowStep<'a> {
    tasks: Cow<'a, [StepTask]>,
    states: Vec<TaskState>,
    /// For each task, the device that last kept it from starting.
    blockers: Vec<Cell<Option<usize>>>,
}

#[derive(Clone, Default)]
enum TaskState {
    #[default]
    Waiting,
    Streaming(PromptStates),
    Running,
    Done,
}

/// A task, or a piece of one, for some devices to do together.
#[derive(Clone, Debug)]
pub struct WorkItem {
    /// The step that the work belongs to.
    pub step: u64,
    /// The task's index in the plan.
    pub task: usize,
    /// The piece of the task to do.
    pub action: Action,
    /// The devices of the task's whole replicas, or those of one replica.
    pub devices: Vec<usize>,
    /// The indices of the prompts, if the action is for only some of the task's.
    pub prompts: Vec<usize>,
    /// For a streaming task, the number of all its prompts in the step. Otherwise 0.
    pub total_prompts: usize,
    /// For an off-policy sampler, the version that its weights have now.
    pub version: Option<u64>,
    replica: usize,
}

/// A piece of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// The whole task at once.
    Whole,
    /// A sampler takes on prompts.
    Submit,
    /// A sampler decodes for one time slice, on all the prompts that it has taken on.
    Advance,
    /// A node computes its outputs for some prompts, or a sampler hands over finished ones.
    Part,
    /// The end of a task that ran in parts.
    Close,
}

/// Gives the number of prompts in the inputs of a step's task, once they are all made.
pub(crate) type PromptCount<'c> = &'c dyn Fn(u64, usize) -> usize;

impl<'a> Scheduler<'a> {
    /// An empty window, whose first step will be `step`.
    pub fn new(step: u64, devices: usize, max_staleness: u64) -> Self {
        Self {
            max_staleness,
            oldest: step,
            first: step,
            steps: VecDeque::new(),
            busy: vec![None; devices],
            items: Vec::new(),
            samplers: Vec::new(),
            excluded: Vec::new(),
            unsynced: BTreeMap::new(),
        }
    }

    /// The step that may join the window now, unless the window is full.
    pub fn next_admissible_step(&self) -> Option<u64> {
        let ahead = self.steps.len() as u64;
        (ahead <= self.max_staleness).then_some(self.oldest + ahead)
    }

    /// Adds the [next admissible step](Self::next_admissible_step). A task with no devices is
    /// skipped in it.
    pub fn admit(&mut self, tasks: impl Into<Cow<'a, [StepTask]>>) {
        let tasks = tasks.into();
        let states = vec![TaskState::Waiting; tasks.len()];
        let blockers = vec![Cell::new(None); tasks.len()];
        self.steps.push_back(WindowStep { tasks, states, blockers });
    }

    /// Whether every task of the oldest step is done.
    pub fn is_done(&self) -> bool {
        self.steps.front().is_some_and(|step| step.states.iter().all(TaskState::is_done))
    }

    /// Whether `task` of the oldest step is done.
    pub fn is_finished(&self, task: usize) -> bool {
        self.steps.front().is_some_and(|step| step.states[task].is_done())
    }

    /// Drops the oldest step, which is done.
    pub fn retire(&mut self) {
        self.steps.pop_front();
        self.oldest += 1;
    }

    /// Starts the next work item, if one can start. First come the episodes that a pass has held
    /// up; then older steps and earlier tasks; then decoding; then passes of a model over only some
    /// of a step's prompts, which cost more for each; and last the samplers that only wait. An item
    /// takes its devices together or not at all, so two groups never each hold what the other needs.
    pub fn start_next(&mut self, count: PromptCount) -> Option<WorkItem> {
        self.open(count);
        let mut reserved = BTreeSet::new();
        let item = (self.first_free(self.owed_advances(), &mut reserved))
            .or_else(|| self.first_free(self.ready(false), &mut reserved))
            .or_else(|| self.first_free(self.advances(false), &mut reserved))
            .or_else(|| self.first_free(self.ready(true), &mut reserved))
            .or_else(|| self.first_free(self.advances(true), &mut reserved))?;
        self.begin(&item);
        self.owe_slices(&item);
        let slot = self.items.iter().position(Option::is_none).unwrap_or(self.items.len());
        self.items.resize_with(self.items.len().max(slot + 1), || None);
        item.devices.iter().for_each(|device| self.busy[*device] = Some(slot));
        let working = item.devices.len();
        self.items[slot] = Some(RunningItem { item: item.clone(), working, is_spoiled: false });
        Some(item)
    }

    /// The first of `items` whose devices are free. An item that only a sampler's time slice keeps
    /// from starting has its devices `reserved`, or it might never find them all free at once.
    fn first_free(
        &self,
        mut items: impl Iterator<Item = WorkItem>,
        reserved: &mut BTreeSet<usize>,
    ) -> Option<WorkItem> {
        items.find(|WorkItem { devices, action, .. }| {
            let mut obstacles =
                devices.iter().filter_map(|device| self.work_item_on(*device)).peekable();
            if obstacles.peek().is_none() {
                return !devices.iter().any(|device| reserved.contains(device));
            }
            if *action != Action::Advance && obstacles.all(|item| item.action == Action::Advance) {
                reserved.extend(devices);
            }
            false
        })
    }

    /// The work item that `device` is working on.
    pub fn work_item_on(&self, device: usize) -> Option<&WorkItem> {
        self.items[(*self.busy.get(device)?)?].as_ref().map(|running| &running.item)
    }

    /// Whether some device that the whole of `task` needs has work other than a time slice. The
    /// device is remembered, so that most events need no look at the others.
    fn is_blocked(&self, index: usize, task: usize) -> bool {
        let step = &self.steps[index];
        let blocks = |device: &usize| {
            self.work_item_on(*device).is_some_and(|item| item.action != Action::Advance)
                && !self.is_excluded(task, *device)
        };
        let known = step.blockers[task].get().filter(blocks);
        let blocker = known.or_else(|| step.tasks[task].devices.iter().copied().rfind(blocks));
        step.blockers[task].set(blocker);
        blocker.is_some()
    }

    /// Whether the step at `index` in the window may start `task`, as far as other steps go.
    fn has_turn(&self, index: usize, task: usize) -> bool {
        let schedule = &self.steps[index].tasks[task].schedule;
        let fresh_enough = schedule.weight_sync.is_none()
            || self.version(task).is_some_and(|version| {
                version + 1 + self.max_staleness >= self.oldest + index as u64
            });
        (index == 0 || schedule.runs_ahead) && fresh_enough
    }

    /// Whether the step before has finished with the operator of `task`, whose state it may need.
    fn follows(&self, index: usize, task: usize) -> bool {
        let last = self.steps[index].tasks[task].schedule.follows.unwrap_or(task);
        index == 0 || self.steps[index - 1].states[last].is_done()
    }

    /// The weight version of an off-policy sampler, if it has weights yet.
    fn version(&self, task: usize) -> Option<u64> {
        let oldest = self.steps.front()?;
        let weight_sync = oldest.tasks[task].schedule.weight_sync?;
        // A reshard brings the version that the step begins with, and a trainer makes the next.
        let reshards = matches!(oldest.tasks[weight_sync].work, Work::Reshard(_));
        let after = self.oldest - u64::from(reshards);
        match oldest.states[weight_sync] {
            // While the weight sync runs, a device that is free again has finished its part of it.
            TaskState::Running | TaskState::Done => Some(after),
            _ => (!reshards || self.oldest > self.first).then(|| after - 1),
        }
    }

    fn work_item(
        &self,
        index: usize,
        task: usize,
        action: Action,
        devices: Vec<usize>,
    ) -> WorkItem {
        let step = self.oldest + index as u64;
        let total_prompts = match &self.steps[index].states[task] {
            TaskState::Streaming(all) => all.len(),
            _ => 0,
        };
        let version = self.version(task);
        WorkItem {
            step,
            task,
            action,
            devices,
            prompts: Vec::new(),
            total_prompts,
            version,
            replica: 0,
        }
    }

    /// Marks skipped tasks as done, and opens streaming tasks once their prompts can be counted.
    fn open(&mut self, count: PromptCount) {
        for index in 0..self.steps.len() {
            for task in 0..self.steps[index].tasks.len() {
                let step = &self.steps[index];
                let own = &step.tasks[task];
                if !matches!(step.states[task], TaskState::Waiting) {
                    continue;
                }
                let state = match &own.schedule.stream {
                    _ if own.devices.is_empty() => {
                        step.allows(own, &own.after).then_some(TaskState::Done)
                    }
                    Some(stream)
                        if self.has_turn(index, task) && step.allows(own, &stream.needs) =>
                    {
                        let all = || count(self.oldest + index as u64, task);
                        step.count(&stream.from, all)
                            .map(|all| TaskState::Streaming(PromptStates::new(all)))
                    }
                    _ => None,
                };
                self.steps[index].states[task] = state.unwrap_or_default();
            }
        }
    }

    /// The work items whose inputs are ready: the `low_priority` ones, which had better wait for
    /// more prompts, or else the others.
    fn ready(&self, low_priority: bool) -> impl Iterator<Item = WorkItem> {
        let tasks =
            move |index: usize| (0..self.steps[index].tasks.len()).map(move |task| (index, task));
        (0..self.steps.len()).flat_map(tasks).flat_map(move |(index, task)| {
            let step = &self.steps[index];
            let own = &step.tasks[task];
            let whole = |action| {
                let ready = !low_priority
                    && step.allows(own, &own.after)
                    && self.has_turn(index, task)
                    && self.follows(index, task)
                    && !self.is_blocked(index, task);
                let able = own.devices.iter().filter(|device| !self.is_excluded(task, **device));
                let devices = ready.then(|| Vec::from_iter(able.copied()));
                let devices = devices.filter(|devices| !devices.is_empty());
                Vec::from_iter(devices.map(|devices| self.work_item(index, task, action, devices)))
            };
            match &step.states[task] {
                TaskState::Waiting if own.schedule.stream.is_none() && !own.devices.is_empty() => {
                    whole(Action::Whole)
                }
                TaskState::Streaming(prompts) if prompts.all_done() => whole(Action::Close),
                TaskState::Streaming(prompts) => self.parts(index, task, prompts, low_priority),
                _ => Vec::new(),
            }
        })
    }

    fn state(&mut self, step: u64, task: usize) -> &mut TaskState {
        &mut self.steps[(step - self.oldest) as usize].states[task]
    }

    fn begin(&mut self, item: &WorkItem) {
        match item.action {
            Action::Whole | Action::Close => *self.state(item.step, item.task) = TaskState::Running,
            _ => self.begin_part(item),
        }
    }

    /// Records that `device` has done its part of its work item, which frees it. Returns the item
    /// if no other device is still at it.
    pub fn finish(&mut self, device: usize) -> Option<WorkItem> {
        let slot = self.busy.get_mut(device)?.take()?;
        let RunningItem { item, is_spoiled, .. } = self.items[slot].take_if(|running| {
            running.working -= 1;
            running.working == 0
        })?;
        match item.action {
            _ if is_spoiled => self.redo(&item),
            Action::Whole | Action::Close => {
                *self.state(item.step, item.task) = TaskState::Done;
                self.note_synced(item.task);
            }
            _ => self.finish_part(&item),
        }
        Some(item)
    }

    /// Has `tasks` of `step`, which are done, run once more.
    pub fn again(&mut self, step: u64, tasks: impl IntoIterator<Item = usize>) {
        tasks.into_iter().for_each(|task| *self.state(step, task) = TaskState::Waiting);
    }

    /// Each work item under way, with the devices that it waits for.
    pub fn running(&self) -> impl Iterator<Item = (&WorkItem, Vec<usize>)> {
        self.items.iter().enumerate().filter_map(|(slot, item)| {
            let item = &item.as_ref()?.item;
            let working = item.devices.iter().filter(|device| self.busy[**device] == Some(slot));
            Some((item, working.copied().collect()))
        })
    }
}

impl TaskState {
    fn is_done(&self) -> bool {
        matches!(self, Self::Done)
    }
}

impl WindowStep<'_> {
    /// Whether the `waits` of `task` are over. An off-policy sampler need not wait for its weight
    /// sync.
    fn allows(&self, task: &StepTask, waits: &[usize]) -> bool {
        waits
            .iter()
            .all(|wait| self.states[*wait].is_done() || task.schedule.weight_sync == Some(*wait))
    }

    /// The number of prompts of a task that streams `from` others, if it is known yet. Those of
    /// finished tasks are all made, and counted by `made`.
    fn count(&self, from: &[usize], made: impl Fn() -> usize) -> Option<usize> {
        let mut streamed = None;
        for task in from {
            match &self.states[*task] {
                TaskState::Waiting => return None,
                TaskState::Streaming(prompts) => streamed = streamed.max(Some(prompts.len())),
                TaskState::Running | TaskState::Done => {}
            }
        }
        Some(streamed.unwrap_or_else(made))
    }
}
