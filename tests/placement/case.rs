//! A built-in graph on a tiny model, to be placed and run within this process.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rollgraph::operator::{Context, Key, Kind, Level, Output, Signature, Spread};
use rollgraph::{Graph, Job, Precision, Registry, Result, RunOptions, Settings};
use rollgraph_pretrained::Pretrained;
use rollgraph_shape::{Architecture, Purpose};
use serde_json::Value;
use tempfile::TempDir;

use crate::placement::results::{LR, Results};

pub fn fixture(model: &str) -> String {
    format!("{}/tests/fixtures/models/{model}", env!("CARGO_MANIFEST_DIR"))
}

pub fn architecture(model: &str, purpose: Purpose) -> Arc<Architecture> {
    let files = Pretrained::open(&fixture(model)).unwrap();
    Arc::new(Architecture::from_config(files.config(), purpose).unwrap())
}

pub struct Case {
    text: String,
    model: String,
    reward: String,
    data: Option<String>,
    params: Vec<(&'static str, String)>,
    pub registry: Registry,
    pub settings: Settings,
    pub folder: TempDir,
}

impl Case {
    /// On one device. Five prompts and three samples divide evenly among few numbers of ranks.
    pub fn new(graph: &str, model: &str) -> Self {
        let (_, text) = rollgraph_graphs::GRAPHS.iter().find(|(name, _)| *name == graph).unwrap();
        let mut settings = Settings::default();
        (settings.precision, settings.deadline) = (Precision::F32, Duration::from_secs(60));
        let case = Self {
            text: (*text).to_owned(),
            model: fixture(model),
            reward: format!("model:{}#POSITIVE", fixture("gpt2_classifier")),
            data: None,
            params: Vec::new(),
            registry: rollgraph::registry(),
            settings,
            folder: TempDir::new().unwrap(),
        };
        let case = case.set("lr", LR).set("save_every", 0);
        if matches!(graph, "dpo" | "bradley_terry") {
            return case.set("pairs_per_step", 5);
        }
        let case = if graph == "ppo" { case.set("critic_lr", LR) } else { case };
        case.set("prompts_per_step", 5).set("samples_per_prompt", 3).set("max_new_tokens", 6)
    }

    pub fn set(mut self, param: &'static str, value: impl ToString) -> Self {
        self.params.push((param, value.to_string()));
        self
    }

    /// Replaces the graph's file with `text`, which may extend a built-in graph.
    pub fn graph(mut self, text: &str) -> Self {
        text.clone_into(&mut self.text);
        self
    }

    /// Adds `tables` to the graph's file.
    pub fn with(mut self, tables: &str) -> Self {
        self.text += &format!("\n{tables}\n");
        self
    }

    /// Adds `keys`, as lines of TOML, to the graph's `generate` node.
    pub fn generating_with(mut self, keys: &str) -> Self {
        self.text = self.text.replace("op = \"generate\"", &format!("op = \"generate\"\n{keys}"));
        self
    }

    /// Takes the model in `folder` in place of the fixture.
    pub fn starting_from(mut self, folder: &Path) -> Self {
        self.model = folder.display().to_string();
        self
    }

    pub fn reward(mut self, reward: &str) -> Self {
        reward.clone_into(&mut self.reward);
        self
    }

    pub fn data(mut self, rows: impl IntoIterator<Item = Value>) -> Self {
        let path = self.folder.path().join("data.jsonl");
        fs::write(&path, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>())
            .unwrap();
        self.data = Some(path.display().to_string());
        self
    }

    /// Places it by a preset's name, or by the entries of `[nodes]` over these groups: `all`, and
    /// any that is named after its devices, such as `d20` for `[2, 0]`.
    pub fn on(mut self, devices: usize, nodes: &str) -> Self {
        if matches!(nodes, "colocated" | "split") {
            (self.settings.devices, self.settings.placement) = (devices, nodes.to_owned());
            return self;
        }
        let mut text = format!("[groups]\nall = {:?}\n", (0..devices).collect::<Vec<_>>());
        let mut groups: Vec<_> =
            nodes.split('"').filter_map(|name| name.strip_prefix('d')).collect();
        groups.sort_unstable();
        groups.dedup();
        for digits in groups {
            let members: Option<Vec<_>> = digits.chars().map(|digit| digit.to_digit(10)).collect();
            text.extend(members.map(|members| format!("d{digits} = {members:?}\n")));
        }
        self.on_file(devices, &format!("{text}[nodes]\n{nodes}\n"))
    }

    pub fn on_file(mut self, devices: usize, text: &str) -> Self {
        let path = self.folder.path().join("placement.toml");
        fs::write(&path, text).unwrap();
        (self.settings.devices, self.settings.placement) = (devices, path.display().to_string());
        self
    }

    /// Adds a node that calls `body` on each of its ranks, once the responses exist.
    pub fn probe(
        mut self,
        name: &'static str,
        body: impl Fn(&mut Context) -> Result<()> + Clone + Send + Sync + 'static,
    ) -> Self {
        let signature = Signature::new(name, "Watches or disturbs a run")
            .spread(Spread::Groups)
            .key(Key::column("sequences", "The responses", Kind::Sequences))
            .key(Key::bool("log", "Keeps the node, though nothing reads it").default(true))
            .output(Output::number("nothing", "Zeros", Level::Sample));
        self.registry.add(signature, move |_| {
            let body = body.clone();
            Ok(move |context: &mut Context| {
                body(context)?;
                context.put_numbers("nothing", vec![0.0; context.table().rows().tokens.len()])
            })
        });
        self.text += &format!(
            "\n[nodes.{name}]\nop = \"{name}\"\nsequences = \"response\"\nout = \"{name}_zeros\"\n"
        );
        self
    }

    /// Gives a built-in operator another body.
    pub fn replace(mut self, operator: &str, body: fn(&mut Context) -> Result<()>) -> Self {
        let signature = self.registry.signatures().iter().find(|known| known.name() == operator);
        self.registry.add(signature.unwrap().clone(), move |_| Ok(body));
        self
    }

    pub fn job(&self) -> Result<Job> {
        let mut graph = Graph::from_toml_with(&self.text, "graph.toml", rollgraph_graphs::GRAPHS)?;
        let task = graph.task_mut();
        (task.model, task.reward) = (Some(self.model.clone()), Some(self.reward.clone()));
        task.data = self.data.clone().or(task.data.take());
        self.params.iter().try_for_each(|(param, value)| graph.set(param, value))?;
        Job::new(graph, &self.registry, self.settings.clone())
    }

    pub fn out(&self) -> PathBuf {
        self.folder.path().join("run")
    }

    pub fn try_run(&self, steps: u64) -> Result<Results> {
        let mut options = RunOptions::new(self.out());
        options.steps = Some(steps);
        self.job()?.run(&options, |_| {})?;
        Ok(Results::read(&options.out))
    }

    /// Goes on with the run in this case's folder, or starts it, up to step `steps`.
    pub fn resume(&self, steps: u64) -> Results {
        let mut options = RunOptions::new(self.out());
        options.steps = Some(steps);
        options.resume = true;
        self.job().unwrap().run(&options, |_| {}).unwrap();
        Results::read(&self.out())
    }

    pub fn run(&self, steps: u64) -> Results {
        self.try_run(steps).unwrap_or_else(|error| {
            let placement = fs::read_to_string(&self.settings.placement).unwrap_or_default();
            panic!("{error}\n{}\n{placement}", self.model)
        })
    }
}
