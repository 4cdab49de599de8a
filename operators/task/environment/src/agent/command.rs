//! An agent in any language: a command that is run once for each episode.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use rollgraph_error::{Error, Result};
use rollgraph_reward::Watchdog;
use serde_json::Value;

use super::{AgentScore, AgentTask, Report, lock, no_proxy};

/// A longer line of output is taken as several.
const LINE_BYTES_MAX: u64 = 1 << 16;

/// The command's process group, which is killed as soon as any holder is dropped.
#[derive(Clone)]
pub(super) struct ProcessGroup(Arc<Mutex<Option<Watchdog>>>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        drop(lock(&self.0).take());
    }
}

/// Runs `command` in a shell, with the row on its stdin.
pub(super) fn play(command: &str, task: AgentTask, report: Report) -> Result<ProcessGroup> {
    let start = || -> io::Result<_> {
        let watchdog = Watchdog::spawn()?;
        let child = Command::new("/bin/sh")
            .args(["-c", command])
            .env("OPENAI_BASE_URL", task.base_url)
            .env("OPENAI_API_KEY", task.api_key)
            .envs(["NO_PROXY", "no_proxy"].map(|name| (name, no_proxy())))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(watchdog.group())
            .spawn()?;
        let group = ProcessGroup(Arc::new(Mutex::new(Some(watchdog))));
        let own = group.clone();
        let row = format!("{}\n", Value::from(task.row.clone()));
        let thread = std::thread::Builder::new().name("agent".into());
        thread.spawn(move || report(finish(child, &row, own)))?;
        Ok(group)
    };
    start().map_err(|cause| {
        Error::run(format!("cannot start the agent's command: {cause}"))
            .hint("lower `max_replies` on this node")
    })
}

/// Gives `child` its `row`, waits for it and reads its result.
fn finish(mut child: Child, row: &str, group: ProcessGroup) -> Result<AgentScore> {
    let mut stdin = child.stdin.take().expect("stdin is piped");
    let stdout = child.stdout.take().expect("stdout is piped");
    let (status, line) = std::thread::scope(|scope| -> io::Result<_> {
        // Held here, so that a failure to start one thread frees the other from its pipe.
        let group = group;
        // An agent need not read its row.
        let write = move || drop(stdin.write_all(row.as_bytes()));
        std::thread::Builder::new().spawn_scoped(scope, write)?;
        let reader = std::thread::Builder::new().spawn_scoped(scope, || last_line(stdout))?;
        let status = child.wait()?;
        // What the agent has left running would hold its stdout open.
        drop(group);
        Ok((status, reader.join().unwrap_or_default()))
    })
    .map_err(|cause| Error::run(format!("cannot wait for the agent's command: {cause}")))?;
    if !status.success() {
        return Err(Error::run(format!("the agent's command failed, with {status}")));
    }
    let line = String::from_utf8_lossy(&line);
    let result = serde_json::from_str(&line).map_err(|_| {
        let shown: String = line.trim().chars().take(200).collect();
        Error::run(format!(
            "the last line that the agent's command printed is no reward: {shown:?}"
        ))
        .hint("print the reward last, as JSON")
    })?;
    AgentScore::of(&result)
}

/// The last line of `output` that is not blank. The lines before it go to stderr.
fn last_line(output: impl Read) -> Vec<u8> {
    let mut output = BufReader::new(output);
    let mut last = Vec::new();
    loop {
        let mut line = Vec::new();
        if output.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut line).unwrap_or(0) == 0 {
            return last;
        }
        if !line.trim_ascii().is_empty() {
            let _ = io::stderr().write_all(&std::mem::replace(&mut last, line));
        }
    }
}
