//! The thread that owns one device: its models, its operators and its share of the columns.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
use rollgraph_comm::{Group, Transport};
use rollgraph_error::{Error, Result};
use rollgraph_model::{
    Mesh, Optimizer, Request, Sampling, Weights, export, export_adapters, generate,
};
use rollgraph_plan::{Action, ModelCopy, Site, Work};

use crate::aside::Aside;
use crate::checkpoint::{Checkpoint, Snapshot};
use crate::columns::Stores;
use crate::crew::Reporter;
use crate::messages::{Command, Hand, Outcome, Pass, RANKS_TAG};
use crate::metrics::Stat;
use crate::models::Held;
use crate::planning::TYPICAL_STEPS;
use crate::{Context, Job, Operator, memory, reshard};

/// How long a sampler keeps its devices before other work may have them.
const SLICE: Duration = Duration::from_millis(10);

pub(crate) struct Worker {
    device: Device,
    operators: BTreeMap<usize, Box<dyn Operator>>,
    /// For a node that has run ahead: its state before each such step, which is what a checkpoint
    /// of the step before that must hold.
    states: BTreeMap<(usize, u64), Aside>,
    /// By copy.
    held: Vec<Held>,
    /// Where offloaded tensors go.
    scratch: PathBuf,
}

/// What a worker never changes.
pub(crate) struct Device {
    pub(crate) job: Arc<Job>,
    pub(crate) processor: Box<dyn rollgraph_device::Device>,
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) stores: Arc<Stores>,
    pub(crate) reporter: Reporter,
}

impl Device {
    /// This device's view of `site`, if it is part of it.
    fn mesh(&self, site: &Site) -> Option<Mesh<'_>> {
        site.rank_of(self.transport.device())?;
        Some(Mesh::new(
            &*self.processor,
            site.layout,
            Group::new(&self.transport, site.devices.clone(), RANKS_TAG),
        ))
    }

    /// This device's part of the [`base`](Held::base) of a copy, which follows those that are `held`.
    fn load_base(&self, mesh: &Mesh, index: usize, held: &[Held]) -> Result<Weights> {
        let (plan, device) = (&self.job.plan, self.transport.device());
        let ModelCopy { architecture, model, .. } = &plan.copies[index];
        let borrow = |(at, tensor)| {
            let lent = held[plan.lender(index, at, device)?].base.as_ref()?.shard(at)?;
            Some(lent.view(architecture.held_region(tensor, mesh.layout, mesh.rank)?))
        };
        let borrowed = architecture.tensors().iter().enumerate().map(borrow).collect();
        Weights::new(Arc::clone(architecture), borrowed).completed(
            mesh,
            &self.job.files[model],
            |tensor| tensor.frozen,
        )
    }

    /// A copy as it is before training.
    fn load(&self, mesh: &Mesh, copy: usize, base: &Weights) -> Result<Weights> {
        base.completed(mesh, &self.job.files[&self.job.plan.copies[copy].model], |_| true)
    }
}

impl Worker {
    /// Answers each command with an event, until the controller hangs up.
    pub(crate) fn serve(device: Device, commands: &Receiver<Command>) {
        let (number, copies) = (device.transport.device(), device.job.plan.copies.len());
        let mut worker = Self {
            device,
            operators: BTreeMap::new(),
            states: BTreeMap::new(),
            scratch: PathBuf::new(),
            held: (0..copies).map(|_| Held::default()).collect(),
        };
        for command in commands {
            let is_answered = !matches!(command, Command::Free { .. });
            let started = Instant::now();
            let outcome =
                catch_unwind(AssertUnwindSafe(|| worker.obey(command))).unwrap_or_else(|panic| {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let text =
                        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                    Err(Error::run(format!("panicked: {text}")))
                });
            if is_answered || outcome.is_err() {
                worker.device.reporter.done(number, started.elapsed(), outcome);
            }
        }
    }

