//! The `code` reward: 1 if a reply's Python passes its row's tests.

mod cases;

use rollgraph_error::Result;
use serde_json::json;

use crate::http::excerpt;
use crate::spec::Options;
use crate::{Limits, Reply, Reward, Sandbox, Score, Verdict, parallel, text};
use cases::Tests;

const HARNESS: &str = include_str!("harness.py");

/// The harness's exit status for tests that could not pass whatever the reply.
const BROKEN_TESTS: i32 = 3;

#[derive(Clone, Copy)]
pub(crate) struct Code {
    limits: Limits,
    workers: Option<usize>,
}

impl Code {
    pub(crate) fn new(options: &mut Options) -> Result<Self> {
        let default = Limits::default();
        let memory_mb = options.count("memory_mb", 64..=1 << 20)?;
        let output_mb = options.count("output_mb", 1..=1024)?;
        let limits = Limits {
            time: options.seconds("timeout")?.unwrap_or(default.time),
            memory_bytes: memory_mb.map_or(default.memory_bytes, |mb| (mb as u64) << 20),
            processes: options.count("processes", 2..=1024)?.unwrap_or(default.processes),
            output_bytes: output_mb.map_or(default.output_bytes, |mb| mb << 20),
            unisolated: options.flag("unisolated")?,
        };
        Ok(Self { limits, workers: options.count("workers", 1..=1024)? })
    }

    pub(crate) fn check(row: &Reply) -> Result<()> {
        Tests::of(row).map(drop)
    }

    pub(crate) fn start(self, threads: usize) -> Result<impl Reward + use<>> {
        let (sandbox, workers) = (Sandbox::new(self.limits)?, self.workers.unwrap_or(threads));
        Ok(move |replies: &[Reply]| parallel::map(replies, workers, |it| score(&sandbox, it)))
    }
}

fn score(sandbox: &Sandbox, reply: &Reply) -> Result<Score> {
    let (passed, verdict) = match Tests::of(reply)? {
        Tests::Calls { source, entry_point, stub } => {
            let code = program(reply.response, &entry_point, !stub.is_empty());
            let task =
                json!({"code": code, "tests": source, "entry_point": entry_point, "stub": stub});
            let outcome = sandbox.run(HARNESS, &task.to_string())?;
            if outcome.verdict == Verdict::Exited(BROKEN_TESTS) {
                let cause = excerpt(outcome.stderr.lines().last().unwrap_or(""));
                let place = reply.place;
                eprintln!("warning: the tests of {place} cannot run: {cause}; a reply is unscored");
                return Ok(Score::default());
            }
            (outcome.verdict == Verdict::Exited(0), outcome.verdict)
        }
        Tests::Streams(cases) => run_each(sandbox, program(reply.response, "", false), &cases)?,
    };
    let stopped = !matches!(verdict, Verdict::Exited(_));
    Ok(Score { value: Some(passed.into()), extras: vec![("stopped".into(), stopped.into())] })
}

fn run_each(sandbox: &Sandbox, code: &str, cases: &[(String, String)]) -> Result<(bool, Verdict)> {
    for (input, due) in cases {
        let outcome = sandbox.run(code, input)?;
        let [found, due] =
            [&outcome.stdout, due].map(|it| it.trim_end().lines().map(str::trim_end));
        if outcome.verdict != Verdict::Exited(0) || !found.eq(due) {
            return Ok((false, outcome.verdict));
        }
    }
    Ok((!code.trim().is_empty(), Verdict::Exited(0)))
}

/// The last block of Python, by preference one that defines the entry point, or else any function:
/// examples of use tend to follow the solution.
fn program<'a>(response: &'a str, entry_point: &str, continues_stub: bool) -> &'a str {
    let text = text::conclusion(response);
    let mut blocks = text::code_blocks(text);
    blocks.retain(|(language, _)| regex!("(?i)^(?:py(?:thon)?3?)?$").is_match(language));
    let opening = format!("def {entry_point}");
    let rank = |(language, code): &&(&str, &str)| {
        (code.contains(&opening), code.contains("input(") || !language.is_empty())
    };
    if let Some((_, code)) = blocks.iter().max_by_key(rank) {
        return code;
    }
    // A reply may close the fence that its prompt opened, or leave its own open.
    let Some(fence) = regex!(r"(?m)^```\w*[ \t\r]*$").find(text) else { return text };
    let (before, after) = (&text[..fence.start()], &text[fence.end()..]);
    let is_code = continues_stub || regex!(r"(?m)^(?:def|class|import) |print\(").is_match(before);
    if is_code && fence.as_str().trim() == "```" { before } else { after }
}
