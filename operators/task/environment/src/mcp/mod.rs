//! The tools of an MCP server. One connection serves all of a replica's episodes.

mod connection;
pub(crate) mod content;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rollgraph_error::{Error, Result, warn};
use serde_json::{Map, Value};

pub(crate) use self::connection::McpServer;
use self::connection::{CallFailure, Connection, START_TIMEOUT_MIN};
use crate::{Environment, Episode, Opening, Outcome, Task};

/// Lost connections, with no call answered in between, that show the server itself to be broken.
const LOSSES_MAX: usize = 5;

#[derive(Clone)]
pub(crate) struct McpEnvironment(Arc<Client>);

struct Client {
    server: McpServer,
    timeout: Duration,
    /// The tools that the server listed first. They stay the same for the whole run.
    tools: Vec<Value>,
    state: Mutex<ClientState>,
}

struct ClientState {
    connection: Arc<Connection>,
    /// The connections that were lost since a call was last answered.
    losses: usize,
}

impl McpEnvironment {
    /// Starts or contacts `server`, and lists its tools.
    pub(crate) fn start(server: McpServer, timeout: Duration) -> Result<Self> {
        let (connection, tools) = Connection::open(&server, timeout)?;
        if tools.is_empty() {
            return Err(Error::input(format!("{server} has no tools"))
                .hint("episodes use only a server's tools, not its prompts or resources"));
        }
        let tools = tools.iter().map(content::declared).collect();
        let state = Mutex::new(ClientState { connection: Arc::new(connection), losses: 0 });
        Ok(Self(Arc::new(Client { server, timeout, tools, state })))
    }
}

impl Client {
    /// A connection that works, which is a new one after a loss.
    fn connection(&self) -> Result<Arc<Connection>> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.connection.is_lost() {
            let server = &self.server;
            state.losses += 1;
            if state.losses >= LOSSES_MAX {
                return Err(Error::run(format!("{server} was lost {LOSSES_MAX} times in a row"))
                    .hint("see the server's own output, and try it on this row alone"));
            }
            warn!("{server} was lost; episodes whose calls were running are left unscored");
            state.connection = Arc::new(Connection::open(server, self.timeout)?.0);
        }
        Ok(Arc::clone(&state.connection))
    }
}

impl Environment for McpEnvironment {
    fn reset(&self, _task: &Task) -> Result<(Box<dyn Episode>, Opening)> {
        self.0.connection()?;
        Ok((Box::new(self.clone()), Opening::new("", self.0.tools.clone())))
    }

    fn has_goal(&self) -> bool {
        false
    }

    fn restart_time(&self) -> Duration {
        self.0.timeout.max(START_TIMEOUT_MIN) * LOSSES_MAX as u32
    }
}

impl Episode for McpEnvironment {
    fn call(&mut self, tool: &str, arguments: &Map<String, Value>) -> Result<Outcome> {
        // The next episode's `reset` reports a server that stays away.
        let Ok(connection) = self.0.connection() else { return Ok(Outcome::unscored()) };
        let result = match connection.call(tool, arguments, self.0.timeout) {
            Ok(result) => Ok(content::outcome(&result)),
            Err(CallFailure::Call(error)) => Err(error),
            Err(CallFailure::Lost) => return Ok(Outcome::unscored()),
        };
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner).losses = 0;
        result
    }
}
