//! Starting Python, and making sure that it ends.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rollgraph_error::{Error, Result};

/// Takes the number of modules, each module's name and source, and the program's source off the
/// arguments. With `-c`, a file in the working folder could shadow the standard library.
const BOOTSTRAP: &str = "\
import sys
sys.path[:] = [entry for entry in sys.path if entry]
for _ in range(int(sys.argv.pop(1))):
    _module = type(sys)(sys.argv.pop(1))
    sys.modules[_module.__name__] = _module
    exec(sys.argv.pop(1), vars(_module))
exec(sys.argv.pop(1))";

const SHARED: (&str, &str) = ("rollgraph_child", include_str!("rollgraph_child.py"));

/// Whether a signal that asks a whole job to stop has ended a child, which is no fault of its code.
/// `rollgraph_child.py` has the same list.
pub(crate) fn was_told_to_stop(status: ExitStatus) -> bool {
    let signals =
        [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU];
    status.signal().is_some_and(|signal| signals.contains(&signal))
}

/// A Python program that serves this one, unconfined. It ends, with its children, when dropped or
/// when this process dies. What it prints goes to stderr.
pub struct PythonHost {
    /// The interpreter's process.
    pub child: Child,
    /// The interpreter's stdin, used in both directions: a socket pair, because pipes have no timeouts.
    pub channel: UnixStream,
    _watchdog: Watchdog,
}

impl PythonHost {
    /// Runs `source` with `arguments`.
    pub fn spawn(source: &str, arguments: &[&OsStr]) -> Result<Self> {
        Self::spawn_with(&[], source, arguments)
    }

    /// Runs `source` with `arguments`, and lets it import `modules`: each a name and its source.
    pub fn spawn_with(
        modules: &[(&str, &str)],
        source: &str,
        arguments: &[&OsStr],
    ) -> Result<Self> {
        let modules = [&[SHARED], modules].concat();
        let watchdog = Watchdog::spawn()
            .map_err(|cause| Error::run(format!("cannot run /bin/sh to watch Python: {cause}")))?;
        let (child, channel) = spawn_python(|interpreter| {
            let (ours, theirs) = UnixStream::pair()?;
            let child = Command::new(interpreter)
                .args(["-u", "-c", BOOTSTRAP, &modules.len().to_string()])
                .args(modules.iter().flat_map(|(name, source)| [name, source]))
                .arg(source)
                .args(arguments)
                .stdin(OwnedFd::from(theirs))
                .stdout(io::stderr())
                .process_group(watchdog.group())
                .spawn()?;
            Ok((child, ours))
        })?;
        Ok(Self { child, channel, _watchdog: watchdog })
    }

    /// Writes `message` as a line of JSON, which the process must take within `timeout`.
    pub fn send(&self, message: &serde_json::Value, timeout: Duration) -> io::Result<()> {
        self.channel.set_write_timeout(Some(timeout))?;
        (&self.channel).write_all(format!("{message}\n").as_bytes())
    }

    /// What the process says, until it ends or is silent for `timeout`.
    pub fn lines(&self, timeout: Duration) -> impl Iterator<Item = String> {
        let _ = self.channel.set_read_timeout(Some(timeout));
        BufReader::new(&self.channel).lines().map_while(Result::ok)
    }
}

impl Drop for PythonHost {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Tries `spawn` with `ROLLGRAPH_PYTHON`, or else with the usual names of the interpreter.
pub(crate) fn spawn_python<T>(spawn: impl Fn(&OsStr) -> io::Result<T>) -> Result<T> {
    let interpreters: Vec<OsString> = match std::env::var_os("ROLLGRAPH_PYTHON") {
        Some(chosen) if !chosen.is_empty() => vec![chosen],
        _ => vec!["python3".into(), "python".into()],
    };
    let mut causes = Vec::new();
    for interpreter in &interpreters {
        match spawn(interpreter) {
            Ok(spawned) => return Ok(spawned),
            Err(cause) => causes.push(format!("`{}`: {cause}", interpreter.display())),
        }
    }
    Err(Error::input(format!("cannot run Python: {}", causes.join("; ")))
        .hint("install Python 3, or set ROLLGRAPH_PYTHON to the path of an interpreter"))
}

/// A shell that leads a child's process group, and kills the group when its stdin closes.
///
/// The kernel closes that pipe however we die. A thread inside Python could be starved by a call
/// that holds the interpreter's lock, and a parent-death signal would miss Python's own children.
pub struct Watchdog(Child);

impl Watchdog {
    /// Starts the shell.
    pub fn spawn() -> io::Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT TERM USR1 USR2 XCPU; read -r line; kill -s KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
    }

    /// The process group to start the child in.
    pub fn group(&self) -> i32 {
        self.0.id().cast_signed()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Waiting closes its stdin first.
        let _ = self.0.wait();
    }
}
