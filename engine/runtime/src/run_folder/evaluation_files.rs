//! What evaluations leave in a folder: their responses, and the figures from before training.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use rollgraph_error::{Error, Result};
use rollgraph_report::START_EVALUATIONS;
use serde_json::{Value, json};

use crate::columns::sequence::Sequence;
use crate::files::write_atomically;
use crate::operator::metrics::Metrics;

/// The folder of these files, within a run folder.
const EVAL: &str = "eval";
const VERSION: u64 = 1;

/// One evaluation's responses, a JSON object a line. The file gets its name only once it is whole.
pub struct ResponsesFile {
    path: PathBuf,
    partial: PathBuf,
    file: File,
}

impl ResponsesFile {
    /// Starts the file at `path`, which must be new.
    pub fn create(path: &Path) -> Result<Self> {
        if path.exists() {
            return Err(Error::input(format!("{} exists already", path.display()))
                .hint("save the responses to a new file"));
        }
        let partial = path.with_added_extension("partial");
        let file = path.parent().map_or(Ok(()), fs::create_dir_all);
        let file = file.and_then(|()| File::create(&partial));
        let file = file.map_err(|cause| Error::writing(path, cause))?;
        Ok(Self { path: path.to_owned(), partial, file })
    }

    /// Starts the file of the evaluation after `step` of the `run`.
    pub(crate) fn of_step(run: &Path, step: u64) -> Result<Self> {
        Self::create(&run.join(EVAL).join(format!("step-{step:06}.jsonl")))
    }

    /// Appends a [`response_line`].
    pub fn push(&mut self, line: &Value) -> Result<()> {
        let written = self.file.write_all(format!("{line}\n").as_bytes());
        written.map_err(|cause| Error::writing(&self.path, cause))
    }

    /// Gives the file its name.
    pub fn finish(self) -> Result<()> {
        fs::rename(&self.partial, &self.path).map_err(|cause| Error::writing(&self.path, cause))
    }
}

impl Drop for ResponsesFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.partial);
    }
}

/// The line of a prompt's response number `sample`, with its `numbers` by name.
pub fn response_line(sequence: &Sequence, sample: usize, numbers: &[(&str, f64)]) -> Value {
    let prompt = &sequence.prompt;
    let mut line = json!({
        "version": VERSION, "row": prompt.row, "sample": sample, "prompt": prompt.content,
        "answer": prompt.answer, "response": sequence.text, "response_ids": sequence.ids,
        "finished": sequence.finished,
    });
    numbers.iter().for_each(|(name, number)| line[name] = (*number).into());
    if !sequence.turns.is_empty() {
        line["turns"] = json!(sequence.turns);
    }
    if !sequence.restarts.is_empty() {
        line["restarts"] = json!(sequence.restarts);
    }
    line
}

/// Deletes the responses of the evaluations from `step` on, which the run is to make again.
pub(crate) fn forget_from(run: &Path, step: u64) {
    let step_of = |name: &str| name.strip_prefix("step-")?.strip_suffix(".jsonl")?.parse().ok();
    for file in fs::read_dir(run.join(EVAL)).into_iter().flatten().flatten() {
        if file.file_name().to_str().and_then(step_of) >= Some(step) {
            let _ = fs::remove_file(file.path());
        }
    }
}

/// Deletes all that evaluations have left in the `run`.
pub(crate) fn remove(run: &Path) {
    forget_from(run, 0);
    let _ = fs::remove_file(run.join(START_EVALUATIONS));
    let _ = fs::remove_dir(run.join(EVAL));
}

/// Writes the figures of the evaluation that the `run` began with at `step`, after the earlier ones
/// of the run that it branched from.
pub(crate) fn write_start(
    run: &Path,
    step: u64,
    figures: &Metrics,
    origin: Option<&Path>,
) -> Result<()> {
    let inherited = origin.and_then(|run| fs::read_to_string(run.join(START_EVALUATIONS)).ok());
    let step_of = |line: &str| serde_json::from_str::<Value>(line).ok()?["step"].as_u64();
    let lines = inherited.iter().flat_map(|text| text.lines());
    let earlier = lines.filter(|line| step_of(line).is_some_and(|own| own < step));
    let own = Value::from(figures.clone()).to_string();
    let text: String = earlier.chain([own.as_str()]).flat_map(|line| [line, "\n"]).collect();
    write_atomically(&run.join(START_EVALUATIONS), text.as_bytes())
}
