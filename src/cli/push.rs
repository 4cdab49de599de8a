//! The `push` command, and `run --push-to-hub`. The hub's own Python client uploads, in a process of
//! its own.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use clap::Args;
use rollgraph_error::{Error, Result, say};
use rollgraph_pretrained::ADAPTER_CONFIG;
use rollgraph_reward::PythonHost;
use rollgraph_runtime::{Registry, resolve_model};
use serde_json::{Value, json};

use crate::cli::print;

/// How long Python may take to start and to import the client.
const START_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Args)]
pub(crate) struct PushArgs {
    /// A model's or an adapter's folder, or the folder of a run
    model: String,
    /// The repository on the hub, which is created if need be
    #[arg(value_name = "OWNER/NAME")]
    repository: String,
    /// Make a new repository public; one that exists stays as it is
    #[arg(long)]
    public: bool,
}

pub(crate) fn push(arguments: &PushArgs, registry: &Registry) -> Result<()> {
    let target = HubTarget::new(&arguments.repository, arguments.public)?;
    let model = resolve_model(&arguments.model, registry)?;
    print(&format!("{}\n", target.push(Path::new(&model))?))
}

/// Pushes the `model` that a run has just exported.
pub(crate) fn after_run(target: &HubTarget, model: &Path) -> Result<()> {
    let address = target.push(model).map_err(|error| {
        error.context("the run has finished and its model is saved").hint(format!(
            "to try again, run `rollgraph push {} {}`",
            model.display(),
            target.repository
        ))
    })?;
    say!("pushed: {address}");
    Ok(())
}

/// A model repository on the hub, and the process that will upload to it.
pub(crate) struct HubTarget {
    repository: String,
    is_public: bool,
    host: PythonHost,
}

impl HubTarget {
    /// Checks the name `OWNER/NAME`, and that there are a client and a token. Asks the hub nothing.
    /// `is_public` applies only if the repository has yet to be created.
    pub(crate) fn new(repository: &str, is_public: bool) -> Result<Self> {
        let host = PythonHost::spawn(include_str!("push.py"), &[OsStr::new(repository)])?;
        let target = Self { repository: repository.to_owned(), is_public, host };
        target.answer(START_TIMEOUT, Error::input)?;
        Ok(target)
    }

    /// Uploads the files of `folder` that are not hidden. Returns the repository's address.
    fn push(&self, folder: &Path) -> Result<String> {
        if !["config.json", ADAPTER_CONFIG].iter().any(|name| folder.join(name).is_file()) {
            return Err(Error::input(format!("{} holds no model", folder.display()))
                .hint("name a run's folder, or one with config.json or adapter_config.json"));
        }
        say!("uploading {} to {}", folder.display(), self.repository);
        let request = json!({"folder": folder.to_string_lossy(), "is_public": self.is_public});
        self.host.send(&request, START_TIMEOUT).map_err(Error::run)?;
        // The client sets the upload's deadline, by its size. This only bounds a process that hangs whole.
        let answer = self.answer(Duration::from_secs(24 * 3600), Error::run)?;
        Ok(answer["address"].as_str().unwrap_or_default().to_owned())
    }

    /// The process's next line. If that names a cause of failure, `fault` makes an error of it.
    fn answer(&self, timeout: Duration, fault: fn(String) -> Error) -> Result<Value> {
        let failed = |cause: &str| fault(format!("cannot push to `{}`: {cause}", self.repository));
        let line = self.host.lines(timeout).next();
        let answer: Option<Value> = line.and_then(|line| serde_json::from_str(&line).ok());
        let answer = answer
            .ok_or_else(|| failed("Python gives no answer").hint("check ROLLGRAPH_PYTHON"))?;
        match answer["cause"].as_str() {
            Some(cause) => Err(failed(cause).hint(answer["hint"].as_str().unwrap_or_default())),
            None => Ok(answer),
        }
    }
}
