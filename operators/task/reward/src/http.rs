//! JSON over HTTP, with time-outs, retries, a limit on concurrency, and a key that is never shown.

use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use reqwest::header::{AUTHORIZATION, DATE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, StatusCode, Url, redirect};
use rollgraph_error::{Error, Result};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

use crate::spec::{self, TermOptions};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_MAX: Duration = Duration::from_secs(60);
/// A server that asks for a longer pause than this is not asked again.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(300);
/// Requests of one call that may run out of attempts in a row before the server counts as down, or
/// twice the concurrency if that is more.
const LOSSES_MAX: usize = 32;
const BODY_BYTES_MAX: usize = 16 << 20;

/// How an [`Endpoint`] is called.
#[derive(Clone, Debug, PartialEq)]
pub struct HttpOptions {
    /// The limit for one attempt, from connecting to the answer's last byte.
    pub timeout: Duration,
    /// Further attempts after a time-out, a lost connection, or status 408, 429 or 5xx.
    pub retries: usize,
    /// Requests in progress at once.
    pub concurrency: usize,
    /// The environment variable that holds a bearer token.
    pub key_env: Option<String>,
}

impl Default for HttpOptions {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(60), retries: 3, concurrency: 16, key_env: None }
    }
}

impl HttpOptions {
    pub(crate) fn read(options: &mut TermOptions) -> Result<Self> {
        let default = Self::default();
        Ok(Self {
            timeout: options.seconds("timeout")?.unwrap_or(default.timeout),
            retries: options.count("retries", 0..=100)?.unwrap_or(default.retries),
            concurrency: options.count("concurrency", 1..=4096)?.unwrap_or(default.concurrency),
            key_env: options.text("key_env").map(str::to_owned),
        })
    }
}

/// An address with no secret in it, so that it may be logged.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    url: Url,
    options: HttpOptions,
}

/// Why a request gave nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct HttpFailure {
    /// The error of the last attempt.
    pub error: Error,
    /// Every other request would fail too: the key or the address is wrong.
    pub fatal: bool,
}

/// Calls an [`Endpoint`]. Its methods block, and threads that share it share its limit.
pub struct HttpClient {
    shared: Arc<ClientState>,
    /// `None` only while the client is dropped.
    runtime: Option<Runtime>,
}

struct ClientState {
    endpoint: Endpoint,
    client: Client,
    key: Option<String>,
    permits: Semaphore,
}

/// How an attempt failed.
enum AttemptError {
    /// A retry may succeed, after the pause that the server asked for, if any.
    Transient(String, Option<Duration>),
    Final(HttpFailure),
}

impl Endpoint {
    /// Checks `url` and `options`, and contacts nothing.
    pub fn new(url: &str, options: HttpOptions) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            Error::input("the address is not valid").hint("write `http://HOST:PORT/PATH`")
        })?;
        let secret = regex!(r"(?i)(?:key|token|secret|password|auth|signature|^sig|^code)$");
        let has_user = !url.username().is_empty() || url.password().is_some();
        if has_user || url.query_pairs().any(|(name, _)| secret.is_match(&name)) {
            return Err(Error::input("the address holds a key, which would reach the run folder")
                .hint("put the key in an environment variable, and name that with `key_env`"));
        }
        if options.key_env.as_ref().is_some_and(|it| !regex!("^[A-Z_][A-Z0-9_]*$").is_match(it)) {
            return Err(Error::input("`key_env` must be a variable's name, in capitals")
                .hint("write `key_env=MY_KEY`, without `$`"));
        }
        Ok(Self { url, options })
    }

    /// Checks an endpoint that is written as an address or as `http(ADDRESS, key_env=NAME)`.
    pub fn parse(text: &str, options: HttpOptions) -> Result<Self> {
        if !regex!(r"^https?\(").is_match(text) {
            return Self::new(text, options);
        }
        let call = spec::call(text)?;
        let mut given = TermOptions::new(&call.options);
        let key_env = given.text("key_env").map(str::to_owned);
        given.finish()?;
        Self::new(&call.argument, HttpOptions { key_env, ..options })
    }

    /// The address.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// The address with `path` added.
    pub fn url_with(&self, path: &str) -> Url {
        let mut url = self.url.clone();
        if !path.is_empty() {
            let joined = [url.path().trim_end_matches('/'), path.trim_start_matches('/')].join("/");
            url.set_path(&joined);
        }
        url
    }

    /// How many requests may be in progress at once.
    pub fn concurrency(&self) -> usize {
        self.options.concurrency
    }

    /// The bearer token, if the endpoint has one. It is valid in a header.
    pub fn key(&self) -> Result<Option<String>> {
        let Some(name) = &self.options.key_env else { return Ok(None) };
        let key = std::env::var(name).unwrap_or_default().trim().to_owned();
        if key.is_empty() || HeaderValue::from_str(&key).is_err() {
            return Err(Error::input(format!("the environment variable {name} holds no key"))
                .hint("export it, on one line, for every process of the run"));
        }
        Ok(Some(key))
    }

    /// A server's `text` without the key, which servers echo in errors.
    pub fn hide_key(&self, text: &str) -> String {
        hidden(self.key().ok().flatten().as_deref(), text)
    }

    /// An HTTP client that sends the key, and has no time-out of its own.
    pub fn client(&self) -> Result<Client> {
        let mut headers = HeaderMap::new();
        if let Some(key) = self.key()? {
            let mut header = HeaderValue::from_str(&format!("Bearer {key}")).map_err(Error::run)?;
            header.set_sensitive(true);
            headers.insert(AUTHORIZATION, header);
        }
        // A redirect would take the responses, and perhaps the key, where the user did not say.
        let mut client =
            Client::builder().default_headers(headers).redirect(redirect::Policy::none());
        if regex!(r"^(?:localhost|127\.[0-9.]+|\[::1\])$")
            .is_match(self.url.host_str().unwrap_or(""))
        {
            client = client.no_proxy();
        }
        client.build().map_err(|cause| no_client(&cause))
    }

    /// Reads the key and makes a client. The first request opens the first connection.
    pub fn connect(&self) -> Result<HttpClient> {
        let client = self.client()?;
        let key = self.key()?;
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = Some(runtime.map_err(|cause| no_client(&cause))?);
        let permits = Semaphore::new(self.options.concurrency.clamp(1, Semaphore::MAX_PERMITS));
        let shared = Arc::new(ClientState { endpoint: self.clone(), client, key, permits });
        Ok(HttpClient { shared, runtime })
    }
}

