//! Rewards that a server gives: plain HTTP, and a judge behind an OpenAI-compatible endpoint.

use rollgraph_error::{Error, Result};
use serde_json::{Value, json};

use crate::http::excerpt;
use crate::{HttpClient, HttpFailure, Reply, Reward, Rubric, Score};

/// Posts each reply with its row.
pub(crate) struct Service(pub HttpClient);

impl Reward for Service {
    fn score(&mut self, replies: &[Reply], _step: usize) -> Result<Vec<Score>> {
        let body = |reply: &Reply| {
            let Reply { prompt, response, answer, fields, .. } = reply;
            json!({"prompt": prompt, "response": response, "answer": answer, "row": fields})
        };
        settle(replies, self.0.post_all("", replies.iter().map(body).collect()), |answer| {
            read_score(answer).ok_or_else(|| {
                format!("the server sent no `reward`: {}", excerpt(&answer.to_string()))
            })
        })
    }
}

/// A number, a bool or null: alone, or as `reward` or `score` beside other numbers to log.
fn read_score(answer: &Value) -> Option<Score> {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    let main = ["reward", "score"].into_iter().find(|key| answer.get(key).is_some());
    let value = main.map_or(answer, |key| &answer[key]);
    let others = answer.as_object().into_iter().flatten().filter(|(key, _)| Some(&***key) != main);
    Some(Score {
        value: if value.is_null() { None } else { Some(number(value)?) },
        extras: others.filter_map(|(key, value)| Some((key.clone(), number(value)?))).collect(),
    })
}

pub(crate) struct RemoteJudge {
    pub client: HttpClient,
    pub model: String,
    pub rubric: Rubric,
    pub max_tokens: Option<usize>,
}

impl RemoteJudge {
    pub(crate) const PATH: &str = "/chat/completions";
}

impl Reward for RemoteJudge {
    fn score(&mut self, replies: &[Reply], _step: usize) -> Result<Vec<Score>> {
        let body = |reply: &Reply| {
            let messages = json!([{"role": "user", "content": self.rubric.ask(reply)?}]);
            let mut body = json!({"model": self.model, "messages": messages, "temperature": 0});
            self.max_tokens.into_iter().for_each(|tokens| body["max_tokens"] = tokens.into());
            Ok(body)
        };
        let bodies = replies.iter().map(body).collect::<Result<_>>()?;
        settle(replies, self.client.post_all(Self::PATH, bodies), |answer| {
            let text = answer["choices"][0]["message"]["content"].as_str();
            text.and_then(|text| self.rubric.verdict(text)).map(Score::from).ok_or_else(|| {
                let said = text.map_or_else(|| answer.to_string(), str::to_owned);
                format!("the judge gave no verdict: {}", excerpt(&said))
            })
        })
    }
}

/// A fatal failure is an error. Any other leaves its reply unscored, with one warning for all.
fn settle(
    replies: &[Reply],
    answers: Vec<Result<Value, HttpFailure>>,
    read: impl Fn(&Value) -> Result<Score, String>,
) -> Result<Vec<Score>> {
    let (mut scores, mut lost) = (Vec::new(), Vec::new());
    for (reply, answer) in replies.iter().zip(answers) {
        let score = match answer {
            Ok(answer) => read(&answer).map_err(Error::run),
            Err(HttpFailure { error, fatal: true }) => return Err(error),
            Err(HttpFailure { error, .. }) => Err(error),
        };
        scores.push(score.unwrap_or_else(|error| {
            lost.push(error.at(reply.place));
            Score::default()
        }));
    }
    if let Some(first) = lost.first() {
        let (lost, of) = (lost.len(), replies.len());
        eprintln!("warning: {lost} of {of} replies are left unscored; first, {first}");
    }
    Ok(scores)
}
