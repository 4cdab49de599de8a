//! The `eval` command: a small graph that trains nothing, or any graph as far as its reward or loss.

use std::collections::BTreeMap;

use rollgraph_error::{Error, Result, say};
use rollgraph_graph::engine_params::{EVAL_SAMPLING, HELD_OUT_SHARE, NUM_TRAIN_EPOCHS};
use rollgraph_graph::{Graph, Value as ParamValue};
use rollgraph_graphs::demo::Demo;
use rollgraph_runtime::{
    ClusteredMean, Evaluation, KeptStep, Metrics, PassAtK, Registry, ResponsesFile, Session,
    Settings, put_interval, response_line,
};
use serde_json::{Value, json};

use crate::cli::arguments::EvalArgs;
use crate::cli::choices::Choices;
use crate::cli::job::{DeviceUse, open_graph};
use crate::cli::{print, printable};

/// The params of every graph that an evaluation reads too.
const IN_USE: [&str; 5] =
    ["pass_threshold", "system_prompt", "chat_template", "revision", "quantize"];

pub(crate) fn eval(arguments: &EvalArgs, registry: &Registry) -> Result<()> {
    match &arguments.graph {
        Some(name) => eval_graph(name, arguments, registry),
        None => eval_model(arguments, registry),
    }
}

/// Evaluates the graph or the run called `name`, as a run does on its held-out data.
fn eval_graph(name: &str, arguments: &EvalArgs, registry: &Registry) -> Result<()> {
    let flags = &arguments.flags;
    flags.refuse_training_params("eval", &[&IN_USE[..], &[EVAL_SAMPLING.name]].concat())?;
    let run = KeptStep::parse(name)?.map(|kept| kept.run.join("run.toml").display().to_string());
    if run.is_some() && flags.model.is_some() {
        return Err(Error::input(format!("the run {name} has its own models"))
            .hint("leave out `--model`, or name a graph in place of the run"));
    }
    let (mut graph, stored) = open_graph(run.as_deref().unwrap_or(name))?;
    let written = graph.clone();
    let held_out = stored.evaluation.as_ref().map(|own| &own.data).filter(|data| !data.is_empty());
    let has_share = graph.engine_param(&HELD_OUT_SHARE).number() > Some(0.0);
    // An empty name stands for the rows of `held_out_share`.
    let data = match flags.data.as_ref().or(held_out) {
        Some(data) => data.clone(),
        None if has_share => String::new(),
        None => {
            let missing = || Error::input("nothing says which data to read").hint("pass `--data`");
            let data = graph.task().data.clone().ok_or_else(missing)?;
            say!("warning: there is no `--data`, so this evaluates on the training data, {data}");
            data
        }
    };
    if !data.is_empty() {
        graph.task_mut().data = Some(data.clone());
        graph.set(HELD_OUT_SHARE.name, "0")?;
    }
    if !graph.reads(NUM_TRAIN_EPOCHS.name, |_| true) {
        graph.set(NUM_TRAIN_EPOCHS.name, "0")?;
    }
    // A `--set` overrides what `eval_sampling` says of the same param.
    if let ParamValue::Text(sampling) = graph.engine_param(&EVAL_SAMPLING).clone() {
        let named = |piece: &str| piece.split_once('=').map(|(name, _)| name.trim().to_owned());
        let is_listed = |set: &&String| sampling.split(',').any(|own| named(own) == named(set));
        let later: String = flags.set.iter().filter(is_listed).flat_map(|set| [",", set]).collect();
        graph.set(EVAL_SAMPLING.name, &format!("{sampling}{later}"))?;
    }

    // The run's own devices may be busy, or on another machine.
    let mut settings = arguments.placement.apply(Settings::default());
    settings.seed = stored.seed;
    if stored.gpus.is_none() {
        settings.precision = stored.precision;
    }
    settings.evaluation = Some(Evaluation::new(data, 1));
    settings.branch_from = run.map(|_| name.to_owned());
    settings.evaluates_only = true;
    // The prediction is of a step that trains.
    settings.skip_memory_check = true;
    let job = flags.job(graph, settings, registry, DeviceUse::Opened)?;
    if job.settings().is_follower() {
        return job.follow();
    }
    let choices = Choices { job: &job, written: &written, flags, demo: &Demo::behind(&written) };
    let defaults = choices.left_to_defaults().filter(|_| job.settings().branch_from.is_none());
    choices.without_effect().chain(defaults).for_each(|message| say!("{}", printable(&message)));
    let mut figures = job.evaluate(arguments.responses_file()?)?;
    figures.retain(|name, _| !name.starts_with("memory/"));
    if arguments.json {
        return print(&format!("{}\n", Value::from(figures)));
    }
    let line = |(name, value): (&String, &Value)| {
        let value = match value.as_f64() {
            Some(number) if value.is_f64() => format!("{number:.4}"),
            _ => value.to_string(),
        };
        format!("{} {value}{}\n", name.escape_debug(), interval(&figures, name))
    };
    print(
        &figures.iter().filter(|(name, _)| !name.starts_with("ci_")).map(line).collect::<String>(),
    )
}