impl HttpClient {
    /// Posts `body` to the address with `path` added, and returns the answer.
    pub fn post(&self, path: &str, body: &Value) -> Result<Value, HttpFailure> {
        self.post_all(path, vec![body.clone()]).remove(0)
    }

    /// Posts all of `bodies` at once, within the limit, and returns the answers in order. After a
    /// fatal failure, or once the server counts as down, the requests that are left fail alike.
    pub fn post_all(&self, path: &str, bodies: Vec<Value>) -> Vec<Result<Value, HttpFailure>> {
        self.send_all(path, bodies.into_iter().map(Some).collect())
    }

    /// Gets the JSON at the address with `path` added.
    pub fn get(&self, path: &str) -> Result<Value> {
        self.send_all(path, vec![None]).remove(0).map_err(|failure| failure.error)
    }

    /// Sends a POST for each of `bodies`, or a GET for `None`.
    fn send_all(&self, path: &str, bodies: Vec<Option<Value>>) -> Vec<Result<Value, HttpFailure>> {
        let url = self.shared.endpoint.url_with(path);
        let runtime = self.runtime.as_ref().expect("the runtime is taken only on drop");
        let (sender, receiver) = mpsc::channel();
        let spawn = |(index, body): (usize, Option<Value>)| {
            let shared = Arc::clone(&self.shared);
            let url = url.clone();
            let sender = sender.clone();
            runtime.spawn(async move { sender.send((index, shared.send(url, body, index).await)) })
        };
        let tasks: Vec<_> = bodies.into_iter().enumerate().map(spawn).collect();
        drop(sender);
        let mut answers = vec![None; tasks.len()];
        let mut rest = HttpFailure { error: Error::run("the request was dropped"), fatal: true };
        let losses_max = LOSSES_MAX.max(self.shared.endpoint.options.concurrency.saturating_mul(2));
        let mut losses = 0;
        for (index, answer) in receiver {
            losses =
                if matches!(answer, Err(AttemptError::Transient(..))) { losses + 1 } else { 0 };
            let answer = answer.map_err(|attempt_error| match attempt_error {
                AttemptError::Final(failure) => failure,
                AttemptError::Transient(cause, _) => {
                    HttpFailure { error: Error::run(format!("{url} {cause}")), fatal: false }
                }
            });
            match answer {
                Err(failure) if failure.fatal || losses >= losses_max => {
                    tasks.iter().for_each(|task| task.abort());
                    rest = failure;
                    break;
                }
                answer => answers[index] = Some(answer),
            }
        }
        answers.into_iter().map(|answer| answer.unwrap_or_else(|| Err(rest.clone()))).collect()
    }
}

