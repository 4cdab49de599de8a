//! One WebSocket to an OpenEnv server, which holds one instance of its environment.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use rollgraph_error::{Error, Result};
use rollgraph_reward::Endpoint;
use serde_json::{Value, json};
use tungstenite::client::ClientRequestBuilder;
use tungstenite::stream::MaybeTlsStream;
use tungstenite::{Message, WebSocket};

/// How often an idle session reads, to answer the pings without which the server would close it.
const PING_POLL: Duration = Duration::from_millis(250);
/// How long the server gets to free a session's place.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The handle of a thread that owns the socket. Dropping it closes the session.
pub(super) struct Session {
    /// Each request, with how long its answer may take.
    requests: Sender<(Value, Duration)>,
    answers: Receiver<Result<Value>>,
    timeout: Duration,
}

struct Socket {
    socket: WebSocket<MaybeTlsStream<TcpStream>>,
    /// The socket's own stream, for its time-outs.
    stream: TcpStream,
}

impl Session {
    /// Connects to the server's `/ws`. Each answer may take `timeout`.
    pub(super) fn open(endpoint: &Endpoint, timeout: Duration) -> Result<Self> {
        let socket = Socket::connect(endpoint, timeout)?;
        let (requests, received) = mpsc::channel();
        let (sender, answers) = mpsc::channel();
        let thread = std::thread::Builder::new().name("openenv".into());
        thread.spawn(move || socket.serve(&received, &sender)).map_err(Error::run)?;
        Ok(Self { requests, answers, timeout })
    }

    /// The server's answer to a message. After a failure, the session is of no more use.
    pub(super) fn ask(&self, kind: &str, data: Value) -> Result<Value> {
        self.exchange(json!({"type": kind, "data": data}), self.timeout)
    }

    fn exchange(&self, request: Value, patience: Duration) -> Result<Value> {
        let _ = self.requests.send((request, patience));
        self.answers.recv().unwrap_or_else(|_| Err(Error::run("the connection is closed")))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The server answers by closing the socket, once the session's place is free.
        let _ = self.exchange(json!({"type": "close"}), CLOSE_TIMEOUT);
    }
}

impl Socket {
    fn connect(endpoint: &Endpoint, timeout: Duration) -> Result<Self> {
        let url = endpoint.url_with("ws");
        let addresses = url.socket_addrs(|| None).map_err(Error::run)?;
        let mut stream = Err(ErrorKind::NotFound.into());
        for address in addresses {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, timeout));
        }
        let stream = stream.map_err(Error::run)?;
        stream.set_read_timeout(Some(timeout)).map_err(Error::run)?;
        stream.set_write_timeout(Some(timeout)).map_err(Error::run)?;
        stream.set_nodelay(true).map_err(Error::run)?;
        let address = url.as_str().replacen("http", "ws", 1).parse().map_err(Error::run)?;
        let mut request = ClientRequestBuilder::new(address);
        if let Some(key) = endpoint.key()? {
            request = request.with_header("authorization", format!("Bearer {key}"));
        }
        let own = stream.try_clone().map_err(Error::run)?;
        let (socket, _) = tungstenite::client_tls(request, stream).map_err(Error::run)?;
        Ok(Self { socket, stream: own })
    }

    /// Answers `requests` until one fails.
    fn serve(mut self, requests: &Receiver<(Value, Duration)>, answers: &Sender<Result<Value>>) {
        loop {
            let answer = match requests.recv_timeout(PING_POLL) {
                Ok((request, patience)) => self.exchange(&request, patience),
                Err(RecvTimeoutError::Disconnected) => return,
                // A full server says so before it is asked anything.
                Err(RecvTimeoutError::Timeout) => match self.read(Duration::from_millis(1)) {
                    Ok(None) => continue,
                    Ok(Some(unasked)) => return drop(answers.send(Ok(unasked))),
                    Err(error) => Err(error),
                },
            };
            let has_failed = answer.is_err();
            if answers.send(answer).is_err() || has_failed {
                return;
            }
        }
    }

    fn exchange(&mut self, request: &Value, patience: Duration) -> Result<Value> {
        // If the server has closed the socket, what it said first is the better report.
        let _ = self.socket.send(Message::text(request.to_string()));
        self.read(patience)?.ok_or_else(|| {
            Error::run(format!("no answer came within {patience:?}"))
                .hint("raise `timeout` on this node")
        })
    }

    /// The next JSON message, if one comes within `patience`.
    fn read(&mut self, patience: Duration) -> Result<Option<Value>> {
        let deadline = Instant::now() + patience;
        let mut left = patience;
        while !left.is_zero() {
            self.stream.set_read_timeout(Some(left)).map_err(Error::run)?;
            match self.socket.read() {
                Ok(Message::Text(text)) => {
                    return serde_json::from_str(&text).map(Some).map_err(Error::run);
                }
                Ok(Message::Close(_)) => {
                    return Err(Error::run("the server closed the connection"));
                }
                Ok(_) => {
                    // This sends the answer to a ping at once.
                    let _ = self.socket.flush();
                }
                Err(tungstenite::Error::Io(cause))
                    if matches!(
                        cause.kind(),
                        ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted
                    ) => {}
                Err(cause) => return Err(Error::run(cause)),
            }
            left = deadline.saturating_duration_since(Instant::now());
        }
        Ok(None)
    }
}
