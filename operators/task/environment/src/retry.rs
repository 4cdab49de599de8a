//! Any task with a rule for its answer, as an environment that says only "try again".

use std::sync::{Arc, Mutex, PoisonError};

use rollgraph_error::Result;
use rollgraph_reward::{Recipe, Response};

use crate::{Environment, Episode, Opening, Outcome, Task};

pub(crate) struct Retry(pub(crate) Arc<Mutex<Recipe>>);

struct Attempts {
    reward: Arc<Mutex<Recipe>>,
    task: Task,
}

fn response<'a>(Task { prompt, answer, row, place, .. }: &'a Task, text: &'a str) -> Response<'a> {
    let answer = Some(answer).filter(|answer| !answer.is_null());
    Response { prompt, text, token_ids: &[], answer, fields: row, place, group: 0 }
}

impl Environment for Retry {
    fn reset(&self, task: &Task) -> Result<(Box<dyn Episode>, Opening)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).check(&response(task, ""))?;
        let attempts = Attempts { reward: Arc::clone(&self.0), task: task.clone() };
        Ok((Box::new(attempts), Opening::default()))
    }
}

impl Episode for Attempts {
    fn step(&mut self, text: &str) -> Result<Outcome> {
        let mut reward = self.reward.lock().unwrap_or_else(PoisonError::into_inner);
        let scores = reward.score(&[response(&self.task, text)], 0, |_, _| Ok(Vec::new()));
        // The model must not read why a checker failed: the cause may quote the answer.
        let mut outcome = match scores.ok().and_then(|scores| scores.first()?.value) {
            None => Outcome::unscored(),
            Some(score) if score >= 1.0 => Outcome::new("That is right.").paying(1.0).ending(true),
            Some(_) => Outcome::new("That is not right. Try again."),
        };
        outcome.invalid = text.trim().is_empty();
        let answer = text.rsplit_once("<answer>").map_or(text, |(_, rest)| rest);
        let answer = answer.split_once("</answer>").map_or(answer, |(answer, _)| answer);
        outcome.action = Some(answer.to_lowercase().split_whitespace().collect());
        Ok(outcome)
    }
}
