//! The `run` command.

use std::path::{Path, PathBuf};

use rollgraph_error::Result;
use rollgraph_kernels::Simd;
use rollgraph_runtime::{Progress, Registry, RunOptions};

use crate::arguments::Run;
use crate::progress::Steps;
use crate::{print, printable, signals};

const SHOWN_CHARS_MAX: usize = 200;

pub(crate) fn run(arguments: &Run, registry: &Registry) -> Result<()> {
    let job = arguments.job.job(registry)?;
    let mut options = RunOptions::new(
        arguments.out.clone().unwrap_or_else(|| new_folder(&arguments.job.job.graph)),
    );
    (options.steps, options.resume) = (arguments.steps, arguments.resume);
    let (precision, devices) = (job.settings().precision, job.plan().devices);
    let leads = job.settings().launch.as_ref().is_none_or(|launch| launch.rank == 0);
    if leads {
        let on = match job.settings().gpus {
            Some(_) => format!("{devices} GPU{}", if devices == 1 { "" } else { "s" }),
            None => format!("cpu:{devices} ({})", Simd::best().name()),
        };
        eprintln!("loading: {precision} on {on}, into {}", options.out.display());
    }

    let mut shown = None;
    let summary = job.run(&options, |progress| match progress {
        Progress::Started { done, steps } => {
            // Until now there was nothing to save, so a signal ended the process at once.
            signals::request_stop(&options.stop);
            eprintln!("report: {}", options.out.join(rollgraph_report::PAGE).display());
            shown = Some(Steps::new(done, steps));
        }
        Progress::Joined => signals::request_stop(&options.stop),
        Progress::Step(metrics) => shown.iter().for_each(|steps| steps.show(metrics)),
        Progress::Warning(warning) => shown.iter().for_each(|steps| steps.warn(warning)),
        _ => {}
    });
    drop(shown);
    let summary = summary?;
    let mut text = String::new();
    for [prompt, before, after] in
        summary.examples.iter().map(|texts| texts.each_ref().map(|text| one_line(text)))
    {
        text += &format!("prompt: {prompt}\nbefore: {before}\nafter:  {after}\n\n");
    }
    match summary.model {
        Some(model) => print(&format!("{text}model: {}\n", model.display())),
        None if !leads => Ok(()),
        None => print(&format!("run: {}\n", options.out.display())),
    }
}

pub(crate) fn new_folder(graph: &str) -> PathBuf {
    let name = Path::new(graph).file_stem().unwrap_or_default().to_string_lossy();
    let mut folders = (1..).map(|number| Path::new("runs").join(format!("{name}-{number}")));
    folders.find(|folder| !folder.exists()).unwrap_or_default()
}

fn one_line(text: &str) -> String {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let cut = if words.chars().count() > SHOWN_CHARS_MAX { "…" } else { "" };
    printable(&words.chars().take(SHOWN_CHARS_MAX).collect::<String>()) + cut
}
