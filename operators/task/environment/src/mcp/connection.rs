//! A session with an MCP server, over stdio or streamable HTTP, in whichever revision it speaks.

use std::fmt::{self, Display};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, ClientCapabilities, ClientConfig, Implementation, ProtocolVersion,
};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, RunningService};
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{IntoTransport, StreamableHttpClientTransport};
use rmcp::{RoleClient, ServiceError};
use rollgraph_error::{Error, Result};
use rollgraph_reward::{Endpoint, HttpOptions, Watchdog, root_cause};
use serde_json::{Map, Value};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

/// Starting a server takes longer than a call should: `npx` and `uvx` first install it.
pub(super) const START_TIMEOUT_MIN: Duration = Duration::from_secs(120);
/// How long a server gets to end its session.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Where an MCP server is.
#[derive(Clone)]
pub(crate) enum McpServer {
    /// A shell command that serves on its stdin and stdout.
    Command(String),
    Http(Endpoint),
}

impl McpServer {
    /// Reads what follows `mcp:`. Up to `concurrency` calls may be in progress at once.
    pub(crate) fn parse(argument: &str, concurrency: usize) -> Result<Self> {
        let argument = argument.trim();
        if argument.is_empty() {
            return Err(
                Error::input("`mcp` needs a server").hint("write `mcp:COMMAND` or `mcp:URL`")
            );
        }
        let word = argument.split_whitespace().next().unwrap_or_default();
        if word.contains("://") {
            let options = HttpOptions { concurrency, ..HttpOptions::default() };
            return Endpoint::parse(argument, options).map(Self::Http);
        }
        Ok(Self::Command(argument.into()))
    }
}

impl Display for McpServer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Command(command) => write!(formatter, "the MCP server `{command}`"),
            Self::Http(endpoint) => write!(formatter, "the MCP server at {}", endpoint.url()),
        }
    }
}

/// Why a call has no result.
pub(super) enum CallFailure {
    /// The server refused the call or took too long, and goes on.
    Call(Error),
    /// The server has exited, or cannot be reached.
    Lost,
}

type Session = RunningService<RoleClient, ClientConfig>;

pub(super) struct Connection {
    session: Session,
    /// `None` only while the connection is dropped.
    runtime: Option<Runtime>,
    is_lost: AtomicBool,
    _process: Option<ServerProcess>,
}

/// A server that we started. It and its own children end when this is dropped, or when we die.
struct ServerProcess {
    child: Child,
    _watchdog: Watchdog,
}

impl Connection {
    /// Starts or contacts `server`. Gives its tools too.
    pub(super) fn open(server: &McpServer, call_time: Duration) -> Result<(Self, Vec<Value>)> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(Error::run)?;
        let mut process = None;
        let opening = async {
            let session = match server {
                McpServer::Command(command) => {
                    let child = &mut process.insert(ServerProcess::spawn(command)?).child;
                    let stdout = ChildStdout::from_std(child.stdout.take().expect("it is piped"));
                    let stdin = ChildStdin::from_std(child.stdin.take().expect("it is piped"));
                    handshake((stdout.map_err(Error::run)?, stdin.map_err(Error::run)?)).await
                }
                McpServer::Http(endpoint) => {
                    let config =
                        StreamableHttpClientTransportConfig::with_uri(endpoint.url().as_str())
                            .max_concurrent_requests(endpoint.concurrency());
                    handshake(StreamableHttpClientTransport::with_client(
                        endpoint.client()?,
                        config,
                    ))
                    .await
                }
            }?;
            let tools =
                session.list_all_tools().await.map_err(|cause| Error::input(root_cause(&cause)))?;
            let tools = tools.iter().map(|tool| serde_json::to_value(tool).map_err(Error::run));
            Ok((session, tools.collect::<Result<_>>()?))
        };
        let patience = call_time.max(START_TIMEOUT_MIN);
        let opened: Result<_> = runtime.block_on(async {
            let silent = |_| Error::input(format!("no answer came within {patience:?}"));
            timeout(patience, opening).await.map_err(silent)?
        });
        match opened {
            Ok((session, tools)) => {
                let runtime = Some(runtime);
                Ok((Self { session, runtime, is_lost: false.into(), _process: process }, tools))
            }
            Err(error) => {
                runtime.shutdown_background();
                let (cause, hint) = match server {
                    McpServer::Command(_) => (
                        error.to_string(),
                        "see that the command runs in a shell, and serves MCP on stdio",
                    ),
                    McpServer::Http(endpoint) => (
                        endpoint.hide_key(&error.to_string()),
                        "give the address of its streamable HTTP transport, which often ends in `/mcp`",
                    ),
                };
                Err(Error::input(format!("cannot use {server}: {cause}")).hint(hint))
            }
        }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed) || self.session.is_transport_closed()
    }

    /// The result of a call, in MCP's JSON. A call that times out is cancelled on the server.
    pub(super) fn call(
        &self,
        tool: &str,
        arguments: &Map<String, Value>,
        patience: Duration,
    ) -> Result<Value, CallFailure> {
        let request = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments.clone());
        let runtime = self.runtime.as_ref().expect("the runtime is taken only on drop");
        let answer =
            runtime.block_on(async { timeout(patience, self.session.call_tool(request)).await });
        let error = match answer {
            Ok(Ok(result)) => return Ok(serde_json::to_value(result).unwrap_or_default()),
            Ok(Err(ServiceError::TransportClosed | ServiceError::TransportSend(_))) => {
                self.is_lost.store(true, Ordering::Relaxed);
                return Err(CallFailure::Lost);
            }
            Ok(Err(ServiceError::McpError(refusal))) => Error::run(refusal.message),
            Ok(Err(cause)) => Error::run(root_cause(&cause)),
            Err(_) => Error::run(format!("no answer came within {patience:?}"))
                .hint("raise `timeout` on this node"),
        };
        Err(CallFailure::Call(error))
    }
}

/// Probes for the stateless revision, and falls back to `initialize`.
async fn handshake<E, A>(transport: impl IntoTransport<RoleClient, E, A>) -> Result<Session>
where
    E: std::error::Error + Send + Sync + 'static,
{
    let client = Implementation::new("rollgraph", env!("CARGO_PKG_VERSION"));
    let lifecycle = ClientLifecycleMode::Auto {
        preferred_versions: vec![ProtocolVersion::LATEST],
        legacy_version: Some(ProtocolVersion::LATEST_WITH_INITIALIZE),
    };
    let config = ClientConfig::new(ClientCapabilities::default(), client);
    let session = config.serve_with_lifecycle(transport, lifecycle).await;
    session.map_err(|cause| Error::input(root_cause(&cause)))
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        // Another thread waits, since this one may be within another runtime.
        let close = || runtime.block_on(self.session.close_with_timeout(CLOSE_TIMEOUT)).is_ok();
        std::thread::scope(|scope| drop(scope.spawn(close)));
        runtime.shutdown_background();
    }
}

impl ServerProcess {
    fn spawn(command: &str) -> Result<Self> {
        let watchdog = Watchdog::spawn().map_err(Error::run)?;
        let child = Command::new("/bin/sh")
            .args(["-c", command])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(watchdog.group())
            .spawn();
        Ok(Self { child: child.map_err(Error::run)?, _watchdog: watchdog })
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