impl Drop for HttpClient {
    fn drop(&mut self) {
        // A plain drop waits for name look-ups, and panics within another runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl ClientState {
    async fn send(
        &self,
        url: Url,
        body: Option<Value>,
        index: usize,
    ) -> Result<Value, AttemptError> {
        // A request keeps its permit while it pauses, so that a struggling server gets fewer.
        let _permit = self.permits.acquire().await;
        let mut attempts = 0;
        loop {
            attempts += 1;
            let (cause, asked) = match self.attempt(&url, body.as_ref()).await {
                Err(AttemptError::Transient(cause, asked)) => (cause, asked),
                settled => return settled,
            };
            if attempts > self.endpoint.options.retries {
                return Err(AttemptError::Transient(format!("{cause} (attempt {attempts})"), None));
            }
            let asked = asked.unwrap_or_default();
            if asked > RETRY_AFTER_MAX {
                let cause = format!("{cause} (it asks for a pause of {} s)", asked.as_secs());
                return Err(AttemptError::Transient(cause, None));
            }
            // Requests that failed together must not all come back together.
            let spread = 1.0 + (index as f64 * 0.618).fract() / 2.0;
            let pause = FIRST_PAUSE.mul_f64(spread * 2f64.powi(attempts.min(16) as i32 - 1));
            tokio::time::sleep(pause.min(PAUSE_MAX).max(asked)).await;
        }
    }

    async fn attempt(&self, url: &Url, body: Option<&Value>) -> Result<Value, AttemptError> {
        let lost = |cause: reqwest::Error| {
            let cause = match cause.is_timeout() {
                true => format!("gave no answer within {:?}", self.endpoint.options.timeout),
                false => format!("cannot be reached: {}", self.hide(&root_cause(&cause))),
            };
            AttemptError::Transient(cause, None)
        };
        let request = match body {
            Some(body) => self.client.post(url.clone()).json(body),
            None => self.client.get(url.clone()),
        };
        let http_response =
            request.timeout(self.endpoint.options.timeout).send().await.map_err(lost)?;
        let status = http_response.status();
        let asked = retry_after(http_response.headers());
        let refused = |cause: String, fatal| {
            AttemptError::Final(HttpFailure { error: Error::run(format!("{url} {cause}")), fatal })
        };
        let Some(bytes) = read_body(http_response).await.map_err(lost)? else {
            return Err(refused(format!("sent over {} MiB", BODY_BYTES_MAX >> 20), false));
        };
        // Servers echo keys in errors, and what they send may be logged.
        let text = String::from_utf8_lossy(&bytes);
        let parsed = serde_json::from_str(&text).map(|value| self.hide_within(value));
        let shown = parsed.as_ref().map_or_else(|_| self.hide(&text), Value::to_string);
        let cause = format!("answered {status}: {}", excerpt(&shown));
        match status {
            _ if status.is_success() => {
                parsed.map_err(|_| refused(format!("sent no JSON: {}", excerpt(&shown)), false))
            }
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
                Err(AttemptError::Transient(cause, asked))
            }
            _ if status.is_server_error() => Err(AttemptError::Transient(cause, asked)),
            // Their text is left out: it may hold a part of the key, which `hide` cannot know.
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let error = Error::run(format!("{url} answered {status}"))
                    .hint("check the key, in the environment variable that `key_env` names");
                Err(AttemptError::Final(HttpFailure { error, fatal: true }))
            }
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => Err(refused(cause, true)),
            _ => Err(refused(cause, status.is_redirection())),
        }
    }

    fn hide(&self, text: &str) -> String {
        hidden(self.key.as_deref(), text)
    }

    fn hide_within(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.hide(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.hide_within(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(k, v)| (self.hide(&k), self.hide_within(v))).collect()
            }
            other => other,
        }
    }
}

/// The pause that a server asks for: in milliseconds as OpenAI's may, in seconds, or up to a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds = |name: &str| Duration::try_from_secs_f64(text(name)?.parse().ok()?).ok();
    let date = |name: &str| httpdate::parse_http_date(text(name)?).ok();
    let millis = seconds("retry-after-ms").map(|thousandfold| thousandfold / 1000);
    millis.or_else(|| seconds(RETRY_AFTER.as_str())).or_else(|| {
        // The server's clock may differ from ours.
        let now = date(DATE.as_str()).unwrap_or_else(SystemTime::now);
        date(RETRY_AFTER.as_str())?.duration_since(now).ok()
    })
}

/// The body of an HTTP response, or `None` if it is too long.
async fn read_body(mut http_response: reqwest::Response) -> reqwest::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = http_response.chunk().await? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > BODY_BYTES_MAX {
            return Ok(None);
        }
    }
    Ok(Some(bytes))
}

/// `text` without `key`.
fn hidden(key: Option<&str>, text: &str) -> String {
    // Local servers take stand-ins such as `1` or `none`, which are no secret but occur in answers.
    match key.filter(|key| key.len() >= 8) {
        Some(key) => text.replace(key, "[key]"),
        None => text.to_owned(),
    }
}

fn no_client(cause: &dyn std::error::Error) -> Error {
    Error::run(format!("cannot make an HTTP client: {}", root_cause(cause)))
}

/// The message of the innermost cause of `error`.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The start of a server's text, safe for a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    text.trim().chars().take(200).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