    fn obey(&mut self, command: Command) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        match command {
            Command::Prepare { scratch } => {
                self.scratch = scratch;
                self.prepare()?;
            }
            Command::Forecast => {
                for (node, operator) in &mut self.operators {
                    outcome.forecasts.push((*node, operator.forecast(TYPICAL_STEPS)?));
                }
            }
            Command::Load(checkpoint) => {
                self.load(checkpoint.as_deref())?;
                self.agree_on_room()?;
            }
            Command::Run { node, pass, action, hand, senders } => {
                outcome = self.run((node, action), pass, hand, &senders)?
            }
            Command::Reshard { copy, version } => {
                let bytes = self.reshard(copy, version)?;
                outcome.stats.push(("reshard/bytes".into(), Stat::Sum(bytes as f64)));
            }
            Command::Free { copy } => self.held[copy].weights = None,
            Command::EndStep { step } => {
                for (copy, held) in self.device.job.plan.copies.iter().zip(&mut self.held) {
                    let changing = held.weights.iter_mut().filter(|_| copy.trainer.is_some());
                    changing.for_each(|weights| {
                        weights.set_version(step);
                        weights.forget();
                    });
                }
                self.device.stores.remove(step);
                self.states.retain(|(_, before), _| *before > step);
                let device = self.device.transport.device();
                let (used, peak) = self.device.processor.used_and_peak_bytes();
                let peak = peak as f64;
                outcome.stats = vec![
                    ("memory/peak_bytes".into(), Stat::Max(peak)),
                    (format!("memory/{device}/peak_bytes"), Stat::Max(peak)),
                    (format!("memory/{device}/idle_bytes"), Stat::Max(used as f64)),
                ];
            }
            Command::Save { folder } => self.save(folder)?,
            Command::Export { copy, model, adapter } => {
                self.export(copy, &model, adapter.as_deref())?
            }
            Command::Sample { copy, prompts, tokens } => {
                outcome.replies = self.sample(copy, &prompts, tokens)?
            }
            Command::Reset { copy } => {
                let base = std::mem::take(&mut self.held[copy]).base;
                let mesh = self.device.mesh(&self.device.job.plan.copies[copy].site);
                if let Some((mesh, base)) = mesh.zip(base) {
                    self.held[copy].weights = Some(self.device.load(&mesh, copy, &base)?);
                    self.held[copy].base = Some(base);
                }
            }
        }
        // A device that queues its work is not done, and has not failed, until now.
        self.device.processor.finish()?;
        Ok(outcome)
    }

    fn prepare(&mut self) -> Result<()> {
        let job = &self.device.job;
        let meshes = job
            .plan
            .nodes
            .iter()
            .enumerate()
            .filter_map(|(at, node)| Some((at, self.device.mesh(&node.site)?)));
        let meshes: Vec<_> = meshes.collect();
        // Every operator checks its input before any starts something costly.
        for (node, _) in &meshes {
            self.operators.insert(*node, job.registry.construct(job, *node)?);
        }
        meshes
            .iter()
            .zip(self.operators.values_mut())
            .try_for_each(|((_, mesh), operator)| operator.start(mesh))
    }

    fn load(&mut self, checkpoint: Option<&Checkpoint>) -> Result<()> {
        let Self { device, operators, held, scratch, .. } = self;
        let plan = &device.job.plan;
        for (node, operator) in operators {
            if let Some(state) =
                checkpoint.and_then(|saved| saved.state(&plan.nodes[*node].checked.name))
            {
                operator.restore(state)?;
            }
        }
        for (index, copy) in plan.copies.iter().enumerate() {
            let Some(mesh) = device.mesh(&copy.site) else { continue };
            let (base, held) = (device.load_base(&mesh, index, held)?, &mut held[index]);
            let base = held.base.insert(base);
            if copy.source.is_some() {
                continue;
            }
            let (weights, optimizer) = match checkpoint.filter(|_| copy.trainer.is_some()) {
                Some(checkpoint) => {
                    let (mut weights, optimizer) =
                        checkpoint.load(&mesh, copy, plan.is_optimized(index))?;
                    weights.take_frozen(base, checkpoint.step());
                    (weights, optimizer)
                }
                None => {
                    let weights = device.load(&mesh, index, base)?;
                    let optimizer =
                        plan.is_optimized(index).then(|| Optimizer::new(&mesh, &weights));
                    (weights, optimizer)
                }
            };
            (held.weights, held.optimizer) = (Some(weights), optimizer);
            if plan.offloads(index) {
                held.park(&mesh, scratch)?;
            }
        }
        Ok(())
    }

    fn agree_on_room(&mut self) -> Result<()> {
        let (job, number) = (&self.device.job, self.device.transport.device());
        for (index, copy) in job.plan.copies.iter().enumerate() {
            if let Some(mesh) =
                self.device.mesh(&copy.site).filter(|_| job.plan.is_optimized(index))
            {
                let own = memory::room(job, (number, mesh.device), index);
                self.held[index].room_bytes = -mesh.all.max(-(own as f64))? as usize;
            }
        }
        Ok(())
    }

    fn run(
        &mut self,
        (index, action): (usize, Action),
        pass: Pass,
        hand: Hand,
        senders: &[usize],
    ) -> Result<Outcome> {
        let Self { device, operators, states, held, scratch } = self;
        let store = device.stores.of(pass.step);
        let (job, node) = (&*device.job, &device.job.plan.nodes[index]);
        let mesh = device.mesh(&node.site).expect("a node is sent to its own devices");
        senders.iter().try_for_each(|from| store.receive(&*device.transport, *from))?;
        let trains = node.checked.trains && pass.held_out.is_none();
        let changes = |copy: usize| trains && node.checked.changes(&job.plan.copies[copy].model);
        let mut own: Vec<(usize, &mut Held)> =
            held.iter_mut().enumerate().filter(|(at, _)| node.copies().any(|c| c == *at)).collect();
        own.sort_by_key(|(copy, _)| node.copy != Some(*copy));
        for (copy, held) in &mut own {
            held.wake(&mesh, changes(*copy))?;
            let version = pass.version(&job.plan, (index, *copy));
            held.weights.iter().try_for_each(|weights| weights.require_version(&mesh, version))?;
            if job.plan.records(index) && pass.held_out.is_none() {
                held.weights.iter().for_each(|weights| weights.record(&mesh, held.room_bytes));
            }
        }
        let (mut handles, mut hand) = (Vec::new(), hand);
        if let Some(repeat) = node.checked.control.closes() {
            let mut gathered = store.gathered();
            let (gathered, prompts) = (gathered.entry(index).or_default(), &hand.prompts);
            let (all, prompts) = gathered.add((&job.checked, repeat), &store, prompts)?;
            (handles, hand) = (all, Hand::whole(prompts, hand.round));
        }
        let models = own.iter_mut().map(|(_, held)| &mut **held).collect();
        let mut context = Context::new((job, index), (&mesh, &store, models), pass, hand)?;
        let first = job.plan.node_named(node.checked.written_name()).unwrap_or(index);
        let operator = operators.get_mut(&first).expect("the operator was prepared");
        if job.plan.tasks.iter().any(|task| task.pace.ahead && task.work == Work::Node(index)) {
            states.entry((first, pass.step)).or_insert_with(|| Aside::of(&**operator));
        }
        // An evaluation must leave no trace on training.
        let state = pass.held_out.map(|_| Aside::of(&**operator));
        let mut advanced = None;
        match (action, operator.sampler()) {
            (Action::Whole, _) if first == index => operator.run(&mut context)?,
            (Action::Whole, _) => operator.feed(&mut context)?,
            (Action::Close, _) => operator.close(&mut context)?,
            (Action::Part, None) => operator.run_part(&mut context)?,
            (Action::Part, Some(sampler)) => sampler.deliver(&mut context)?,
            (Action::Submit, Some(sampler)) => sampler.submit(&mut context)?,
            (Action::Advance, Some(sampler)) => {
                advanced =
                    Some(sampler.advance(&mesh, context.weights()?, context.version(), SLICE)?);
            }
            (_, None) => {
                return Err(Error::run("an operator that draws and streams needs a sampler"));
            }
        }
        state.into_iter().try_for_each(|state| state.put_back(operator))?;

        let Context { made, ports_made, stats, again, .. } = context;
        for (copy, held) in
            own.into_iter().filter(|_| matches!(action, Action::Whole | Action::Close))
        {
            held.weights
                .iter_mut()
                .filter(|_| changes(copy))
                .for_each(|w| w.set_version(pass.step));
            if job.plan.offloads(copy) && (changes(copy) || job.plan.copies[copy].trainer.is_none())
            {
                held.park(&mesh, scratch)?;
            }
        }
        if !mesh.is_leader() {
            return Ok(Outcome { advanced, ..Outcome::default() });
        }
        let mut due =
            node.checked.outputs.iter().filter(|_| matches!(action, Action::Whole | Action::Part));
        if let Some((port, _)) = due.find(|(port, _)| !ports_made.contains(port)) {
            return Err(Error::run(format!("the operator did not put its output `{port}`")));
        }
        handles.extend(made.iter().map(|(key, cell)| (key.clone(), cell.tokens())));
        made.into_iter().for_each(|(key, cell)| store.put(key, cell));
        Ok(Outcome { handles, stats, again, advanced, ..Outcome::default() })
    }

    fn reshard(&mut self, index: usize, version: u64) -> Result<usize> {
        let Device { job, processor, transport, .. } = &self.device;
        let copy = &job.plan.copies[index];
        let source = copy.source.expect("only a copy with a source is resharded");
        // A copy that lasts makes room for its successor.
        self.held[index].weights = None;
        let from = (&job.plan.copies[source].site, self.held[source].weights.as_ref());
        let (mut weights, bytes) =
            reshard((transport, &**processor), &copy.architecture, from, &copy.site, version)?;
        if let Some((weights, base)) = weights.as_mut().zip(self.held[index].base.as_ref()) {
            weights.take_frozen(base, version);
        }
        self.held[index].weights = weights;
        Ok(bytes)
    }

    fn save(&mut self, folder: PathBuf) -> Result<()> {
        let Self { device, operators, states, held, scratch } = self;
        let (plan, number) = (&device.job.plan, device.transport.device());
        let mut snapshot = Snapshot::default();
        for (node, operator) in
            operators.iter().filter(|(node, _)| plan.nodes[**node].site.devices[0] == number)
        {
            let earlier = states.range((*node, 0)..=(*node, u64::MAX)).next();
            let state = earlier.map_or_else(|| operator.save(), |(_, state)| state.save());
            snapshot.add_state(&plan.nodes[*node].checked.name, state);
        }
        for ((index, copy), held) in plan.copies.iter().enumerate().zip(held) {
            let (Some(mesh), Some(_)) = (device.mesh(&copy.site), copy.trainer) else { continue };
            held.wake(&mesh, true)?;
            if let Some(weights) = &held.weights {
                let state = match &held.optimizer {
                    Some(optimizer) => optimizer.snapshot(&mesh, weights),
                    None => weights.snapshot(&mesh),
                };
                snapshot.add_model(&copy.model, state?);
            }
            if plan.offloads(index) {
                held.park(&mesh, scratch)?;
            }
        }
        let reporter = device.reporter.clone();
        let write = move || reporter.saved(snapshot.write(&folder, number));
        std::thread::Builder::new()
            .name("checkpoint".into())
            .spawn(write)
            .map(drop)
            .map_err(Error::run)
    }

    fn export(&self, index: usize, model: &Path, adapter: Option<&Path>) -> Result<()> {
        let (job, copy) = (&self.device.job, &self.device.job.plan.copies[index]);
        let here = self.device.mesh(&copy.site).zip(self.held[index].weights.as_ref());
        let (Some((mesh, weights)), files) = (here, &job.files[&copy.model]) else { return Ok(()) };
        adapter.map_or(Ok(()), |folder| export_adapters(&mesh, weights, files, folder))?;
        export(&mesh, weights, files, model)
    }

    fn sample(&self, index: usize, prompts: &[Vec<u32>], tokens: usize) -> Result<Vec<Vec<u32>>> {
        let job = &self.device.job;
        let here =
            self.device.mesh(&job.plan.copies[index].site).zip(self.held[index].weights.as_ref());
        let Some((mesh, weights)) = here else { return Ok(Vec::new()) };
        let request = |(prompt, key)| Request {
            prompt,
            keys: vec![rollgraph_model::mix(job.settings.seed, key)],
        };
        let requests: Vec<_> = prompts.iter().map(Vec::as_slice).zip(0..).map(request).collect();
        let tokenizer = job.tokenizer()?;
        let sampling = Sampling {
            max_new_tokens: tokens,
            end_ids: tokenizer.end_ids(),
            ..Sampling::default()
        };
        let replies =
            generate(&mesh, weights, if mesh.rank.dp == 0 { &requests } else { &[] }, sampling)?;
        Ok(replies
            .into_iter()
            .flatten()
            .filter(|_| mesh.is_leader())
            .map(|reply| reply.ids)
            .collect())
    }
}