impl EvalArgs {
    fn responses_file(&self) -> Result<Option<ResponsesFile>> {
        self.out.as_deref().map(ResponsesFile::create).transpose()
    }
}

/// The interval of the figure `name` in words, or nothing if it has none.
fn interval(figures: &Metrics, name: &str) -> String {
    let bound = |side| figures.get(&format!("{side}/{name}"))?.as_f64();
    let bounds = bound("ci_low").zip(bound("ci_high"));
    bounds.map(|(low, high)| format!("; 95% interval {low:.4} to {high:.4}")).unwrap_or_default()
}

/// Samples responses from `--model`, and scores them.
fn eval_model(arguments: &EvalArgs, registry: &Registry) -> Result<()> {
    arguments.flags.refuse_training_params("eval", &IN_USE)?;
    let graph = Graph::from_toml(include_str!("eval.toml"), "eval (built in)")?;
    let job = arguments.flags.job(
        graph,
        arguments.placement.apply(Settings::default()),
        registry,
        DeviceUse::Opened,
    )?;
    if job.settings().is_follower() {
        return job.follow();
    }
    job.warnings(job.steps()).iter().for_each(|warning| say!("warning: {warning}"));
    let mut passes = PassAtK::of(&job)?;
    let mut responses = arguments.responses_file()?;
    let mut by_row = ClusteredMean::default();
    let mut session = Session::start(job, &std::env::temp_dir())?;
    let mut rows = 0;
    let mut samples = 0;
    let mut tokens = 0;
    let mut cut_off = 0;
    let mut rewards = Vec::new();
    let mut terms = BTreeMap::<String, ClusteredMean>::new();
    loop {
        let (metrics, groups) = session.step("response", "reward")?;
        if groups.is_empty() {
            break;
        }
        rows += groups.len();
        for (name, mean) in &metrics {
            let count = metrics.get(&format!("count/{name}")).and_then(Value::as_f64);
            if let Some((mean, count)) = mean.as_f64().zip(count) {
                terms.entry(name.clone()).or_default().add_sum(mean * count, count);
            }
        }
        for group in &groups {
            let rewards: Vec<f64> = group.iter().map(|(_, reward)| *reward).collect();
            passes.add(&rewards);
            by_row.add(&rewards);
            let Some(file) = &mut responses else { continue };
            for (sample, (sequence, reward)) in group.iter().enumerate() {
                file.push(&response_line(sequence, sample, &[("reward", *reward)]))?;
            }
        }
        for (sequence, reward) in groups.iter().flatten() {
            samples += 1;
            tokens += sequence.ids.len();
            cut_off += usize::from(!sequence.finished);
            rewards.extend((!reward.is_nan()).then_some(*reward));
        }
        say!("{rows} rows: reward {:.4}", mean(&rewards));
    }
    responses.map_or(Ok(()), ResponsesFile::finish)?;
    if rewards.is_empty() {
        return Err(Error::run(format!("the reward gave no score for any of {samples} responses")));
    }
    let reward = mean(&rewards);
    let unscored = samples - rewards.len();
    let response_tokens = tokens as f64 / samples as f64;
    let cut_off = cut_off as f64 / samples as f64;
    let means = passes.means().chain(terms.iter().map(|(name, mean)| (name.clone(), mean)));
    let means: Vec<_> = means.collect();
    let mut intervals = Metrics::new();
    put_interval(&mut intervals, "reward", by_row.interval());
    means.iter().for_each(|(name, mean)| put_interval(&mut intervals, name, mean.interval()));
    if arguments.json {
        let mut result = json!({"reward": reward, "rows": rows, "samples": samples, "unscored": unscored,
            "response_tokens": response_tokens, "cut_off": cut_off});
        means.iter().for_each(|(name, mean)| result[name] = mean.mean().into());
        intervals.into_iter().for_each(|(name, bound)| result[name] = bound);
        return print(&format!("{result}\n"));
    }
    print(&format!(
        "reward {reward:.4} over {samples} responses to {rows} rows; {unscored} unscored, \
         {response_tokens:.1} tokens a response, {:.0}% cut off{}\n",
        100.0 * cut_off,
        interval(&intervals, "reward").replace("; ", "; the reward's ")
    ))?;
    terms.iter().try_for_each(|(name, term)| {
        let (mean, count, interval) = (term.mean(), term.count(), interval(&intervals, name));
        print(&format!("{} {mean:.4} over {count} responses{interval}\n", name.escape_debug()))
    })
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
