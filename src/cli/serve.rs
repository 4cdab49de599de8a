//! The `serve` command: a small graph whose steps answer HTTP requests.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use clap::Args;
use rollgraph_endpoint::Endpoint;
use rollgraph_error::{Error, Result, say};
use rollgraph_graph::{Graph, Output, Signature};
use rollgraph_operators::{Listening, add_server};
use rollgraph_runtime::{Context, Prompt, Registry, Session, Settings};

use crate::cli::arguments::JobFlags;
use crate::cli::job::DeviceUse;
use crate::cli::{print, printable, signals};

/// The params of every graph that a server reads too.
const IN_USE: [&str; 3] = ["chat_template", "revision", "quantize"];

#[derive(Args)]
#[command(mut_args = |arg| match arg.get_id().as_str() {
    "model" => arg.required(true),
    "data" | "reward" | "seed" => arg.hide(true),
    _ => arg,
})]
pub(crate) struct ServeArgs {
    #[command(flatten)]
    flags: JobFlags,
    /// The address to listen on; any but loopback needs --api-key-env
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value = "8000", help_heading = "Server")]
    port: u16,
    /// The environment variable that holds the key which requests must bring
    #[arg(long, value_name = "NAME", help_heading = "Server")]
    api_key_env: Option<String>,
    /// The name by which requests ask for the model [default: what --model says]
    #[arg(long, value_name = "NAME", help_heading = "Server")]
    served_model_name: Option<String>,
}

pub(crate) fn serve(arguments: &ServeArgs, registry: &Registry) -> Result<()> {
    let flags = &arguments.flags;
    arguments.refuse_idle_flags()?;
    let api_key = arguments.api_key()?;
    let address = arguments.address(api_key.is_some())?;

    let listening = Arc::new(OnceLock::new());
    let mut registry = registry.clone();
    add_server(&mut registry, Arc::clone(&listening));
    let source = Signature::new("tick", "Gives a prompt that is never read, so that a step runs");
    registry.add(source.output(Output::prompts("prompt", "An empty prompt")), |_| {
        Ok(|context: &mut Context| context.put_prompts("prompt", vec![Prompt::default()]))
    });
    let graph = Graph::from_toml(include_str!("serve.toml"), "serve (built in)")?;
    let job = flags.job(graph, Settings::default(), &registry, DeviceUse::Opened)?;
    let job = job.on_one_replica()?;
    let stop = Arc::new(AtomicBool::new(false));
    if job.settings().is_follower() {
        // A signal to the whole job is answered by rank 0, which then ends the others.
        signals::request_quiet_stop(&stop);
        return job.follow();
    }

    allow_many_connections();
    // Before the weights load, so that a port in use is reported at once.
    let listener = Endpoint::listen(address).map_err(|cause| {
        Error::input(format!("cannot listen on {address}: {cause}"))
            .hint("choose another `--host` or `--port`; `--port 0` takes a free one")
    })?;
    let base_url = Endpoint::base_url_at(listener.local_addr().map_err(Error::run)?);
    let model_name =
        arguments.served_model_name.clone().or(flags.model.clone()).unwrap_or_default();
    let shown_name = printable(&model_name);
    listening.get_or_init(|| Listening { listener, api_key, model_name });
    let mut session = Session::start(job, &std::env::temp_dir())?;
    signals::request_quiet_stop(&stop);
    // The first step finds out whether the endpoint can start.
    session.step_unread()?;
    print(&format!("{base_url}\n"))?;
    say!("serving {shown_name}; Ctrl-C stops");
    while !stop.load(Ordering::SeqCst) {
        session.step_unread()?;
    }
    Ok(())
}

/// Raises the limit on open files as far as it may be. The usual 1,024 would let idle connections
/// keep new clients out.
#[allow(unsafe_code)]
fn allow_many_connections() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a live `rlimit`, and a failure changes nothing.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

impl ServeArgs {
    fn refuse_idle_flags(&self) -> Result<()> {
        let JobFlags { data, reward, seed, set, .. } = &self.flags;
        let given =
            [("data", data.is_some()), ("reward", reward.is_some()), ("seed", seed.is_some())];
        if let Some((name, _)) = given.iter().find(|(_, is_given)| *is_given) {
            return Err(
                Error::input(format!("`serve` has no use for `--{name}`")).hint("leave it out")
            );
        }
        let mut names = set.iter().filter_map(|assignment| Some(assignment.split_once('=')?.0));
        if let Some(path) = names.find(|name| name.contains('.')) {
            return Err(Error::input(format!("`serve` has no use for `--set {path}`"))
                .hint("set one of its params, such as `max_replies`"));
        }
        self.flags.refuse_training_params("serve", &IN_USE)
    }

    fn api_key(&self) -> Result<Option<String>> {
        let Some(name) = &self.api_key_env else { return Ok(None) };
        // The name is not repeated, in case it is the key itself.
        let key = std::env::var(name).unwrap_or_default().trim().to_owned();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::input("the variable that `--api-key-env` names holds no key").hint(
                "export it with a key of ASCII letters, digits and signs, and give its name",
            ));
        }
        Ok(Some(key))
    }

    /// Where to listen, which must be loopback unless the server `has_key`.
    fn address(&self, has_key: bool) -> Result<SocketAddr> {
        let host = self.host.trim_matches(['[', ']']);
        let unknown = || Error::input(format!("`--host {host}` is no address of this machine"));
        let found = (host, self.port).to_socket_addrs().map_err(|_| unknown())?;
        let address = found.min_by_key(SocketAddr::is_ipv6).ok_or_else(unknown)?;
        if !has_key && !address.ip().to_canonical().is_loopback() {
            return Err(Error::input(format!(
                "other machines can reach {host}, so it needs a key"
            ))
            .hint("put one in an environment variable, and name that with `--api-key-env`"));
        }
        Ok(address)
    }
}
